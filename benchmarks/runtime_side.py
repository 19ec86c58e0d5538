"""Times inference in another runtime: JOB SECONDS THREADS."""

import sys

from inputs import read_inputs
from timer import median_ms, peak_mb


def opencv(threads):
    import cv2

    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromCaffe("deploy.prototxt", "weights.caffemodel")
    outputs = net.getUnconnectedOutLayersNames()

    def run(arrays):
        for name, array in arrays.items():
            net.setInput(array, name)
        return net.forward(outputs)

    return run


def onnxruntime(threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession("model.onnx", options)
    return lambda arrays: session.run(None, arrays)


job, seconds, threads = sys.argv[1:]
run, calls = globals()[job](int(threads)), read_inputs()
print(median_ms(lambda: [run(arrays) for arrays in calls], float(seconds)), peak_mb())
