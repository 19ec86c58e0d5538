"""Times one job through `import caffe`: JOB SECONDS [DEVICE].

Runs under our package, and under real Caffe's on Python 3.6.
"""

import os
import sys

import caffe

sys.path.append(os.path.dirname(os.path.abspath(__file__)))
sys.dont_write_bytecode = True
from inputs import read_inputs
from timer import median_ms, peak_mb


def training():
    solver = caffe.get_solver("solver.prototxt")
    return lambda: solver.step(1)


def inference():
    net = caffe.Net("deploy.prototxt", caffe.TEST, weights="weights.caffemodel")
    calls = read_inputs()

    def fit(arrays):
        for name, array in arrays.items():
            net.blobs[name].reshape(*array.shape)
        return arrays

    fit(calls[0])
    if len(calls) == 1:
        return lambda: net.forward(**calls[0])
    return lambda: [net.forward(**fit(arrays)) for arrays in calls]


def wait():
    """Timer waits for the GPU."""
    caffe.Timer().start()


if sys.argv[3:] == ["cuda"]:
    caffe.set_mode_gpu()
print(median_ms(globals()[sys.argv[1]](), float(sys.argv[2]), wait), peak_mb())
