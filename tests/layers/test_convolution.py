import pytest
import torch

from tests.helpers import refused, run_layer
from tests.parity import one_layer

IMAGE = (2, 4, 7, 9)
CASES = {
    "plain": ("kernel_size: 3", IMAGE),
    "one_by_one": ("kernel_size: 1", IMAGE),
    "one_by_one_strided": ("kernel_size: 1 stride: 2", IMAGE),
    "no_bias": ("kernel_size: 3 bias_term: false", IMAGE),
    "stride_and_pad": ("kernel_size: 3 stride: 2 pad: 1", IMAGE),
    "pad_over_kernel": ("kernel_size: 2 pad: 3", IMAGE),
    "per_axis_lists": ("kernel_size: [2, 3] stride: [1, 2] pad: [2, 0] dilation: [2, 1]", IMAGE),
    "h_and_w": ("kernel_h: 1 kernel_w: 4 stride_h: 3 stride_w: 1 pad_h: 0 pad_w: 2", IMAGE),
    "only_pad_w": ("kernel_size: 3 pad_w: 1", IMAGE),
    "dilated": ("kernel_size: 3 dilation: 2 pad: 1", IMAGE),
    "groups": ("kernel_size: 3 group: 2", IMAGE),
    "depthwise": ("kernel_size: 3 group: 6 pad: 1", (2, 6, 5, 4)),
    "one_channel": ("kernel_size: 3", (3, 1, 6, 5)),
    "input_a_little_too_small": ("kernel_size: 5 stride: 3", (2, 4, 3, 9)),
    "engine_and_im2col": ("kernel_size: 3 engine: CAFFE force_nd_im2col: true", IMAGE),
    "no_spatial_axis": ("kernel_size: 1 group: 2", (3, 4)),
    "one_spatial_axis": ("kernel_size: 3 stride: 2 pad: 1", (2, 4, 9)),
    "three_spatial_axes": ("kernel_size: [2, 3, 1] stride: [1, 2, 2] pad: 1", (2, 2, 4, 5, 3)),
    "four_spatial_axes": (
        "kernel_size: [2, 3, 1, 2] stride: [2, 1, 1, 2] pad: [1, 0, 0, 1] "
        "dilation: [2, 1, 1, 1] group: 2",
        (2, 4, 5, 4, 2, 3),
    ),
    "two_batch_axes": ("kernel_size: 2 axis: 2", (2, 3, 2, 4, 5)),
    "no_batch_axis": ("kernel_size: 2 axis: 0", (3, 4, 5)),
    "negative_axis": ("kernel_size: 2 axis: -2", IMAGE),
}


def convolution(options):
    return f'type: "Convolution" convolution_param {{ num_output: 6 {options} }}'


@pytest.mark.parametrize("case", CASES)
def test_convolution(case, assert_matches_caffe):
    options, bottom = CASES[case]
    assert_matches_caffe(convolution(options), [bottom])


def test_several_bottoms_use_the_same_weights(assert_matches_caffe):
    assert_matches_caffe(convolution("kernel_size: 3"), [IMAGE, IMAGE], tops=2)


def test_input_size_may_change(assert_net_matches_caffe):
    prototxt, _ = one_layer(convolution("kernel_size: 3 stride: 2"), [IMAGE])
    assert_net_matches_caffe(prototxt, {"x0": (3, 4, 10, 5)})


def test_cudnn_engine_only_picks_an_engine():
    (y,), _ = run_layer(
        convolution("kernel_size: 1 engine: CUDNN bias_filler { value: 2 }"), [IMAGE]
    )
    assert torch.equal(y, torch.full((2, 6, 7, 9), 2.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "kernel_size is [0, 0]"),
        ("kernel_h: 3", "kernel_size is [3, 0]"),
        ("kernel_size: 3 kernel_h: 3 kernel_w: 3", "exclude kernel_size"),
        ("kernel_size: [1, 2, 3]", "3 values of kernel_size for 2 spatial axes"),
        ("kernel_size: 3 stride: 0", "stride is [0, 0]"),
        ("kernel_size: 3 group: 3", "must divide both the bottom's 4 channels"),
        ("kernel_size: 8", "[2, 4, 7, 9], is too small"),
        ("kernel_size: 3 axis: 4", "axis 4 is out of range"),
        ("kernel_size: 100000", "fewer than 2^31 values"),
    ],
)
def test_bad_options_are_named(options, message):
    with refused("layer 'tested' (Convolution)", message):
        run_layer(convolution(options), [IMAGE])


MAP = (2, 4, 3, 4)
DECONVOLUTION = {
    "plain": ("kernel_size: 3", MAP),
    "one_by_one": ("kernel_size: 1 bias_term: false", MAP),
    "doubles": ("kernel_size: 4 stride: 2 pad: 1", MAP),
    "long_stride": ("kernel_size: 8 stride: 4 bias_term: false", (1, 2, 2, 3)),
    "long_stride_padded": ("kernel_size: [4, 12] stride: 4 pad: [1, 5]", (2, 2, 3, 2)),
    "stride_over_kernel": ("kernel_size: 2 stride: 3", MAP),
    "pad_over_kernel": ("kernel_size: 2 stride: 3 pad: 3", MAP),
    "h_and_w": ("kernel_h: 1 kernel_w: 4 stride_h: 3 stride_w: 1 pad_h: 0 pad_w: 2", MAP),
    "dilated": ("kernel_size: [2, 3] stride: [1, 2] pad: [1, 0] dilation: [3, 2]", MAP),
    "groups": ("kernel_size: 3 group: 2", MAP),
    "depthwise": ("kernel_size: 4 stride: 2 pad: 1 group: 6", (2, 6, 3, 2)),
    "no_spatial_axis": ("kernel_size: 1 group: 2", (3, 4)),
    "one_spatial_axis": ("kernel_size: 3 stride: 2 pad: 1", (2, 4, 5)),
    "three_spatial_axes": ("kernel_size: [2, 3, 1] stride: [1, 2, 2] pad: 1", (2, 2, 3, 2, 3)),
    "four_spatial_axes": (
        "kernel_size: [2, 3, 1, 2] stride: [2, 1, 2, 2] pad: [1, 0, 1, 1] "
        "dilation: [2, 1, 1, 1] group: 2",
        (1, 4, 2, 2, 3, 2),
    ),
    "two_batch_axes": ("kernel_size: 2 axis: 2", (2, 3, 2, 2, 3)),
    "no_batch_axis": ("kernel_size: 2 axis: 0", (3, 4, 2)),
}


def deconvolution(options):
    return f'type: "Deconvolution" convolution_param {{ num_output: 6 {options} }}'


@pytest.mark.parametrize("case", DECONVOLUTION)
def test_deconvolution(case, assert_matches_caffe):
    options, bottom = DECONVOLUTION[case]
    assert_matches_caffe(deconvolution(options), [bottom])


def test_deconvolution_of_several_bottoms(assert_matches_caffe):
    assert_matches_caffe(deconvolution("kernel_size: 2"), [MAP, MAP], tops=2)


def test_deconvolution_that_pads_everything_away_is_refused():
    with refused("[2, 4, 3, 4], is too small", "with pad [2, 2]"):
        run_layer(deconvolution("kernel_size: 2 pad: 2"), [MAP])


@pytest.mark.parametrize("kind", [convolution, deconvolution])
def test_the_gpus_float32_wrapper_computes_the_same(kind, monkeypatch, assert_matches_caffe):
    monkeypatch.setattr("caffe_on_torch.layers.convolution._would_round", lambda x: True)
    assert_matches_caffe(kind("kernel_size: 2 stride: 2 pad: 1 dilation: 2 group: 2"), [MAP])


IM2COL = {
    "plain": ("kernel_size: 2", (2, 2, 3, 4)),
    "every_option": ("kernel_size: [2, 3] stride: [1, 2] pad: [2, 0] dilation: [2, 1]", MAP),
    "h_and_w": ("kernel_h: 1 kernel_w: 3 stride_h: 2 stride_w: 1 pad_h: 0 pad_w: 1", MAP),
    "input_a_little_too_small": ("kernel_size: 4 stride: 3", MAP),
    "one_spatial_axis": ("kernel_size: 3 stride: 2 pad: 1", (2, 2, 6)),
    "three_spatial_axes": ("kernel_size: [2, 3, 1] stride: 2", (1, 2, 4, 5, 3)),
    "two_batch_axes": ("kernel_size: 2 axis: 2", (2, 2, 2, 3, 2)),
}


@pytest.mark.parametrize("case", IM2COL)
def test_im2col(case, assert_matches_caffe):
    options, bottom = IM2COL[case]
    assert_matches_caffe(f'type: "Im2col" convolution_param {{ {options} }}', [bottom])
