"""Loading and saving CaffeNet's weights, against real Caffe. Each call is a new process's first."""

import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import caffe_on_torch as cot
from benchmarks import generated
from benchmarks.contestants import HERE, Figure
from benchmarks.projects import write_weights
from caffe_on_torch.proto.text import write_prototxt

FORMATS = {"Binary proto": "weights.caffemodel", "HDF5": "weights.h5"}
# Our job in weights_side.py, and the one in which real Caffe does the same.
CALLS = {
    "cot.load": ("library_load", "load"),
    "caffe.Net": ("load", "load"),
    "cot.read_weights": ("library_read", "load"),
    "caffe.Net.copy_from": ("copy_from", "copy_from"),
    "cot.Net.save": ("library_save", "save"),
    "caffe.Net.save": ("save", "save"),
}


def write_files(folder):
    net = generated.deploy_net(generated.caffenet, (3, 227, 227))
    for layer in net.layer:  # as in the stock deploy.prototxt; only Caffe would run them
        for field in filter(layer.HasField, ("convolution_param", "inner_product_param")):
            getattr(layer, field).ClearField("weight_filler")
    write_prototxt(folder / "deploy.prototxt", net)
    write_weights(folder)
    cot.load(folder / "deploy.prototxt", folder / "weights.caffemodel").save(folder / "weights.h5")


def _measure(bench, side, job, file):
    python = [sys.executable] if side == "ours" else [bench.reference / "bin/python", "-I"]
    command = (*python, HERE / "weights_side.py", side, job, file)
    figures = [bench.measure(*command) for _ in range(max(round(bench.seconds), 1))]
    return Figure(*map(statistics.median, zip(*figures, strict=True)))


def table(bench):
    """Peak memory counts from after the imports, and includes the net. No save is flushed."""
    print("| Format | Call | Caffe, ms | Ours, ms | Speed-up | Caffe's peak | Our peak |")
    print("|---|---|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        bench = replace(bench, folder=Path(scratch))
        write_files(bench.folder)
        for kind, file in FORMATS.items():
            mb, peers = (bench.folder / file).stat().st_size / 2**20, {}
            for call, (job, same) in CALLS.items():
                ours = _measure(bench, "ours", job, file)
                cells = ["-", f"{ours.ms:.0f}", "-", "-", f"{ours.peak_mb / mb:.2f} files"]
                if bench.reference:
                    theirs = peers[same] = peers.get(same) or _measure(bench, "theirs", same, file)
                    cells[0], cells[2] = f"{theirs.ms:.0f}", f"{theirs.ms / ours.ms:.2f}x"
                    cells[3] = f"{theirs.peak_mb / mb:.2f} files"
                print(f"| {kind} | `{call}` | {' | '.join(cells)} |", flush=True)
