"""Inputs that are declared without a shape."""

from pathlib import Path

import pytest
import torch

import caffe_on_torch as cot
from tests.compare import assert_close
from tests.helpers import build, conv, layer, linear, refused
from tests.parity import input_layer

CONVOLVES = layer("ReLU", "x", "x") + conv("x", "y", 4, "kernel_size: 3 group: 2")


def trained(layers, shape, declaration="input: 'x'\n"):
    (net := build(input_layer({"x": shape}) + layers, "TEST")).save("weights")
    Path("net").write_text(declaration + layers)
    return net


@pytest.mark.parametrize(
    ("layers", "shape", "declaration"),
    [
        (CONVOLVES, (2, 6, 5, 7), "input: 'x'\n"),
        (conv("x", "y"), (1, 1, 4, 4), layer("Input", "", "x")),
        (linear("x", "y"), (2, 5), "input: 'x'\n"),
    ],
)
def test_the_weights_give_the_channels(layers, shape, declaration):
    net, x = trained(layers, shape, declaration), torch.randn(shape)
    assert_close(cot.load("net", "weights")(x), net(x))


def test_a_wrong_guess_is_named_and_can_be_corrected():
    net, x = trained(CONVOLVES + linear("y", "z"), (1, 2, 5, 5)), torch.randn(1, 2, 5, 5)
    with refused("input_shapes={'x': (1, 2, 224, 224)}", "layer 'z'"):
        cot.load("net", "weights")
    assert_close(cot.load("net", "weights", input_shapes={"x": x.shape})(x), net(x))


def test_lines_stay_right_after_the_input_is_added():
    with refused("<text>:3: layer 'z'"):
        build("input: 'x'\n" + conv("x", "y") + conv("y", "z", 0))


def test_input_shapes_override_the_prototxts():
    Path("net").write_text(input_layer({"x": (1, 2), "w": (3,)}))
    assert cot.load("net", input_shapes={"w": [4, 5]}).input_shapes == {"x": (1, 2), "w": (4, 5)}
    with refused("net: input_shapes names 'v', but the inputs are ['x', 'w']"):
        cot.load("net", input_shapes={"v": [1]})
