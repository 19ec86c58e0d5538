"""The jobs of the scaling table: JOB [ARGUMENT...]. Prints its figures as JSON."""

import gc
import json
import mmap
import sys
import time
from importlib import import_module
from pathlib import Path

import torch

import caffe
import caffe_on_torch as cot

FILES = ("weights.caffemodel", "weights.h5")


class Figures(dict):
    def time(self, work, run, *arguments, times=1, **options):
        """The quickest of some calls. Gives the result."""
        key = f"{work}, ms"
        for _ in range(times):
            gc.collect()
            start = time.perf_counter()
            result = run(*arguments, **options)
            self[key] = min(1000 * (time.perf_counter() - start), self.get(key, float("inf")))
        return result

    def time_passes(self, work, run, *arguments):
        self.time(f"{work}, first", run, *arguments)
        self.time(f"{work}, later", run, *arguments, times=5)


def library():
    figures = Figures()
    builder = figures.time("Parse", cot.NetBuilder, "deploy.prototxt", times=2)
    net = figures.time("Build", builder.build, times=2)
    for file in FILES:
        figures.time(f"Load {file}", net.load_weights, file, times=2)
        figures.time(f"Save {file}", net.save, file)
    image = torch.ones(1, 3, 8, 8)
    with torch.no_grad():
        figures.time_passes("Forward", net, image)
        figures.time_passes("Frozen forward", figures.time("`freeze()`", net.freeze), image)
    solver = figures.time("`Solver`", cot.Solver.from_file, "solver.prototxt")
    figures.time_passes("`Solver.step`", solver.step, 1)
    figures.time("`Solver.restore`", solver.restore, figures.time("Snapshot", solver.snapshot))
    return figures


def pycaffe():
    figures = Figures()
    net = figures.time("`caffe.Net`", caffe.Net, "deploy.prototxt", FILES[0], caffe.TEST, times=2)
    figures.time_passes("pycaffe forward", net.forward)
    figures.time("Reading all of `net.blobs`", lambda: [blob.data for blob in net.blobs.values()])
    solver = figures.time("`caffe.get_solver`", caffe.get_solver, "solver.prototxt")
    figures.time_passes("pycaffe step", solver.step, 1)
    figures.time_passes("pycaffe forward and backward", forward_backward, solver.net)
    return figures


def forward_backward(net):
    net.forward()
    net.backward()


def records(batches):
    def epoch(net):
        for _ in range(int(batches)):
            net()

    figures = Figures()
    for path in sorted(Path().glob("*.source")):
        net = figures.time(f"{path.stem}: build", cot.load, path, times=3)
        figures.time(f"{path.stem}: one epoch", epoch, net)
    return figures


def steps(side, count):
    """The figures after `count` iterations, and after ten times as many."""
    make, name = {
        "library": (cot.Solver.from_file, "`Solver.step`"),
        "pycaffe": (caffe.get_solver, "pycaffe step"),
    }[side]
    solver, results = make("solver.prototxt"), []
    start = time.perf_counter()
    for total in int(count), 10 * int(count):
        while solver.iter < total:
            solver.step(1)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        ms, mb = 1000 * (time.perf_counter() - start), pages * mmap.PAGESIZE / 2**20
        results.append({f"{name}, ms": ms, f"{name}, resident MB": mb})
    return results


if __name__ == "__main__":
    # Or else a collection among torch's many objects falls in some figures and not in others.
    import_module("caffe.pycaffe")
    gc.freeze()
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
