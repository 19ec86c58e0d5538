"""Every way of convolving on the CPU agrees with a direct convolution in float64."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from caffe_on_torch import BlobRunner
from caffe_on_torch.net.passes import arrange_weights, convolution, winograd
from tests.compare import assert_close
from tests.helpers import build, conv, layer
from tests.parity import input_layer, seed_weights
from tests.real_caffe import TESTS


def with_gradients(y, inputs):
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float32)
    return [y, *torch.autograd.grad(y, inputs, dy.to(y))]


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    shape=st.tuples(st.integers(1, 3), st.just(4), st.integers(5, 20), st.integers(5, 8)),
    method=st.sampled_from([(4, 3), (5, 3), (6, 3), (4, 5)]),
    across=st.integers(1, 5),
    pad=st.integers(0, 9),
    group=st.sampled_from([1, 2]),
)
def test_winograd_is_exact_but_for_rounding(shape, method, across, pad, group):
    torch.manual_seed(0)
    rows, size = method
    shapes = shape, (6, 4 // group, size, across), (6,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    ours = winograd.convolve(*inputs, pad, rows, lambda *xs: F.conv2d(*xs, 1, (0, 1), 1, group))
    expected = F.conv2d(*inputs, 1, (pad, 1), 1, group)
    assert_close(with_gradients(ours, inputs), with_gradients(expected, inputs), 1e-12)


# The function that must be chosen, the bottom, the outputs and the geometry.
CHOICES = [
    ((winograd, "convolve"), (8, 192, 30, 29), 192, "kernel_size: 3 pad: 1"),
    ((winograd, "convolve"), (8, 192, 26, 27), 256, "kernel_size: 3 bias_term: false"),
    ((winograd, "convolve"), (4, 96, 27, 27), 256, "kernel_size: 5 pad: 2 group: 2"),
    ((convolution, "patches"), (2, 32, 7, 8), 512, "kernel_size: [3, 2] pad: [1, 0] stride: 2"),
    ((convolution, "patches"), (1, 64, 5, 6), 512, "kernel_size: 1"),
    ((convolution._WithSummedBias, "apply"), (4, 3, 130, 120), 32, "kernel_size: 3 stride: 2"),
    ((convolution._WithSummedBias, "apply"), (4, 8, 60, 61), 32, "kernel_size: 1 pad: 1"),
]


@pytest.mark.parametrize("chosen, shape, outputs, geometry", CHOICES)
def test_each_choice_keeps_results_and_gradients(chosen, shape, outputs, geometry, monkeypatch):
    calls, function = [], getattr(*chosen)
    monkeypatch.setattr(*chosen, lambda *xs: calls.append(1) or function(*xs))
    text = input_layer({"x": shape}) + conv("x", "y", outputs, geometry)
    net, exact = seed_weights(build(text)), seed_weights(build(text)).double()
    arrange_weights(net.graph, "cpu")
    # After a ReLU, as most bottoms are: a mean that is not 0 rounds worst.
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).relu().requires_grad_()
    ours, expected = (with_gradients(n(x)["y"], [x, *n.parameters()]) for n in (net, exact))
    assert len(calls) == 1
    assert_close(ours, expected)

    def second_derivative(net):
        (dx,) = torch.autograd.grad(net(x)["y"].square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), net.y.weight)

    assert_close(second_derivative(net), second_derivative(exact), 1e-4)
    frozen = net.freeze()
    for scale in 1, 2, -1:
        assert_close(frozen(x * scale), exact(x * scale))


def test_without_onednn_nothing_is_chosen(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(winograd, "convolve", None)
    shape, outputs, geometry = CHOICES[0][1:]
    net = seed_weights(build(input_layer({"x": shape}) + conv("x", "y", outputs, geometry)))
    frozen = net.freeze()
    for x in torch.randn(3, *shape):
        assert_close([net(x)["y"], frozen(x)["y"]], [net.y(x)] * 2)


def check_geometry(shape, outputs, geometry):
    text = input_layer({"x": shape, "z": shape}) + conv("x", "y", outputs, geometry)
    text += conv("x z", "u v", outputs, geometry)
    net, exact = seed_weights(build(text)), seed_weights(build(text)).double()
    arrange_weights(net.graph, "cpu")
    frozen = net.freeze()
    with torch.inference_mode():
        untracked = copy.deepcopy(frozen)
    for x, z in torch.randn(3, 2, *shape, requires_grad=True):
        ours, expected = (
            with_gradients(torch.cat(list(n(x, z).values())), [x, z, *n.parameters()])
            for n in (net, exact)
        )
        assert_close(ours, expected)
        assert_close([frozen(x, z), untracked(x, z)], [exact(x, z)] * 2)


@pytest.mark.parametrize(
    "shape, outputs, geometry",
    [
        ((2, 1, 14, 2), 2, "kernel_size: 3 pad: 1 stride: [1, 2]"),
        ((2, 1, 13, 4), 1, "kernel_size: [1, 3] stride: [1, 2]"),
        ((2, 2, 4, 1), 2, "kernel_size: 1 pad: [0, 1] stride: [1, 2] dilation: [1, 3]"),
    ],
)
def test_narrow_maps_that_onednn_gets_wrong(shape, outputs, geometry):
    check_geometry(shape, outputs, geometry)


def test_a_strided_projection_of_few_channels_with_avx2():
    call = "check_geometry((2, 3, 38, 40), 8, 'kernel_size: 1 stride: 2')"
    command = [sys.executable, "-c", f"from {__name__} import check_geometry; {call}"]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run(command, cwd=TESTS.parent, env=environment, check=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(value):
    shape, outputs, geometry = CHOICES[0][1:]
    net = seed_weights(build(input_layer({"x": shape}) + conv("x", "y", outputs, geometry)))
    frozen, x = net.freeze(), torch.randn(shape)
    for _ in range(2):
        frozen(x)
    x[0, 1, 5, 5] = value
    assert_close([net(x)["y"], frozen(x)["y"]], [net.y(x)] * 2)


def test_another_default_device_changes_nothing():
    shape, outputs, geometry = CHOICES[0][1:]
    text = input_layer({"x": shape}) + conv("x", "a", outputs, geometry)
    text += layer("LRN", "a", "y", "lrn_param { norm_region: WITHIN_CHANNEL }")
    net, x = seed_weights(build(text)), torch.randn(shape)
    frozen = net.freeze()
    with torch.device("meta"):
        ours = [run(x)["y"] for run in (net, frozen, frozen, frozen)]
    assert_close(ours, [net.y(net.a(x))] * 4)


@pytest.mark.parametrize("owns_weights", [False, True])
def test_autocast_rounds_no_more_than_in_a_direct_convolution(owns_weights):
    shape, outputs, geometry = CHOICES[0][1:]
    net = seed_weights(build(input_layer({"x": shape}) + conv("x", "y", outputs, geometry)))
    runner, x = BlobRunner(net, owns_weights=owns_weights), torch.randn(shape)
    runner.blobs["x"].data = x
    for _ in range(2):
        runner.forward()
    with torch.autocast("cpu"):
        runner.forward()
    assert_close(runner.blobs["y"].data.float(), net.y(x), 2**-7)  # one step of bfloat16
