"""Exporting real nets, and judging the files in their own runtimes. Works in the current folder."""

import subprocess
import sys
import time

import cv2
import numpy as np
import torch

import caffe_on_torch as cot
from benchmarks.nets import CASES, _definition, _give_filler
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.text import write_prototxt
from tests.compare import relative_error
from tests.export.cases import runner
from tests.reference.packing import seeded
from tests.zoo.test_forks import deploy_net, qr_image

# Runs out.py where our package cannot be imported, then takes one step of training.
ALONE = """
import sys
sys.modules["caffe_on_torch"] = sys.modules["caffe"] = None
sys.path.insert(0, ".")
import numpy as np, torch, out
net, inputs = out.load(), [torch.from_numpy(x) for x in np.load("inputs.npz").values()]
with torch.no_grad():
    np.savez("outputs.npz", *net(*inputs).values())
sum(top.square().sum() for top in net.train()(*inputs).values()).backward()
assert all(p.grad is not None for p in net.parameters() if p.requires_grad)
assert any(p.grad.any() for p in net.parameters() if p.requires_grad)
"""


def write_benchmark_net(zoo, name):
    """With seeded fillers, and in BatchNorm the statistics of a batch, so that values stay sane."""
    param = _definition(zoo, CASES[name].deploy, CASES[name]).param
    for layer in param.layer:
        _give_filler(layer)
        if layer.type == "Scale":
            layer.scale_param.filler.MergeFrom(schema.FillerParameter(type="uniform", min=0.5))
            layer.scale_param.bias_filler.type = "uniform"
    write_prototxt("net.prototxt", param)
    for layer in (layer for layer in param.layer if layer.type == "BatchNorm"):
        layer.batch_norm_param.use_global_stats = False
    net = cot.NetBuilder(param).build(seed=0)
    with torch.no_grad():
        net(seeded((2, *CASES[name].image), 0, 0, 1))
    net.save("net.caffemodel")
    return "net.prototxt", "net.caffemodel"


def write_trained_net(zoo, row):
    param = deploy_net(zoo, row)
    for layer in (layer for layer in param.layer if layer.type == "DetectionOutput"):
        layer.detection_output_param.confidence_threshold = 1e-5  # so that there are boxes
    write_prototxt("net.prototxt", param)
    return "net.prototxt", zoo / row["path"]


def inputs_for(net, report, batch, grow):
    """Seeded inputs with this batch and `grow` more rows, where the export allows."""
    inputs = {}
    for name, shape in net.input_shapes.items():
        sizes = {"batch": batch}
        if "height" in report.inputs[name]:
            sizes |= {"height": shape[2] + grow, "width": shape[3] + 2 * grow}
        inputs[name] = seeded(tuple(sizes.get(x, x) for x in report.inputs[name]), 5, 0, 1)
        if inputs[name].shape == qr_image()[0].shape:
            inputs[name] = qr_image()[0]
    return inputs


@torch.no_grad()
def _worst(net, run, inputs):
    ours, theirs = run(inputs), net(**inputs)
    return max(relative_error(ours[name], theirs[name]) for name in theirs)


def judge_onnx(model, weights):
    """The seconds to export, the report, and the errors in ONNX Runtime and in OpenCV."""
    start = time.process_time()
    report = cot.export_model(model, weights, "out.onnx")
    seconds = time.process_time() - start
    net, run = cot.load(model, weights), runner("out.onnx")
    error = max(_worst(net, run, inputs_for(net, report, *x)) for x in ((1, 0), (4, 0), (1, 96)))
    if any(layer.spec.type == "DetectionOutput" for layer in net.layers):
        return seconds, report, error, None
    opencv = cv2.dnn.readNetFromONNX("out.onnx")

    def in_opencv(inputs):
        for name, x in inputs.items():
            opencv.setInput(x, name)
        return dict(zip(report.outputs, opencv.forward(list(report.outputs)), strict=True))

    return seconds, report, error, _worst(net, in_opencv, inputs_for(net, report, 2, 0))


def judge_source(model, weights):
    """The seconds to export, and the error in a process that cannot import our package."""
    start = time.process_time()
    report = cot.export_model(model, weights, "out.py")
    seconds = time.process_time() - start
    net = cot.load(model, weights)

    def alone(inputs):
        np.savez("inputs.npz", *inputs.values())
        subprocess.run([sys.executable, "-I", "-c", ALONE], check=True)
        return dict(zip(report.outputs, np.load("outputs.npz").values(), strict=True))

    return seconds, _worst(net, alone, inputs_for(net, report, 2, 0))
