"""Times the data layer of each prototxt: SIDE SECONDS FILE... Also runs on Caffe's Python 3.6."""

import os
import sys
from functools import partial

import numpy as np

sys.path.append(os.path.dirname(os.path.abspath(__file__)))
sys.dont_write_bytecode = True

# More than are prefetched, so that no timed call finds all of its work done.
BATCHES = 6


def arrays(shape):
    rows = 4 * shape[0]
    return np.ones((rows, *shape[1:]), np.float32), np.ones((rows, 1, 1, 1), np.float32)


def theirs(path):
    import caffe

    net = caffe.Net(path, caffe.TRAIN)
    if net.layers[0].type == "MemoryData":
        net.set_input_arrays(*arrays(net.blobs["data"].data.shape))
    return net.forward


def ours(path):
    import caffe_on_torch as cot

    net = cot.load(path, phase="TRAIN")
    if net.layers[0].spec.type == "MemoryData":
        net.layers[0].set_arrays(*arrays(net.layers[0].shapes[0]))
    return net


def several(forward):
    for _ in range(BATCHES):
        forward()


def main(side, seconds, *paths):
    from timer import median_ms

    for path in paths:
        run = partial(several, {"theirs": theirs, "ours": ours}[side](path))
        print(median_ms(run, float(seconds)) / BATCHES)
        del run


main(*sys.argv[1:])
