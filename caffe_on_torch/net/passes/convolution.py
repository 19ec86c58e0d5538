"""Choosing how to convolve on the CPU. The choice follows from shapes, so runs repeat exactly."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.convolution import Convolution
from caffe_on_torch.layers.forks.mobile import CONVOLUTIONS
from caffe_on_torch.net.graph import Graph, Node
from caffe_on_torch.net.passes import winograd
from caffe_on_torch.net.passes.normalisation import Normalised
from caffe_on_torch.net.passes.products import can_use_onednn, linear
from caffe_on_torch.proto.stored import Shape

# On a smaller top, an autograd function in Python costs more than our bias gradient saves.
_LEAST_TOP = 400_000


def filters_images(layer: Layer | None) -> TypeGuard[Convolution]:
    if not isinstance(layer, Convolution) or type(layer) not in CONVOLUTIONS:
        return False
    return (layer.axis, len(layer.kernel)) == (1, 2)


def suits_onednn(layer: Convolution, x: Tensor, weight: Tensor) -> bool:
    sizes = zip(x.shape[2:], layer.pad, layer.extent, strict=True)
    fits = len(x) > 0 and all(size + 2 * pad >= extent for size, pad, extent in sizes)
    return fits and can_use_onednn(x, weight) and not layer.trips_onednn(x)


def is_finite(x: Tensor) -> bool:
    """Also False if the sum overflows, which makes this the fastest way to ask."""
    return math.isfinite(x.sum().item())


def patches(layer: Convolution, x: Tensor) -> Tensor:
    """A view of N, H, W, kernel height, kernel width, C, for a layer with no dilation."""
    if any(layer.pad):
        x = F.pad(x, [layer.pad[1], layer.pad[1], layer.pad[0], layer.pad[0]])
    for axis, size, stride in zip((2, 3), layer.kernel, layer.stride, strict=True):
        x = x.unfold(axis, size, stride) if (size, stride) != (1, 1) else x.unsqueeze(-1)
    return x.permute(0, 2, 3, 4, 5, 1)


def _convolve(layer: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not suits_onednn(layer, x, weight):
        return layer.convolve(x, weight, bias)
    rows = winograd.rows_at_a_time(layer, x, winograd.PER_WEIGHT_MADE)
    if rows and is_finite(x):  # else the mixing would spread NaN over whole bands
        along_width = partial(_directly, geometry=((1, 1), (0, layer.pad[1]), (1, 1), layer.group))
        return winograd.convolve(x, weight, bias, layer.pad[0], rows, along_width)
    places = x.numel() // x.shape[1] // math.prod(layer.stride)
    if (layer.group, *layer.dilation) == (1, 1, 1) and 4 * places < layer.num_output:
        # oneDNN would copy the weights three times, and they are larger than these patches.
        matrix = weight.permute(0, 2, 3, 1)
        if matrix.is_contiguous():
            return linear(patches(layer, x).flatten(3), matrix.flatten(1), bias).permute(0, 3, 1, 2)
    dilation = layer.dilation
    if layer.kernel == (1, 1) and torch.get_num_threads() == 1:
        dilation = (2, 2)  # changes no value, but keeps torch from a kernel half as fast
    return _directly(x, weight, bias, (layer.stride, layer.pad, dilation, layer.group))


def _directly(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Shape, Shape, Shape, int]
) -> Tensor:
    top = x.numel() // x.shape[1] // math.prod(geometry[0]) * len(weight)
    if bias is not None and bias.requires_grad and top >= _LEAST_TOP and torch.is_grad_enabled():
        return _WithSummedBias.apply(x, weight, bias, geometry)
    return torch.conv2d(x, weight, bias, *geometry)


class _WithSummedBias(torch.autograd.Function):
    """oneDNN takes several times as long as `sum` over the bias gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return torch.conv2d(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[Tensor | None, ...]:
        *geometry, group = ctx.geometry
        wanted = (*ctx.needs_input_grad[:2], False)
        dx, dw, _ = torch.ops.aten.convolution_backward(
            diffs[0], *ctx.saved_tensors, None, *geometry, False, (0, 0), group, wanted
        )
        # In two steps, or with few channels it runs on one thread.
        return dx, dw, diffs[0].sum((2, 3)).sum(0), None


@dataclass(frozen=True)
class _Chosen:
    layer: Convolution

    def __call__(self, *bottoms: Tensor) -> list[Tensor]:
        return [_convolve(self.layer, x, self.layer.weight, self.layer.bias) for x in bottoms]


def choose_convolutions(graph: Graph) -> Graph:
    changes: dict[int, list[Node]] = {}
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, Normalised) and filters_images(node.op.convolution):
            changes[index] = [replace(node, op=replace(node.op, convolve=_convolve))]
        elif filters_images(node.layer):
            changes[index] = [replace(node, op=_Chosen(node.layer))]
    return graph.rewritten(changes)
