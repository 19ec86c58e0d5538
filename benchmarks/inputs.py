"""The arrays that one timed inference goes through. Also runs on real Caffe's Python 3.6."""

import glob

import numpy as np


def write_inputs(folder, *calls):
    """Each of `calls` has an array for each input."""
    for index, arrays in enumerate(calls):
        floats = {name: x.astype(np.float32) for name, x in arrays.items()}
        np.savez(folder / f"inputs{index}.npz", **floats)


def read_inputs():
    return [dict(np.load(path)) for path in sorted(glob.glob("inputs*.npz"))]
