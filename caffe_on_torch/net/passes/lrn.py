"""LRN across channels as a product with a banded matrix, with a backward pass of its own."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.layers.normalisation import LRN
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.passes.products import linear

# The product's cost grows with the square of the channels.
_MOST_CHANNELS = 1024


def band_lrn(graph: Graph) -> Graph:
    return graph.rewritten(
        {
            index: [replace(node, op=_BandedLRN(node.layer))]
            for index, node in enumerate(graph.nodes)
            if type(node.layer) is LRN
            and node.layer.across_channels
            and graph.values[node.bottoms[0]].shape[1] <= _MOST_CHANNELS
        }
    )


class _BandedLRN:
    def __init__(self, layer: LRN) -> None:
        self.layer = layer

    def __call__(self, x: Tensor) -> Tensor:
        channels, size = x.shape[1], self.layer.size
        band = torch.full([channels] * 2, self.layer.alpha / size, dtype=x.dtype, device=x.device)
        return _Function.apply(x, band.triu_(-(size // 2)).tril_(size // 2), self.layer)


def _across_channels(band: Tensor, x: Tensor) -> Tensor:
    if x.is_contiguous(memory_format=torch.channels_last):
        return linear(x.permute(0, 2, 3, 1), band).permute(0, 3, 1, 2)
    return (band @ x.flatten(2)).view(x.shape)


class _Function(torch.autograd.Function):
    """s = k + band x^2; p = s^-beta; y = x p; dx = dy p - 2 beta x band (dy x p / s)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, band: Tensor, layer: LRN) -> Tensor:
        scale = _across_channels(band, x * x).add_(layer.k)
        if layer.beta == 0.75:  # nearly always; two roots are several times faster than pow
            power = scale.rsqrt()
            power.mul_(power.sqrt())
        else:
            power = scale.pow(-layer.beta)
        ctx.layer = layer
        ctx.save_for_backward(x, band, scale, power)
        return x * power

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None, None]:
        x, band, scale, power = ctx.saved_tensors
        if torch.is_grad_enabled():  # the caller wants second derivatives
            return (
                torch.autograd.grad(ctx.layer.forward(x), x, dy, create_graph=True)[0],
                None,
                None,
            )
        dx = power * dy[0]
        spread = _across_channels(band, (dx * x).div_(scale))
        return dx.addcmul_(x, spread, value=-2 * ctx.layer.beta), None, None
