"""Whole processes, from the command to its exit."""

import gzip
import shutil
import statistics
import sys
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path

from benchmarks.contestants import THREADS

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
COT = (sys.executable, "-m", "caffe_on_torch.cli")


def _seconds(bench, *command, repeat=1, **environment):
    times = timeit.repeat(lambda: bench.run(*command, **environment), number=1, repeat=repeat)
    return statistics.median(times)


def start_up(bench):
    print(f"`cot --help`: {_seconds(bench, *COT, '--help', repeat=5):.2f} s")


def stock_lenet(zoo, bench):
    """Caffe's own MNIST example, unchanged but for solver_mode, on Fashion-MNIST."""
    with tempfile.TemporaryDirectory() as scratch:
        bench = replace(bench, folder=Path(scratch))
        example = bench.folder / "examples/mnist"
        shutil.copytree(zoo / "BVLC-caffe/examples/mnist", example, copy_function=shutil.copyfile)
        example.chmod(0o700)
        solver = example / "lenet_solver.prototxt"
        solver.write_text(solver.read_text().replace("solver_mode: GPU", "solver_mode: CPU"))
        for name, stem in ("train", "train"), ("test", "t10k"):
            files = [example / f"{stem}-{part}-ubyte" for part in ("images-idx3", "labels-idx1")]
            for file in files:
                file.write_bytes(gzip.decompress((FASHION_MNIST / f"{file.name}.gz").read_bytes()))
            bench.run(*COT, "convert_mnist_data", *files, example / f"mnist_{name}_lmdb")
        train, caffe = ("train", "-solver", solver), bench.reference / "bin/caffe"
        theirs = min(_seconds(bench, caffe, *train, OPENBLAS_NUM_THREADS=str(n)) for n in THREADS)
        ours = _seconds(bench, *COT, *train)
    print(f"Caffe {theirs:.1f} s, `cot train` {ours:.1f} s: {theirs / ours:.2f}x")
