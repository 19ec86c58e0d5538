"""Times one job through `import caffe`: JOB SECONDS [DEVICE].

Runs under our package, and under real Caffe's on Python 3.6.
"""

import os
import sys

import numpy as np

import caffe

sys.path.append(os.path.dirname(os.path.abspath(__file__)))
sys.dont_write_bytecode = True
from timer import median_ms


def training():
    solver = caffe.get_solver("solver.prototxt")
    return lambda: solver.step(1)


def inference():
    net = caffe.Net("deploy.prototxt", caffe.TEST, weights="weights.caffemodel")
    data = np.random.rand(*net.blobs["data"].shape).astype(np.float32)
    return lambda: net.forward(data=data)


def wait():
    """Timer waits for the GPU."""
    caffe.Timer().start()


if sys.argv[3:] == ["cuda"]:
    caffe.set_mode_gpu()
print(median_ms(globals()[sys.argv[1]](), float(sys.argv[2]), wait))
