"""LRN with a backward pass of its own, and across channels, as a product with a banded matrix."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.layers.normalisation import LRN
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.passes.products import linear

# The product's cost grows with the square of the channels.
_MOST_CHANNELS = 1024


def band_lrn(graph: Graph) -> Graph:
    return graph.rewritten(
        {
            index: [replace(node, op=_FastLRN(node.layer))]
            for index, node in enumerate(graph.nodes)
            if type(node.layer) is LRN and graph.values[node.bottoms[0]].shape[1] <= _MOST_CHANNELS
        }
    )


@dataclass(frozen=True)
class _FastLRN:
    layer: LRN

    def __call__(self, x: Tensor) -> Tensor:
        return _Function.apply(x, self.layer)


def _neighbours(layer: LRN, x: Tensor, plus: float = 0) -> Tensor:
    """alpha * the mean over each value's neighbours, which is its own transpose."""
    size, channels = layer.size, x.shape[1]
    like: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
    if not layer.across_channels:
        mean = F.avg_pool2d(x, size, 1, size // 2)
        return torch.add(torch.full((), plus, **like), mean, alpha=layer.alpha, out=mean)
    band = torch.full((channels, channels), layer.alpha / size, **like)
    band = band.triu_(-(size // 2)).tril_(size // 2)
    if x.is_contiguous(memory_format=torch.channels_last):
        bias = torch.full((channels,), plus, **like) if plus else None
        return linear(x.permute(0, 2, 3, 1), band, bias).permute(0, 3, 1, 2)
    return (band @ x.flatten(2)).view(x.shape).add_(plus)


class _Function(torch.autograd.Function):
    """With n for `_neighbours`: s = k + n(x^2); y = x s^-b; dx = dy s^-b - 2 b x n(dy y / s)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: LRN) -> Tensor:
        scale = _neighbours(layer, x * x, layer.k)
        if layer.beta == 0.75:  # nearly always; two roots are several times faster than pow
            power = scale.rsqrt()
            power.div_(power.rsqrt())
        else:
            power = scale.pow(-layer.beta)
        ctx.layer = layer
        ctx.save_for_backward(x, scale, power)
        return x * power

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None]:
        x, scale, power = ctx.saved_tensors
        if torch.is_grad_enabled():  # the caller wants second derivatives
            return torch.autograd.grad(ctx.layer.forward(x), x, dy, create_graph=True)[0], None
        dx = power * dy[0]
        spread = _neighbours(ctx.layer, (dx * x).div_(scale))
        return dx.addcmul_(x, spread, value=-2 * ctx.layer.beta), None
