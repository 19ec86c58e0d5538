"""The kernels that only inference uses give the results of the plain graph."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from caffe_on_torch.net import passes
from tests.compare import assert_close
from tests.helpers import build, conv, layer
from tests.parity import input_layer, seed_weights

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
    assert len(passes.tune_at_rest(frozen.graph, "cpu").nodes) < len(frozen.graph.nodes)
    # At 9 x 9 the last convolution's bottom is smaller than its kernel.
    for shape in [(2, 3, 20, 23), (1, 3, 401, 230), (1, 3, 9, 9), (1, 3, 50, 60)] * 3:
        x = torch.randn(shape).to(net.device) * 3
        assert_close(outputs := frozen(x), net(x))
        outputs["priors"].zero_()


def test_frozen_nets_follow_new_weights_types_and_copying(net):
    with torch.inference_mode():
        made_in_inference_mode = net.freeze()
    frozen, x = net.freeze(), torch.randn(2, 3, 20, 23).to(net.device)
    for _ in range(3):
        assert_close(made_in_inference_mode(x), frozen(x))
    net.a.weight.data.mul_(-1)
    frozen.load_state_dict(net.state_dict())
    for other in frozen, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)):
        assert_close(other(x), net(x))
    assert_close(frozen.double()(x), net.double()(x), 1e-12)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    shape=st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 20]), *[st.integers(5, 40)] * 2),
    outputs=st.sampled_from([2, 24, 64]),
    kernel=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    stride=st.integers(1, 3),
    options=st.sampled_from(["", "", "bias_term: false", "pad: 1"]),
)
def test_any_convolution_gives_the_same_frozen(shape, outputs, kernel, stride, options):
    geometry = f"kernel_size: {list(kernel)} stride: {stride} {options}"
    text = input_layer({"x": shape}) + conv("x", "y", outputs, geometry) + layer("ReLU", "y", "y")
    net = seed_weights(build(text, "TEST"))
    frozen = net.freeze()
    for x in torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)):
        assert_close(frozen(x), net(x))


@pytest.mark.parametrize("size", [(50, 50), (51, 52), (4, 700)])
@pytest.mark.parametrize("ceil", ["true", "false"])
@pytest.mark.parametrize(
    "window", [(2, 1, 0), (2, 2, 0), (3, 1, 0), (3, 2, 0), (3, 3, 0), (3, 1, 1), (3, 2, 1)]
)
def test_any_max_pooling_gives_the_same_frozen(size, ceil, window):
    options = "kernel_size: {} stride: {} pad: {}".format(*window)
    pooling = layer("Pooling", "x", "y", f"pooling_param {{ {options} ceil_mode: {ceil} }}")
    net = build(input_layer({"x": (1, 16, *size)}) + pooling, "TEST")
    frozen = net.freeze()
    for x in torch.randn(3, 1, 16, *size) - 1:
        assert_close(frozen(x), net(x), 0)


@pytest.mark.parametrize("where", ["input", "weight", "view"])
@pytest.mark.parametrize("activation", ["ReLU", "ReLU6"])
def test_an_activation_hides_no_nan(activation, where):
    text = input_layer({"x": (1, 3, 9, 9)}) + layer("Scale", "x", "a")
    text += conv("a", "y", 8, "kernel_size: 3 pad: 1") + layer(activation, "y", "y")
    net, x = seed_weights(build(text, "TEST")), torch.randn(1, 3, 9, 9)
    frozen = net.freeze()
    view = frozen.a.blob(0).data_view() if where == "view" else None
    for _ in range(3):
        frozen(x)
    {"input": x[0, 0, 0], "weight": frozen.a.weight, "view": view}[where][1] = torch.nan
    net.load_state_dict(frozen.state_dict())
    assert net(x)["y"].isnan().any()
    for _ in range(3):
        assert_close(frozen(x), net(x))


@pytest.mark.parametrize("threads", [2, 3, 4])
@pytest.mark.parametrize("shape", [(1, 4, 10, 10), (1, 1, 400)])
@pytest.mark.parametrize("options", ["", "bias_term: false", "transpose: true"])
def test_a_single_row_is_shared_among_threads(options, shape, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(passes.inference, "linear", None)
    axis = 1 if len(shape) == 4 else 2
    param = f"inner_product_param {{ num_output: 294 axis: {axis} {options} }}"
    net = build(input_layer({"x": shape}) + layer("InnerProduct", "x", "y", param), "TEST")
    frozen, exact = seed_weights(net).freeze(), net.double()
    for x in torch.randn(4, *shape):
        assert_close(frozen(x), exact(x))
