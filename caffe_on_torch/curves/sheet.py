"""Runs as CSV."""

import csv
import io
from collections.abc import Sequence

from caffe_on_torch.curves.runs import Run


def format_csv(runs: Sequence[Run]) -> str:
    """A row for each run and iteration, and a column for each series."""
    tags = list({series.tag: None for run in runs for series in run.curves})
    text = io.StringIO()
    writer = csv.DictWriter(
        text, ["run", "iteration", *tags], quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )
    writer.writeheader()
    for run in runs:
        rows: dict[int, dict[str, float]] = {}
        for series, curve in run.curves.items():
            tag = series.tag
            for iteration, value in curve.items():
                rows.setdefault(iteration, {})[tag] = value
        # A spreadsheet would run the name as a formula. Tags begin with our own words.
        name = f"'{run.name}" if run.name.lstrip().startswith(tuple("=+-@")) else run.name
        writer.writerows({"run": name, "iteration": i} | rows[i] for i in sorted(rows))
    return text.getvalue()
