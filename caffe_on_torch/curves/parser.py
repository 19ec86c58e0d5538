"""Finding the scalars in a solver's log, whether it is ours or any Caffe's."""

import re
from collections import Counter
from typing import NamedTuple

from caffe_on_torch.plain import printable

# Windows' C library writes -nan(ind), and before that 1.#QNAN and -1.#INF.
_NUMBER = r"[-+]?(?:1\.\#[A-Z]+0*|\d++\.?\d*+(?:e[-+]?\d+)?|inf|nan(?:\(\w+\))?)"
_MESSAGE = re.compile(
    rf"""(?:^|[:\])])[ \t]*+(?:
        Iteration\ (?P<iteration>\d{{1,18}})(?:\ \([^()]*\))?,\ (?:
            (?P<solver>loss|lr)\ =\ (?P<value>{_NUMBER})(?:,.*)?
          | Testing\ net(?:\ \(\#(?P<test>\d{{1,9}})\))?)
      | Test\ loss:\ (?P<test_loss>{_NUMBER})
      | Test\ score\ (?P<place>\#\d+):\ (?P<score>{_NUMBER})
      | (?P<kind>Train|Test)\ net\ output\ \#(?P<index>\d{{1,9}}):\ (?P<output>.*)
      | (?P<resumed>Resuming\ from|Restoring\ previous\ solver|\w+:\ restoring\ history).*
    )\s*$""",
    re.VERBOSE,
)
_OUTPUT = re.compile(rf"(.*) = ({_NUMBER})(?: \(\* ({_NUMBER}) = {_NUMBER} loss\))?\s*", re.DOTALL)
_LONGEST_OUTPUT = 4096
# What colours and progress bars leave in a log that was copied from a terminal.
_DECORATION = re.compile(r"\x1b\[[\d;?]*[mKAhl]")


class Series(NamedTuple):
    """One curve. `net` is train, test, test1...; `name` is an output of that net, or empty."""

    net: str
    name: str = ""
    weight: float = 0  # its share in the loss
    element: int = 0  # of an output with several values

    @property
    def title(self) -> str:
        return f"{self.name}[{self.element}]" if self.element else self.name

    @property
    def tag(self) -> str:
        """Its name in CSV and in TensorBoard."""
        if self.name:
            return f"{self.net}/{self.title}"
        return {"train": "loss", "lr": "lr"}.get(self.net, f"{self.net}_loss")


LOSS, RATE = Series("train"), Series("lr")


class Scalar(NamedTuple):
    series: Series
    iteration: int
    value: float
    resumes: bool  # it is the first since the solver was restored from a snapshot


class LogParser:
    """Takes a log line by line. An output belongs to the iteration and net announced before it."""

    def __init__(self) -> None:
        self._iteration, self._net, self._index = 0, "", -1
        self._seen: Counter[str] = Counter()
        self._unfinished: str | None = None
        self.resumed = False

    def feed(self, line: str, starts_message: bool) -> Scalar | None:
        """`starts_message` is False for a line that may go on from the one before."""
        line = _DECORATION.sub("", line)
        begun, self._unfinished = self._unfinished, None
        if not (found := _MESSAGE.search(line)):
            # An output's name may have newlines in it.
            return None if begun is None or starts_message else self._output(f"{begun}\n{line}")
        if found["resumed"]:
            self.resumed, self._net = True, ""
        elif found["solver"] == "lr":
            return self._scalar(RATE, found["value"], int(found["iteration"]))
        elif found["iteration"]:
            self._iteration, self._index = int(found["iteration"]), -1
            self._net = "train" if found["solver"] else f"test{int(found['test'] or 0) or ''}"
            self._seen.clear()
            if found["solver"]:
                return self._scalar(LOSS, found["value"], self._iteration)
        elif self._net.startswith((found["kind"] or "test").lower()):
            return self._within_net(found)
        return None

    def _within_net(self, found: re.Match[str]) -> Scalar | None:
        if found["test_loss"]:
            return self._scalar(Series(self._net), found["test_loss"], self._iteration)
        if found["score"]:  # before mid-2014, outputs had only numbers
            return self._scalar(Series(self._net, found["place"]), found["score"], self._iteration)
        if int(found["index"]) <= self._index:  # the line that announced these was lost
            self._net = ""
            return None
        self._index = int(found["index"])
        return self._output(found["output"])

    def _output(self, text: str) -> Scalar | None:
        if len(text) > _LONGEST_OUTPUT:
            return None
        if not (found := _OUTPUT.fullmatch(text)):
            self._unfinished = text
            return None
        name = printable(found[1]) or '""'
        series = Series(self._net, name, _number(found[3] or "0"), self._seen[name])
        self._seen[name] += 1
        return self._scalar(series, found[2], self._iteration)

    def _scalar(self, series: Series, value: str, iteration: int) -> Scalar:
        resumes, self.resumed = self.resumed, False
        return Scalar(series, iteration, _number(value), resumes)


def _number(text: str) -> float:
    if "#INF" in text:
        return float(text.partition("1")[0] + "inf")
    return float("nan" if "#" in text or "nan" in text else text)
