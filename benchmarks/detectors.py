"""Detectors at batch 1, post-processing included, against OpenCV 4."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import caffe_on_torch as cot
from benchmarks.contestants import HERE, Bench

# The prototxt, without its suffix, and the picture's shape. Weights are beside it, if trained.
CASES = {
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


def write_case(folder, stem, shape):
    prototxt, weights = stem.with_suffix(".prototxt"), stem.with_suffix(".caffemodel")
    (folder / "deploy.prototxt").write_bytes(prototxt.read_bytes())
    net = cot.load(prototxt, weights if weights.exists() else None)
    torch.manual_seed(0)
    for layer in () if weights.exists() else net.layers:
        for index, blob in enumerate(layer.blobs):
            if blob.ndim > 1:
                torch.nn.init.kaiming_uniform_(blob)
            elif layer.spec.type in ("BatchNorm", "Scale"):
                torch.nn.init.constant_(
                    blob, index > 0 if layer.spec.type == "BatchNorm" else index == 0
                )
    net.save(folder / "weights.caffemodel")
    random = np.random.RandomState(0)
    image, *others = net.input_shapes
    inputs = {image: random.rand(*shape)}
    for name in others:
        corners = random.rand(16, 2) * 100
        inputs[name] = np.hstack(
            [np.zeros((16, 1)), corners, corners + 30 + random.rand(16, 2) * 90]
        )
    np.savez(folder / "inputs.npz", **{name: x.astype(np.float32) for name, x in inputs.items()})


def table(zoo, opencv4, seconds):
    """Print a Markdown table. `opencv4` is a virtual environment that has OpenCV 4."""
    pythons = {"opencv": Path(opencv4) / "bin/python", "freeze": sys.executable}
    print("| Detector | OpenCV 4 | freeze() | Speed-up |\n|---|---:|---:|---:|")
    ratios = []
    for name, (stem, shape) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(Path(scratch), None, "cpu", min(seconds, 2))
            write_case(bench.folder, Path(zoo) / stem, shape)
            theirs, ours = (
                float(
                    bench.run(
                        python, HERE / "detectors_side.py", side, bench.seconds, os.cpu_count()
                    ).stdout
                )
                for side, python in pythons.items()
            )
        ratios.append(theirs / ours)
        print(f"| {name} | {theirs:.1f} | {ours:.1f} | {ratios[-1]:.2f}x |", flush=True)
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f}x |")
