"""A part of tools/export_sweep.py: real nets in ONNX Runtime, in OpenCV, and without us."""

from collections import Counter

import cv2
import numpy as np
import onnx
import pytest

import caffe_on_torch as cot
from tests.compare import assert_close
from tests.export import real_nets
from tests.export.cases import runner
from tests.zoo.test_forks import index, qr_image  # noqa: F401 (a fixture)

PLAIN = {
    *("Conv", "Relu", "LRN", "MaxPool", "AveragePool", "GlobalAveragePool", "BatchNormalization"),
    *("Add", "Concat", "Flatten", "Gemm", "Softmax"),
}


@pytest.mark.parametrize("name", ["LeNet", "cifar10_quick", "GoogLeNet", "MobileNet"])
def test_benchmark_nets_are_plain_onnx_that_opencv_runs(name):
    files = real_nets.write_benchmark_net(None, name)
    _, report, error, in_opencv = real_nets.judge_onnx(*files)
    assert max(error, in_opencv) <= 1e-4 and not report.notes
    nodes = Counter(node.op_type for node in onnx.load("out.onnx").graph.node)
    layers = Counter(layer.spec.type for layer in cot.load(*files).layers)
    assert nodes.keys() <= PLAIN
    assert (nodes["BatchNormalization"], nodes["LRN"]) == (layers["BatchNorm"], layers["LRN"])


@pytest.mark.parametrize("name", ["cifar10_full", "MobileNet"])
def test_source_runs_and_trains_without_our_package(name):
    assert real_nets.judge_source(*real_nets.write_benchmark_net(None, name))[1] <= 1e-5


@pytest.mark.parametrize("name", ["cifar10_quick_iter_4000", "det1", "sr", "detect"])
def test_trained_models(name, zoo, index):  # noqa: F811
    row = next(row for path, row in index.items() if path.endswith(f"/{name}.caffemodel"))
    _, report, error, in_opencv = real_nets.judge_onnx(*real_nets.write_trained_net(zoo, row))
    assert max(error, in_opencv or 0) <= 1e-4
    assert ("height" in report.inputs["data"]) == ("cifar" not in name)


@pytest.mark.parametrize("suffix", [".onnx", ".py"])
def test_the_exported_qr_detector_finds_a_code(suffix, zoo):
    folder, (image, corners) = zoo / "WeChatCV-opencv_3rdparty", qr_image()
    cot.export_model(folder / "detect.prototxt", folder / "detect.caffemodel", f"qr{suffix}")
    _, label, score, *box = runner(f"qr{suffix}")({"data": image})["detection_output"][
        0, 0, 0
    ].tolist()
    assert label == 1 and score > 0.9 and abs(box - corners).max() < 0.03


def test_opencv_runs_a_detector_that_finds_no_box_or_one_or_two(zoo):
    folder, (image, _) = zoo / "WeChatCV-opencv_3rdparty", qr_image()
    files = folder / "detect.prototxt", folder / "detect.caffemodel"
    cot.export_model(*files, "qr.onnx")
    net, opencv = cot.load(*files), cv2.dnn.readNetFromONNX("qr.onnx")
    for count, x in enumerate([np.ones_like(image), image, image.repeat(2, 0)]):
        opencv.setInput(x)
        rows = opencv.forward()
        assert (rows[..., 1] == 1).sum() == count
        assert_close(rows, net(x)["detection_output"], 1e-5)
