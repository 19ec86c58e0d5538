"""Times one load or save: SIDE JOB FILE. Also runs on real Caffe's Python 3.6."""

import importlib
import os
import sys
import tempfile
import time
from functools import partial

import caffe

sys.path.append(os.path.dirname(os.path.abspath(__file__)))
sys.dont_write_bytecode = True

SIDE, JOB, FILE = sys.argv[1:]
DEPLOY, SAVED = "deploy.prototxt", "saved_" + FILE
BLOCK = b"0" * 2**22


def load():
    return partial(caffe.Net, DEPLOY, caffe.TEST, weights=FILE)


def copy_from():
    return partial(load()().copy_from, FILE)


def save():
    net = load()()
    return partial(net.save_hdf5 if FILE.endswith(".h5") else net.save, SAVED)


def library_load():
    return partial(cot.load, DEPLOY, FILE)


def library_read():
    return partial(cot.read_weights, FILE)


def library_save():
    return partial(library_load()().save, SAVED)


def warm_memory():
    """Some virtual machines hand free memory back, and then its first use swamps all else."""
    with tempfile.TemporaryFile(dir=".") as file:
        for _ in range(256):
            file.write(BLOCK)


def main():
    from timer import peak_mb

    before = peak_mb()
    run = globals()[JOB]()
    warm_memory()
    start = time.perf_counter()
    _kept = run()
    print(1000 * (time.perf_counter() - start), peak_mb() - before)
    if os.path.exists(SAVED):
        os.remove(SAVED)


if SIDE == "ours":
    # Start-up, in which Caffe too links all of its libraries.
    cot, *_ = map(importlib.import_module, ["caffe_on_torch", "caffe.pycaffe", "h5py"])
    os.fsync = lambda descriptor: None  # Caffe does not flush
main()
