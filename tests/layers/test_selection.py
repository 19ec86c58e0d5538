import pytest

from tests.helpers import layer, linear, refused, run_layer
from tests.parity import input_layer, labels

X = (2, 3, 4, 5)
TIES = labels(X, 3)
ARGMAX = {
    "each_item": ("", X),
    "top_k_with_values": ("top_k: 3 out_max_val: true", X),
    "two_axes_become_three": ("top_k: 2", (4, 5)),
    "all_of_them": ("top_k: 5", (4, 5)),
    "tie_at_the_cut": ("top_k: 2", [[1, 9, 1, 1, 0]]),
    "ties": ("", TIES),
    "ties_in_top_k": ("top_k: 30", TIES),
    "axis": ("axis: 1", TIES),
    "first_axis": ("axis: 0 top_k: 2", TIES),
    "values_along_an_axis": ("axis: -1 top_k: 2 out_max_val: true", X),
}


@pytest.mark.parametrize("case", ARGMAX)
def test_argmax(case, assert_matches_caffe):
    options, bottom = ARGMAX[case]
    assert_matches_caffe(f'type: "ArgMax" argmax_param {{ {options} }}', [bottom], backward=None)


@pytest.mark.parametrize(
    ("kind", "picks"),
    [
        ("Filter", [1, 0, -0.5, 0]),
        ("Filter", [[1], [1], [1], [1]]),
        ("BatchReindex", [3, 0, 0, 2, 0]),
        ("BatchReindex", [1.9]),
    ],
)
def test_picking_items(kind, picks, assert_net_matches_caffe):
    """Caffe aborts if backward is forced through these, so the gradient goes to weights."""
    inputs = {"x": (4, 2, 3), "picks": picks}
    prototxt = (
        input_layer(inputs)
        + linear("x", "features")
        + layer(kind, "features picks", "picked")
        + layer(
            "Reduction", "picked", "loss", "reduction_param { operation: SUMSQ } loss_weight: 1"
        )
        + layer("Split", "picked", "shown")
    )
    assert_net_matches_caffe(prototxt, inputs, backward="loss")


@pytest.mark.parametrize("selector", [[0, 2, 1], [0, 0, 0]])
def test_filter_of_several_bottoms(selector, assert_matches_caffe):
    assert_matches_caffe('type: "Filter"', [(3, 2, 2), (3,), selector], tops=2, backward=None)


@pytest.mark.parametrize(
    ("body", "bottoms", "message"),
    [
        ('type: "ArgMax" argmax_param { top_k: 0 }', [X], "it must be from 1 to 60"),
        ('type: "ArgMax" argmax_param { top_k: 4 axis: 1 }', [X], "it must be from 1 to 3"),
        ('type: "Filter"', [X, X, (2,)], "1 tops for 3 bottoms"),
        ('type: "Filter"', [X, (2, 2)], "one value an item"),
        ('type: "Filter"', [X, (3,)], "one batch size"),
        ('type: "BatchReindex"', [X, (2, 1)], "exactly one axis"),
        ('type: "BatchReindex"', [X, [0, 2]], "index 2 is outside 0 to 1"),
    ],
)
def test_bad_options_are_named(body, bottoms, message):
    with refused("layer 'tested'", message):
        run_layer(body, bottoms)
