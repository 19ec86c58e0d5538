"""The table of single layers: forward and backward on the CPU, against real Caffe."""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.contestants import HERE, Bench
from benchmarks.layers_cases import SIZES

# There are this many times more figures here than in a table of nets.
SHARE = 30


def measure(reference, seconds, labels=()):
    """Milliseconds by label and size: ours, and Caffe's at each number of BLAS threads."""
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), reference, "cpu", seconds)

        def side(name, *python, **environment):
            command = (*python, HERE / "layers_side.py", name, seconds / SHARE, *labels)
            return json.loads(bench.run(*command, **environment).stdout)

        return side("ours", sys.executable), [
            side("real_caffe", reference / "bin/python", "-I", OPENBLAS_NUM_THREADS=str(threads))
            for threads in ({1, os.cpu_count()} if reference else ())
        ]


def table(reference, seconds, labels=()):
    """Print it in Markdown. A layer that `reference` lacks, or no reference, leaves dashes."""
    ours, caffes = measure(reference, seconds, labels)
    headings = [f"{what}, {size}" for size in SIZES for what in ("Caffe", "Ours", "Speed-up")]
    rows = [["Layer", *headings], ["---", *["---:"] * len(headings)]]
    for label, times in ours.items():
        rows.append([label])
        for size, ms in times.items():
            best = min((run[label][size] for run in caffes if label in run), default=None)
            theirs, ratio = (f"{best:.3g}", f"{best / ms:.2f}x") if best else ("-", "-")
            rows[-1] += [theirs, f"{ms:.3g}", ratio]
    for cells in rows:
        print("| " + " | ".join(cells) + " |")
