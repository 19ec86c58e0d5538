"""Finite differences in float64, for the types whose gradient in Caffe is the true one."""

import pytest
import torch

from tests.helpers import build
from tests.parity import labels, one_layer, seed_weights

X = (2, 2, 3, 3)
CLASSES = [(3, 4), labels(3, 4)]
WINDOW = "convolution_param { num_output: 2 kernel_size: 2 stride: 2 pad: 1 group: 2 }"
# Bottoms that are given as shapes get a gradient.
CASES = {
    "AbsVal": ("", [X]),
    "BNLL": ("", [X]),
    "BatchNorm": ("", [X]),
    "BatchReindex": ("", [X, [1, 1, 0]]),
    "Bias": ("", [X]),
    "Clip": ("clip_param { min: -0.5 max: 0.3 }", [X]),
    "Concat": ("", [X, X]),
    "ContrastiveLoss": (
        "contrastive_loss_param { legacy_version: true margin: 3 }",
        [(2, 3), (2, 3), [0, 1]],
    ),
    "Convolution": (WINDOW, [X]),
    "Crop": ("crop_param { offset: 1 }", [X, (1, 1, 2, 1)]),
    "Deconvolution": (WINDOW, [(1, 2, 2, 2, 2, 2)]),
    "ELU": ("elu_param { alpha: 0.5 }", [X]),
    "Eltwise": ("eltwise_param { operation: PROD }", [X, X]),
    "Embed": ("embed_param { input_dim: 3 num_output: 2 }", [[2, 0, 2]]),
    "EuclideanLoss": ("", [X, X]),
    "Exp": ("exp_param { base: 3 scale: 2 shift: 1 }", [X]),
    "Filter": ("", [X, [0, 1]]),
    "Flatten": ("", [X]),
    "HingeLoss": ("hinge_loss_param { norm: L2 }", CLASSES),
    "Im2col": (WINDOW, [X]),
    "InfogainLoss": ("", [*CLASSES, labels((4, 4), 5)]),
    "InnerProduct": ("inner_product_param { num_output: 2 }", [X]),
    "LRN": ("", [X]),
    "Log": ("log_param { base: 2 scale: 2 shift: 3 }", [X]),
    "MVN": ("", [X]),
    "PReLU": ("", [X]),
    "Parameter": ("parameter_param { shape { dim: 3 } }", []),
    "Pooling": ("pooling_param { pool: AVE kernel_size: 2 stride: 2 }", [X]),
    "Power": ("power_param { power: 1.5 scale: 2 shift: 3 }", [X]),
    "ReLU": ("relu_param { negative_slope: 0.1 }", [X]),
    "Reduction": ("reduction_param { operation: SUMSQ axis: 2 }", [X]),
    "Reshape": ("reshape_param { shape { dim: [3, -1] } }", [X]),
    "SPP": ("spp_param { pyramid_height: 2 }", [X]),
    "Scale": ("scale_param { bias_term: true }", [X]),
    "Sigmoid": ("", [X]),
    "SigmoidCrossEntropyLoss": ("", [X, labels(X, 2)]),
    "Softmax": ("", [X]),
    "SoftmaxWithLoss": ("", CLASSES),
    "Swish": ("swish_param { beta: 2 }", [X]),
    "TanH": ("", [X]),
    "Tile": ("tile_param { tiles: 2 }", [X]),
}


@pytest.mark.parametrize("kind", CASES)
def test_gradient_is_the_true_one(kind, device):
    options, bottoms = CASES[kind]
    prototxt, inputs = one_layer(f'type: "{kind}" {options}', bottoms)
    net = seed_weights(build(prototxt)).to(device, torch.float64)
    tensors = [
        torch.tensor(array, dtype=torch.float64, device=device).requires_grad_(
            isinstance(given, tuple)
        )
        for array, given in zip(inputs.values(), bottoms, strict=True)
    ]
    assert net(*tensors)["y0"].dtype == torch.float64
    # gradcheck changes its inputs in place, so the net sees the weights move too.
    everything = (*tensors, *net.parameters())
    assert torch.autograd.gradcheck(lambda *_: net(*tensors)["y0"], everything, nondet_tol=1e-12)
