import pytest

from tests.helpers import refused, run_layer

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
    layer = f'type: "InnerProduct" inner_product_param {{ num_output: 5 {options} }}'
    assert_matches_caffe(layer, [bottom])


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
