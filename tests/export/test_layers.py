"""Every layer type in every model format, on other inputs than the exporter's own check uses."""

import numpy as np
import onnx
import pytest
import torch

from caffe_on_torch.proto.forks import BVLC_TYPES, FORK_TYPES
from tests.compare import assert_close
from tests.export.cases import CASES, export, runner, write_case, write_net
from tests.helpers import conv, layer, linear
from tests.layer_cases import type_of
from tests.parity import input_layer
from tests.reference.packing import seeded
from tools.layer_table import NOT_EXPORTED

FIXED_BATCH = {"Parameter", "Proposal"}


def test_every_type_is_exported_here_or_listed_with_a_reason():
    tested = {*map(type_of, CASES), "Input", "DummyData"}
    assert tested.isdisjoint(NOT_EXPORTED)
    assert tested | NOT_EXPORTED.keys() >= {*BVLC_TYPES, *FORK_TYPES}


@pytest.mark.parametrize("suffix", [".onnx", ".py", ".pt2"])
@pytest.mark.parametrize("case", CASES)
def test_layer(case, suffix):
    net, inputs = write_case(case)
    report = export(suffix)
    assert not any("near-ties" in note for note in report.notes)
    assert type_of(case) in FIXED_BATCH or any("batch" in x for x in report.inputs.values())
    with torch.no_grad():
        assert_close(runner(report.files[0])(inputs), net(**inputs), 1e-5)
    if suffix == ".onnx":
        onnx.checker.check_model("out.onnx", full_check=True)


@pytest.mark.parametrize("suffix", [".onnx", ".py"])
@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("Pooling, ")])
def test_pooling_rounds_as_caffe_does_at_every_size(case, suffix):
    net, _ = write_case(case)
    run = runner(export(suffix).files[0])
    for height in range(6, 13):
        x = np.random.RandomState(height).rand(1, *net.input_shapes["x0"][1:2], height, 19 - height)
        assert_close(run({"x0": np.float32(x)}), net(x), 1e-5)


@pytest.mark.parametrize("suffix", [".onnx", ".py", ".pt2"])
def test_constant_dummy_data_stays_in_the_net(suffix):
    dummy = "dummy_data_param { shape { dim: 3 } data_filler { value: 2 } }"
    write_net(
        input_layer({"x": (1, 3)})
        + layer("DummyData", "", "two", dummy)
        + layer("Bias", "x two", "y")
    )
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    assert_close(runner(export(suffix).files[0])({"x": x}), {"y": x + 2})


@pytest.mark.parametrize("suffix", [".onnx", ".py"])
def test_a_two_stage_detector_at_sizes_with_few_and_many_regions(suffix):
    anchors = "ratio: 1 scale: [1, 2] feat_stride: 8 min_size: 2 pre_nms_topn: 30 post_nms_topn: 9"
    net = write_net(
        input_layer({"data": (1, 3, 48, 56), "im_info": (1, 3)})
        + conv("data", "map", 4, "kernel_size: 8 stride: 8")
        + conv("map", "deltas", 8, "kernel_size: 1")
        + layer("Softmax", "map", "scores")
        + layer("Proposal", "scores deltas im_info", "rois", f"proposal_param {{ {anchors} }}")
        + layer(
            "ROIPooling",
            "map rois",
            "bins",
            "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.125 }",
        )
        + layer("Pooling", "bins", "mean", "pooling_param { pool: AVE global_pooling: true }")
        + linear("mean", "classes")
    )
    run = runner(export(suffix).files[0])
    for height, width in (16, 24), (80, 64):
        inputs = {
            "data": seeded((1, 3, height, width), 3) / 9,
            "im_info": np.float32([[height, width, 1]]),
        }
        assert_close(run(inputs), net(**inputs), 1e-5)
