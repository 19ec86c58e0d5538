"""Exports the benchmark's nets and the zoo's trained models: `python -m tools.export_sweep ZOO`.

Words after ZOO choose the nets whose names contain one. Times are CPU seconds, checks included.
"""

import csv
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

from benchmarks.nets import CASES
from tests.export import real_nets


def main(zoo: Path, words: list[str]) -> bool:
    with (zoo / "index.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] == "weights"]
    nets = {name: partial(real_nets.write_benchmark_net, zoo, name) for name in CASES}
    nets |= {Path(x["path"]).name: partial(real_nets.write_trained_net, zoo, x) for x in rows}
    print("| Net | Open axes | .onnx, s | ONNX Runtime | OpenCV | .py, s | .py |")
    print("|---|---|---|---|---|---|---|")
    passed = True
    for name, write in nets.items():
        if words and not any(word in name for word in words):
            continue
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            files = write()
            seconds, report, error, in_opencv = real_nets.judge_onnx(*files)
            source = real_nets.judge_source(*files) if name in CASES else None
        axes = [x for shape in report.inputs.values() for x in shape if isinstance(x, str)]
        cells = [name, ", ".join(axes), f"{seconds:.1f}", f"{error:.0e}"]
        cells.append("" if in_opencv is None else f"{in_opencv:.0e}")
        cells += [f"{source[0]:.1f}", f"{source[1]:.0e}"] if source else ["", ""]
        print(f"| {' | '.join(cells)} |", *report.notes, flush=True)
        passed &= max(error, in_opencv or 0) <= 1e-4 and (not source or source[1] <= 1e-5)
    return passed


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
