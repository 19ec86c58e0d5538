"""The tables of whole nets: a training step, and inference."""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import contestants

_PEERS = ("Caffe", "OpenCV 4", "ONNX Runtime", "Plain port")


def _row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def _cell(figure):
    if figure is None:
        return "-"
    return f"{figure.ms:{'.3g' if figure.ms < 1000 else '.0f'}} ({figure.peak_mb:.0f})"


def table(training, projects, zoo, bench, rounds):
    """A row for each project. Each runs on a copy of `bench` that has a folder of its own."""
    time = contestants.time_training if training else contestants.time_inference
    # A contestant that can run none of them gets no column.
    absent = frozenset.intersection(*(project.unable for project in projects.values()))
    results = []
    for name, project in projects.items():
        with tempfile.TemporaryDirectory() as scratch:
            project.write(Path(scratch), zoo)
            own = replace(bench, folder=Path(scratch))
            runs = [time(own, project.unable) for _ in range(rounds)]
        # A busy host only ever adds time.
        figures = {
            k: x and min(run[k] for run in runs) for k, x in runs[0].items() if k not in absent
        }
        if not results:
            _row("Net", *figures)
            _row("---", *["---:"] * len(figures))
        _row(f"{name} ({project.batch})" if training else name, *map(_cell, figures.values()))
        results.append(figures)
    for peer in (name for name in _PEERS if name in results[0]):
        _row(f"Speed-up over {peer}", *(_speed_up(results, peer, name) for name in results[0]))


def _speed_up(results, peer, name):
    ratios = [row[peer].ms / row[name].ms for row in results if row[peer] and row[name]]
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "-"
