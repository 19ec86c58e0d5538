import numpy as np
import pytest
import torch

from tests import parity
from tests.compare import assert_close
from tests.helpers import refused, run_layer

X = (2, 3, 4, 5)
WITH_ZEROS = parity.labels(X, 3) - 1
WIDE = np.array([[-200, -40, -3, -0.5, 0, 0.1, 2, 19, 21, 200]])
CASES = {
    "relu": ('type: "ReLU"', WITH_ZEROS),
    "leaky_relu": ('type: "ReLU" relu_param { negative_slope: 0.1 }', WITH_ZEROS),
    "relu_with_a_negative_slope": ('type: "ReLU" relu_param { negative_slope: -0.5 }', X),
    "softmax": ('type: "Softmax"', X),
    "softmax_last_axis": ('type: "Softmax" softmax_param { axis: -1 }', X),
    "softmax_first_axis": ('type: "Softmax" softmax_param { axis: 0 }', (5,)),
    "softmax_of_large_values": ('type: "Softmax"', np.array([[1000, 999, -1000]])),
    "prelu": ('type: "PReLU"', WITH_ZEROS),
    "prelu_two_axes": ('type: "PReLU"', (4, 3)),
    "prelu_shared": ('type: "PReLU" prelu_param { channel_shared: true }', X),
    "elu": ('type: "ELU"', X),
    "elu_alpha": ('type: "ELU" elu_param { alpha: 0.3 }', WITH_ZEROS),
    "elu_negative_alpha": ('type: "ELU" elu_param { alpha: -2 }', X),
    "sigmoid": ('type: "Sigmoid"', WIDE),
    "tanh": ('type: "TanH"', WIDE),
    "bnll": ('type: "BNLL"', WIDE),
    "bnll_near_zero": ('type: "BNLL"', X),
    "dropout_in_test": ('type: "Dropout" phase: TEST', X),
}


@pytest.mark.parametrize("case", CASES)
def test_activation(case, assert_matches_caffe):
    layer, bottom = CASES[case]
    assert_matches_caffe(layer, [bottom])


@pytest.mark.parametrize("ratio", [0.5, 0.3, 0.9])
def test_seeded_dropout_draws_caffes_mask_on_the_cpu(ratio, caffe):
    layer = f'type: "Dropout" dropout_param {{ dropout_ratio: {ratio} }}'
    parity.compare_net(caffe, "cpu", *parity.one_layer(layer, [X]), repeats=2)


def test_unseeded_dropout_follows_torchs_seed(device):
    def draw(seed):
        torch.manual_seed(seed)
        layer = 'type: "Dropout" dropout_param { dropout_ratio: 0.2 }'
        return run_layer(layer, [np.ones((100, 100))], device=device)[0][0]

    assert_close(draw(1).unique(), np.array([0, 1.25]))
    assert (draw(1) == 0).float().mean().item() == pytest.approx(0.2, abs=0.015)
    assert draw(1).equal(draw(1))
    assert not draw(1).equal(draw(2))


def test_dropping_everything_is_refused():
    with refused("dropout_ratio is 1"):
        run_layer('type: "Dropout" dropout_param { dropout_ratio: 1 }', [X])


@pytest.mark.parametrize("threshold", [0, -1, 0.5])
def test_threshold(threshold, assert_matches_caffe):
    layer = f'type: "Threshold" threshold_param {{ threshold: {threshold} }}'
    assert_matches_caffe(layer, [WITH_ZEROS], backward=None)


def test_prelu_slopes_start_at_a_quarter_or_from_the_filler():
    assert run_layer('type: "PReLU"', [[[-4, 4]]])[0][0].tolist() == [[-1, 4]]
    filled = 'type: "PReLU" prelu_param { filler { value: 2 } }'
    assert run_layer(filled, [[[-4, 4]]])[0][0].tolist() == [[-8, 4]]


@pytest.mark.parametrize("beta", [1, 1.5, 0, -2])
def test_swish(beta, device):
    layer = f'type: "Swish" swish_param {{ beta: {beta} }}'
    (y,), (x,) = run_layer(layer, [WIDE / 4], device=device)
    y.sum().backward()
    sigmoid = 1 / (1 + np.exp(-beta * WIDE / 4))
    expected = WIDE / 4 * sigmoid
    assert_close([y, x.grad], [expected, beta * expected + sigmoid * (1 - beta * expected)])


def test_clip_passes_the_gradient_at_its_limits(device):
    layer = 'type: "Clip" clip_param { min: -1 max: 2 }'
    (y,), (x,) = run_layer(layer, [[-3, -1, 0.5, 2, 7]], device=device)
    y.sum().backward()
    assert y.tolist() == [-1, -1, 0.5, 2, 2]
    assert x.grad.tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("layer", "bottom", "message"),
    [
        ('type: "Clip"', X, "Give a clip_param"),
        ('type: "Clip" clip_param { min: 2 max: 1 }', X, "min is 2 and max 1"),
        ('type: "PReLU"', (5,), "the bottom has shape [5]; this layer needs a batch axis"),
    ],
)
def test_bad_options_are_named(layer, bottom, message):
    with refused("layer 'tested'", message):
        run_layer(layer, [bottom])
