import pytest
import torch

from tests.helpers import build, refused, run_layer
from tests.parity import labels, one_layer
from tests.reference.packing import seeded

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


POSITIVE = seeded(X, 0, 0.2, 3)
ONE_BOTTOM = {
    "abs": ('type: "AbsVal"', labels(X, 3) - 1),
    "power_defaults": ('type: "Power"', X),
    "power_affine": ('type: "Power" power_param { scale: -2 shift: 0.5 }', X),
    "power_square": ('type: "Power" power_param { power: 2 scale: 3 shift: -1 }', X),
    "power_cube": ('type: "Power" power_param { power: 3 }', X),
    "power_fraction": ('type: "Power" power_param { power: 0.37 scale: 0.8 shift: 2 }', X),
    "power_negative": ('type: "Power" power_param { power: -1.5 scale: 2 }', POSITIVE),
    "power_zero": ('type: "Power" power_param { power: 0 }', TIES[0]),
    "power_scale_zero": ('type: "Power" power_param { power: 3 scale: 0 shift: -2 }', X),
    "exp": ('type: "Exp"', X),
    "exp_shifted": ('type: "Exp" exp_param { shift: 1 }', X),
    "exp_base": ('type: "Exp" exp_param { base: 2 scale: -3 shift: 0.5 }', X),
    "log": ('type: "Log"', POSITIVE),
    "log_base": ('type: "Log" log_param { base: 10 scale: -0.5 shift: 2 }', X),
    "log_base_below_one": ('type: "Log" log_param { base: 0.5 }', POSITIVE),
    "reduce_all": ('type: "Reduction"', X),
    "reduce_last_axis": ('type: "Reduction" reduction_param { axis: -1 }', X),
} | {
    f"reduce_{op}": (
        f'type: "Reduction" reduction_param {{ operation: {op} axis: 1 coeff: -2 }}',
        X,
    )
    for op in ("SUM", "ASUM", "SUMSQ", "MEAN")
}


@pytest.mark.parametrize("case", ONE_BOTTOM)
def test_one_bottom(case, assert_matches_caffe):
    layer, bottom = ONE_BOTTOM[case]
    assert_matches_caffe(layer, [bottom])


def test_power_has_a_gradient_at_zero(caplog):
    prototxt, _ = one_layer('type: "Power" power_param { power: 3 }', [(2,)])
    x = torch.tensor([0.0, 2], requires_grad=True)
    build("force_backward: true " + prototxt)(x)["y0"].sum().backward()
    assert x.grad.tolist() == [0, 12]
    assert "Caffe's is NaN" in caplog.text


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ('type: "Exp" exp_param { base: 0 }', "base is 0; it must be positive"),
        ('type: "Log" log_param { base: -2 }', "base is -2; it must be positive"),
        ('type: "Log" log_param { base: 1 }', "base is 1"),
        ('type: "Reduction" reduction_param { axis: 3 }', "axis 3 is out of range"),
    ],
)
def test_bad_options_are_named(layer, message):
    with refused("layer 'tested'", message):
        run_layer(layer, [X])
