"""Each rewrite gives the results of the graph without it, and does change the graph."""

import pytest
import torch

from caffe_on_torch.net import passes
from caffe_on_torch.net.program import Program
from tests.compare import assert_close
from tests.helpers import build, conv, layer, linear
from tests.parity import input_layer, seed_weights

MAX = "pooling_param { kernel_size: 3 stride: 2 }"
PROTOTXT = (
    input_layer({"x": (8, 3, 12, 13)})
    + conv("x", "a", 32, "kernel_size: 3 bias_term: false")
    + layer("BatchNorm", "a", "a")
    + layer("Scale", "a", "a", "scale_param { bias_term: true }")
    + layer("ReLU", "a", "a", "relu_param { negative_slope: 0.1 }")
    + layer("LRN", "a", "b", "lrn_param { alpha: 0.1 }")
    + conv("b", "c", 32, "kernel_size: 1 bias_term: false")
    + layer("BatchNorm", "c", "c")
    + layer("Eltwise", "c b", "sum")
    + layer("ReLU", "sum", "sum")
    + layer("Pooling", "sum", "pool", MAX)
    + layer("LRN", "pool", "norm", "lrn_param { beta: 0.5 }")
    + layer("LRN", "b", "within", "lrn_param { alpha: 0.2 norm_region: WITHIN_CHANNEL }")
    + linear("norm", "y", 400)
    + layer("ReLU", "y", "y")
    + layer("Reduction", "x", "cont", "reduction_param { operation: MEAN axis: 2 }")
    + layer("LSTM", "x cont", "lstm", "recurrent_param { num_output: 4 }")
    + layer("RNN", "lstm cont", "rnn", "recurrent_param { num_output: 3 }")
    + layer(
        "Deconvolution",
        "pool",
        "large",
        "convolution_param { num_output: 2 kernel_size: 8 stride: 4 }",
    )
    # These must be left alone: a top that is also an output, and a ReLU that flips order.
    + conv("x", "kept", options="loss_weight: 1")
    + layer("ReLU", "kept", "flipped", "relu_param { negative_slope: -1 }")
    + layer("Pooling", "flipped", "z", MAX)
)
REWRITES = dict.fromkeys(
    passes.ACROSS_LAYERS + [p for ps in passes.WITHIN_A_LAYER.values() for p in ps]
)


def results(rewrite, phase, device, dtype=torch.float64):
    net = seed_weights(build(PROTOTXT, phase)).to(device, dtype)
    graph = rewrite(net.graph)
    torch.manual_seed(0)
    x = torch.randn(8, 3, 12, 13).to(device, dtype).requires_grad_()
    outputs, losses = Program(graph).run({"x": x}, {}, {})
    torch.autograd.backward(
        list(outputs.values()), [top.detach().cos() for top in outputs.values()]
    )
    gradients = [x.grad, *(parameter.grad for parameter in net.parameters())]
    return graph.nodes != net.graph.nodes, [outputs, losses, gradients, list(net.buffers())]


@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda rewrite: rewrite.__name__)
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_rewrite_keeps_the_results(rewrite, phase, device):
    changed, rewritten = results(rewrite, phase, device)
    assert changed
    assert_close(rewritten, results(lambda graph: graph, phase, device)[1], 1e-10)


@pytest.mark.parametrize("rewrite", passes.WITHIN_A_LAYER["cpu"], ids=lambda r: r.__name__)
def test_float32_kernels_keep_the_results(rewrite, device):
    _, rewritten = results(rewrite, "TEST", device, torch.float32)
    assert_close(rewritten, results(lambda graph: graph, "TEST", device, torch.float32)[1])


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
@pytest.mark.parametrize("kind", passes.WITHIN_A_LAYER)
def test_all_rewrites_together_keep_the_results(kind, phase, device):
    def tune(graph):
        passes.arrange_weights(graph, kind)
        return passes.tune(graph, kind)

    expected = results(lambda graph: graph, phase, device)[1]
    assert_close(results(tune, phase, device)[1], expected, 1e-10)
