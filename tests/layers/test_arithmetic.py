import pytest

from tests.helpers import refused, run_layer
from tests.parity import labels

X = (2, 3, 4)
TIES = [labels(X, 2, seed) for seed in range(3)]
ELTWISE = {
    "sum": ("", [X, X]),
    "weighted_sum": ("coeff: [2, -0.5, 1]", [X, X, X]),
    "product": ("operation: PROD", [X, X, X]),
    "product_with_zeros": ("operation: PROD", TIES),
    "unstable_product": ("operation: PROD stable_prod_grad: false", [X, X]),
    "maximum": ("operation: MAX", [X, X, X]),
    "maximum_with_ties": ("operation: MAX", TIES),
    "maximum_ignores_coeff": ("operation: MAX coeff: [2, 3]", [X, X]),
}


@pytest.mark.parametrize("case", ELTWISE)
def test_eltwise(case, assert_matches_caffe):
    options, bottoms = ELTWISE[case]
    assert_matches_caffe(f'type: "Eltwise" eltwise_param {{ {options} }}', bottoms)


@pytest.mark.parametrize(
    ("options", "bottoms", "message"),
    [
        ("", [X, (2, 3, 1)], "[[2, 3, 4], [2, 3, 1]]; they must be equal"),
        ("coeff: 1", [X, X], "1 coeffs for 2 bottoms"),
        ("operation: PROD coeff: [1, 1]", [X, X], "coeff is for SUM"),
        ("", [X], "the number of bottoms is 1, but this type takes at least 2"),
    ],
)
def test_bad_eltwise_is_named(options, bottoms, message):
    with refused("layer 'tested' (Eltwise)", message):
        run_layer(f'type: "Eltwise" eltwise_param {{ {options} }}', bottoms)
