"""Times one detector in a process of its own, at its best thread count: SIDE SECONDS CORES."""

import sys

import numpy as np
from timer import median_ms

FILES = ("deploy.prototxt", "weights.caffemodel")


def opencv(inputs):
    import cv2

    net = cv2.dnn.readNetFromCaffe(*FILES)
    outputs = net.getUnconnectedOutLayersNames()

    def run():
        for name, array in inputs.items():
            net.setInput(array, name)
        return net.forward(outputs)

    return run, cv2.setNumThreads


def freeze(inputs):
    import torch

    import caffe_on_torch as cot

    net = cot.load(*FILES).freeze()
    return lambda: [top.numpy() for top in net(**inputs).values()], torch.set_num_threads


if __name__ == "__main__":
    side, seconds, cores = sys.argv[1:]
    run, set_threads = globals()[side](dict(np.load("inputs.npz")))
    times = []
    for threads in sorted({1, int(cores)}):
        set_threads(threads)
        times.append(median_ms(run, float(seconds) / 2))
    print(min(times))
