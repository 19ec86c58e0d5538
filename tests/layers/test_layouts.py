"""Results do not depend on how a bottom, or the diff of a top, lies in memory."""

import itertools

import pytest
import torch

from tests.compare import assert_close
from tests.helpers import build
from tests.parity import one_layer, seed_weights

WINDOW = "convolution_param { num_output: 3 kernel_size: 1 }"
CASES = {
    "batch_statistics": 'type: "BatchNorm"',
    "stored_statistics": 'type: "BatchNorm" batch_norm_param { use_global_stats: true }',
    "convolution": f'type: "Convolution" {WINDOW}',
    "deconvolution": f'type: "Deconvolution" {WINDOW}',
    "im2col": f'type: "Im2col" {WINDOW}',
    "max": 'type: "Pooling" pooling_param { kernel_size: 2 pad: 1 }',
    "average": 'type: "Pooling" pooling_param { pool: AVE kernel_size: 2 pad: 1 }',
    "global_average": 'type: "Pooling" pooling_param { pool: AVE global_pooling: true }',
    "lrn_across": 'type: "LRN"',
    "prelu": 'type: "PReLU"',
    "softmax": 'type: "Softmax"',
}


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def reshaped(x):
    """What a reshape makes of channels_last: axes of size 1 get strides that hide the layout."""
    x = channels_last(x)
    strides = [stride if size > 1 else 1 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(x.shape, strides)


@pytest.mark.parametrize("shape", [(1, 3, 2, 4), (2, 3, 1, 4), (2, 3, 4, 1)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_layout_changes_nothing(case, shape, device):
    prototxt, inputs = one_layer(CASES[case], [shape])
    layer = seed_weights(build(prototxt)).to(device).tested

    def results(of_bottom, of_diff):
        x = of_bottom(torch.tensor(inputs["x0"], device=device)).requires_grad_()
        y = layer(x)
        return [
            y,
            *torch.autograd.grad(
                y, [x, *layer.parameters()], of_diff(y.detach().cos() + y.detach())
            ),
        ]

    layouts = [torch.Tensor.contiguous, channels_last, reshaped]
    expected, *others = itertools.starmap(results, itertools.product(layouts, repeat=2))
    for found in others:
        assert_close(found, expected)
