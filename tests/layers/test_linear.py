import pytest

from tests.helpers import build, layer, refused, run_layer
from tests.parity import input_layer, labels

INNER_PRODUCT = {
    "plain": ("", (4, 6)),
    "flattens": ("", (2, 3, 4, 2)),
    "one_item": ("", (1, 6)),
    "no_bias": ("bias_term: false", (4, 6)),
    "transposed": ("transpose: true", (2, 3, 4)),
    "later_axis": ("axis: 2", (2, 3, 4, 2)),
    "last_axis": ("axis: -1", (2, 3, 4)),
    "no_batch_axis": ("axis: 0", (2, 3)),
}


@pytest.mark.parametrize("case", INNER_PRODUCT)
def test_inner_product(case, assert_matches_caffe):
    options, bottom = INNER_PRODUCT[case]
    body = f'type: "InnerProduct" inner_product_param {{ num_output: 5 {options} }}'
    assert_matches_caffe(body, [bottom])


X = (2, 3, 4, 5)
SCALE = {
    "by_channel": ("", [X]),
    "with_bias": ("bias_term: true", [X]),
    "two_axes": ("axis: 1 num_axes: 2 bias_term: true", [X]),
    "to_the_end": ("axis: 2 num_axes: -1", [X]),
    "whole": ("axis: 0 num_axes: -1 bias_term: true", [X]),
    "negative_axis": ("axis: -2", [X]),
    "scalar": ("num_axes: 0 bias_term: true", [X]),
    "second_bottom": ("axis: 0", [X, (2, 3)]),
    "second_bottom_with_bias": ("axis: 1 bias_term: true", [X, (3, 4)]),
    "scalar_second_bottom": ("", [X, ()]),
}


@pytest.mark.parametrize("case", SCALE)
def test_scale(case, assert_matches_caffe):
    options, bottoms = SCALE[case]
    assert_matches_caffe(f'type: "Scale" scale_param {{ {options} }}', bottoms)


def test_scale_starts_as_the_identity():
    (y,), (x,) = run_layer('type: "Scale" scale_param { bias_term: true }', [X])
    assert y.equal(x)


def test_scale_does_not_stretch_a_size_of_one():
    with refused("operand of shape [2, 3, 1, 1] does not match the bottom, [2, 3, 4, 5]"):
        run_layer('type: "Scale" scale_param { axis: 0 }', [X, (2, 3, 1, 1)])


BIAS = {
    "by_channel": ("", [X]),
    "two_axes": ("axis: 0 num_axes: 2", [X]),
    "to_the_end": ("axis: -2 num_axes: -1", [X]),
    "scalar": ("num_axes: 0", [X]),
    "second_bottom": ("axis: 1 num_axes: 3", [X, (3, 4)]),
    "scalar_second_bottom": ("", [X, ()]),
}


@pytest.mark.parametrize("case", BIAS)
def test_bias(case, assert_matches_caffe):
    options, bottoms = BIAS[case]
    assert_matches_caffe(f'type: "Bias" bias_param {{ {options} }}', bottoms)


EMBED = {
    "repeated_indices": ("", labels((4, 3), 5)),
    "no_bias": ("bias_term: false", labels(7, 5)),
    "three_axes": ("", labels((3, 1, 1), 5)),
}


@pytest.mark.parametrize("case", EMBED)
def test_embed(case, assert_net_matches_caffe):
    options, words = EMBED[case]
    inputs = {"words": words, "target": (*words.shape, 2)}
    prototxt = (
        input_layer(inputs)
        + layer("Embed", "words", "y", f"embed_param {{ input_dim: 5 num_output: 2 {options} }}")
        + layer("EuclideanLoss", "y target", "loss")
        + layer("Split", "y", "shown")
    )
    assert_net_matches_caffe(prototxt, inputs, backward="loss")


@pytest.mark.parametrize(
    ("options", "words", "message"),
    [
        ("input_dim: 5 num_output: 2", [0, 5], "index 5 is outside 0 to 4"),
        ("input_dim: 5 num_output: 2", [-1, 2], "index -1 is outside 0 to 4"),
        ("num_output: 2", [0], "input_dim is 0"),
    ],
)
def test_bad_embed_is_named(options, words, message):
    with refused("layer 'tested' (Embed)", message):
        run_layer(f'type: "Embed" embed_param {{ {options} }}', [words])


PARAMETER = layer("Parameter", "", "p", "parameter_param { shape { dim: [2, 3] } }")


def test_parameter(assert_net_matches_caffe):
    inputs = {"x": (2, 3)}
    prototxt = (
        input_layer(inputs) + PARAMETER + layer("Scale", "x p", "y", "scale_param { axis: 0 }")
    )
    assert_net_matches_caffe(prototxt, inputs)


def test_parameter_gradient_accumulates(caplog):
    net = build("force_backward: true " + PARAMETER)
    for _ in range(2):
        net()["p"].sum().backward()
    assert net.p.weight.tolist() == [[0] * 3] * 2
    assert net.p.weight.grad.tolist() == [[2] * 3] * 2
    assert "Here it accumulates" in caplog.text
