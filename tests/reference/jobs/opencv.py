"""Jobs for OpenCV 4, the second reference. They run in its environment, not in Caffe's."""

import cv2
import numpy as np

cv2.setNumThreads(0)


def _run(net, inputs, outputs):
    net.enableWinograd(False)  # which rounds more
    for name, array in inputs.items():
        net.setInput(array, name)
    return list(net.forward(outputs or net.getUnconnectedOutLayersNames()))


def _buffer(content):
    return np.frombuffer(content, np.uint8)


def forward(prototxt, weights, inputs, layers=None):
    """The first top of each of `layers`, or the outputs. `weights` is a .caffemodel's bytes."""
    net = cv2.dnn.readNetFromCaffe(_buffer(prototxt.encode()), _buffer(weights))
    return _run(net, inputs, layers)


def layer(kind, prototxt, weights, inputs):
    """For a net of one layer. `kind` is the type that the answer vouches for."""
    return {"opencv_types": [kind], "top": forward(prototxt, weights, inputs)[0]}


def darknet_layer(kind, section, x):
    """OpenCV reads the options of some layers only from Darknet's format."""
    _, channels, height, width = x.shape
    text = f"[net]\nchannels={channels}\nheight={height}\nwidth={width}\n{section}\n"
    net = cv2.dnn.readNetFromDarknet(_buffer(text.encode()))
    net.setInput(x)
    return {"opencv_types": [kind], "top": net.forward()}
