"""The zoo's detectors at batch 1, post-processing included."""

import shutil
from functools import partial

import numpy as np

import caffe_on_torch as cot
from benchmarks.inputs import write_inputs
from benchmarks.projects import Project, write_weights

# The prototxt, without its suffix, and the picture's shape. Weights are beside it, if trained.
_CASES = {
    "WeChat QR (SSD)": ("WeChatCV-opencv_3rdparty/detect", (1, 1, 384, 384)),
    "HyperLPR plates (SSD)": (
        "szad670401-HyperLPR/Prj-Linux/lpr/model/mininet_ssd_v1",
        (1, 3, 512, 512),
    ),
    "RFB-320 faces": (
        "Linzaer-Ultra-Light-Fast-Generic-Face-Detector-1MB/caffe/model/RFB-320/RFB-320",
        (1, 3, 240, 320),
    ),
    "MobileNet-SSD, untrained": ("chuanqi305-MobileNet-SSD/deploy", (1, 3, 300, 300)),
    "Fast R-CNN, 16 regions, untrained": (
        "rbgirshick-py-faster-rcnn/models/pascal_voc/VGG_CNN_M_1024/fast_rcnn/test",
        (1, 3, 224, 300),
    ),
}


def _write(stem, shape, folder, zoo):
    shutil.copyfile(zoo / f"{stem}.prototxt", folder / "deploy.prototxt")
    if (trained := zoo / f"{stem}.caffemodel").exists():
        shutil.copyfile(trained, folder / "weights.caffemodel")
    else:
        write_weights(folder)
    random = np.random.RandomState(0)
    image, *others = cot.load(folder / "deploy.prototxt").input_shapes
    inputs = {image: random.rand(*shape)}
    for name in others:
        corners = random.rand(16, 2) * 100
        inputs[name] = np.hstack(
            [np.zeros((16, 1)), corners, corners + 30 + random.rand(16, 2) * 90]
        )
    write_inputs(folder, inputs)


def project(stem, shape):
    unable = frozenset({"Caffe", "Plain port"})
    return Project(partial(_write, stem, shape), unable=unable, needs_zoo=True)


PROJECTS = {name: project(*case) for name, case in _CASES.items()}
