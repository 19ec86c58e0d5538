import numpy as np
import pytest
import torch

from tests import parity
from tests.compare import assert_close
from tests.helpers import refused, run_layer

X = (2, 3, 4, 5)
WITH_ZEROS = parity.labels(X, 3) - 1
CASES = {
    "relu": ('type: "ReLU"', WITH_ZEROS),
    "leaky_relu": ('type: "ReLU" relu_param { negative_slope: 0.1 }', WITH_ZEROS),
    "relu_with_a_negative_slope": ('type: "ReLU" relu_param { negative_slope: -0.5 }', X),
    "softmax": ('type: "Softmax"', X),
    "softmax_last_axis": ('type: "Softmax" softmax_param { axis: -1 }', X),
    "softmax_first_axis": ('type: "Softmax" softmax_param { axis: 0 }', (5,)),
    "softmax_of_large_values": ('type: "Softmax"', np.array([[1000, 999, -1000]])),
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
