"""Reading log files into runs."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from caffe_on_torch.curves.parser import LogParser, Scalar, Series
from caffe_on_torch.errors import CaffeError, DataError
from caffe_on_torch.files import StrPath, reading
from caffe_on_torch.plain import printable

log = logging.getLogger(__name__)

_PREFIX = re.compile(r"[IWEF]\d{4,8} \d\d:\d\d:\d\d\.\d+ +\w+ [\w.-]+:\d+\] ")


@dataclass
class Run:
    """For each series, its value at each iteration, in order."""

    name: str
    curves: dict[Series, dict[int, float]] = field(default_factory=dict)

    def forget_from(self, iteration: int) -> None:
        for series, curve in list(self.curves.items()):
            while curve and next(reversed(curve)) >= iteration:
                curve.popitem()
            if not curve:
                del self.curves[series]


def read_runs(paths: Sequence[StrPath], name: str) -> list[Run]:
    """The runs in these logs, taken as one text.

    A resumed run replaces what was logged after its snapshot. Going back to an earlier iteration
    without resuming begins another run.
    """
    runs, latest = [Run(printable(name))], 0
    for path in paths:
        for series, iteration, value, resumes in _scalars(path):
            if resumes:
                runs[-1].forget_from(iteration)
            elif iteration < latest:
                runs.append(Run(f"{runs[0].name} ({len(runs) + 1})"))
            runs[-1].curves.setdefault(series, {})[iteration] = value
            latest = iteration
    return runs


def _scalars(path: StrPath) -> Iterator[Scalar]:
    parser, is_empty = LogParser(), True
    with reading(path, DataError) as file, file.open(encoding="utf-8-sig", errors="replace") as f:
        for number, line in enumerate(f, 1):
            # A run that was killed may stop anywhere in a line, and the next go on from there.
            pieces = _PREFIX.split(line)
            for index, piece in enumerate(pieces):
                scalar = parser.feed(piece.removesuffix("\n"), index > 0) if piece else None
                if scalar and piece.endswith(("\n", "loss)")):
                    is_empty = False
                    yield scalar
                elif scalar:
                    log.warning(f"{path}:{number}: left out, as the line may be cut short.")
                    parser.resumed |= scalar.resumes
    if is_empty:
        raise DataError(
            f"{path}: there is no line such as `Iteration 100, loss = 0.3`. Give the log of a "
            "training run, which goes to stderr, as UTF-8 text: not UTF-16, and not compressed."
        )


def select(runs: Sequence[Run], patterns: Sequence[str]) -> list[Run]:
    """Only the series whose tags are among `patterns`, or match one as file names would."""
    tags = {series.tag: None for run in runs for series in run.curves}
    wanted: set[str] = set()
    for pattern in patterns:
        matches = [tag for tag in tags if tag == pattern or fnmatchcase(tag, pattern)]
        if not matches:
            raise CaffeError(f"no series matches {pattern!r}. There are: {', '.join(tags)}.")
        wanted.update(matches)
    return [Run(r.name, {s: c for s, c in r.curves.items() if s.tag in wanted}) for r in runs]
