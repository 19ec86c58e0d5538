"""The kernels that only frozen nets use give the results of the plain graph."""

import copy
import pickle

import pytest
import torch

from caffe_on_torch.net import passes
from tests.compare import assert_close
from tests.helpers import build, conv, layer
from tests.parity import input_layer, seed_weights

SUMS = [("", "ReLU")] * 3 + [("", "ReLU6"), ("coeff: [1, 2]", "ReLU"), ("operation: MAX", "ReLU")]
PROTOTXT = (
    input_layer({"x": (2, 3, 20, 23)})
    + conv("x", "a", 8, "kernel_size: 3 pad: 1")
    + layer("ReLU6", "a", "a")
    + layer("Pooling", "a", "b", "pooling_param { kernel_size: 3 stride: 2 }")
    + conv("b", "c", 8, "kernel_size: 3 pad: 2 dilation: 2 group: 8 bias_term: false")
    + layer("ReLU", "c", "c", "relu_param { negative_slope: -0.5 }")
    + conv("c", "d", 8, "kernel_size: 1")
    + layer("Eltwise", "b d", "e")
    + layer("ReLU", "e", "e")
    + layer("Pooling", "e", "f", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }")
    + conv("f", "g", 2, "kernel_size: 3 stride: 2")
    + layer("ReLU", "g", "g")
    + layer("Permute", "g", "h", "permute_param { order: [0, 2, 3, 1] }")
    + layer("Softmax", "h", "last_axis", "softmax_param { axis: -1 }")
    + layer("Softmax", "e", "channels")
    # Sums of two convolutions, of a later value, with coefficients, and before other activations.
    + "".join(
        conv("a", f"p{i}", 8, "kernel_size: 3 pad: 1")
        + (conv("a", f"q{i}", 8, "kernel_size: 1") if i % 2 else layer("TanH", "a", f"q{i}"))
        + layer("Eltwise", f"p{i} q{i}", f"s{i}", f"eltwise_param {{ {options} }}")
        + layer(kind, f"s{i}", f"r{i}", "relu_param { negative_slope: 0.5 }" * (i == 2))
        for i, (options, kind) in enumerate(
            [("", "ReLU")] * 3
            + [("", "ReLU6"), ("coeff: [1, 2]", "ReLU"), ("operation: MAX", "ReLU")]
        )
    )
    + layer("PriorBox", "g x", "priors", "prior_box_param { min_size: 4 }")
)


@pytest.fixture
def net(device):
    return seed_weights(build(PROTOTXT, "TEST")).to(device)


def test_frozen_nets_follow_changing_sizes(net):
    frozen = net.freeze()
    assert len(passes.tune_frozen(frozen.graph, "cpu").nodes) < len(frozen.graph.nodes)
    # At 9 x 9 the last convolution's bottom is smaller than its kernel.
    for shape in (2, 3, 20, 23), (1, 3, 401, 230), (1, 3, 9, 9), (2, 3, 20, 23), (2, 3, 20, 23):
        x = torch.randn(shape).to(net.device) * 3
        assert_close(outputs := frozen(x), net(x))
        outputs["priors"].zero_()


def test_frozen_nets_follow_new_weights_types_and_copying(net):
    with torch.inference_mode():
        made_in_inference_mode = net.freeze()
    frozen, x = net.freeze(), torch.randn(2, 3, 20, 23).to(net.device)
    assert_close(made_in_inference_mode(x), frozen(x))
    net.a.weight.data.mul_(-1)
    frozen.load_state_dict(net.state_dict())
    for other in frozen, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)):
        assert_close(other(x), net(x))
    assert_close(frozen.double()(x), net.double()(x), 1e-12)
