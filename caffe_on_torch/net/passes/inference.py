"""CPU kernels for nets that need no backward pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.activations import Softmax
from caffe_on_torch.layers.linear import InnerProduct
from caffe_on_torch.layers.pooling import Pooling
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.passes.products import linear

# On fewer values, one call of torch's kernel is sooner than several of ours.
_LEAST_FOR_SLICES = 40_000
# Fewer are not worth waking a thread for, and with more, oneDNN is as fast.
_WEIGHTS_IN_PARTS = range(100_000, 4_000_000)


@dataclass(frozen=True)
class _MaxOfSlices:
    """MAX pooling along one axis and then the other. torch's kernel also finds the indices."""

    layer: Pooling

    def __call__(self, x: Tensor) -> Tensor:
        if x.numel() < _LEAST_FOR_SLICES or min(x.shape[2:]) < 4:
            return self.layer.forward(x)  # type: ignore[return-value]
        windows = self.layer.windows
        counts = windows.counts(x.shape[2:])
        for axis, *geometry in zip((2, 3), *windows[:3], counts, strict=True):
            x = _max_along(x, axis, *geometry)
        return x


def _max_along(x: Tensor, axis: int, kernel: int, stride: int, pad: int, count: int) -> Tensor:
    lead = (slice(None),) * axis
    # For each place in the window: the first window in which it is on the map, and its values.
    starts = [(max(0, -(offset // stride)), offset) for offset in range(-pad, kernel - pad)]
    parts = [
        (first, x[(*lead, slice(first * stride + offset, count * stride + offset, stride))])
        for first, offset in starts
    ]
    parts.sort(key=lambda part: -part[1].shape[axis])
    if parts[1][1].shape[axis] == count:
        y = torch.maximum(parts.pop(0)[1], parts.pop(0)[1])
    else:
        y = parts.pop(0)[1].clone()
    for first, part in parts:
        reached = y.narrow(axis, first, part.shape[axis])
        torch.maximum(reached, part, out=reached)
    return y


def _has_small_windows(layer: Pooling) -> bool:
    kernel, stride, pad, _ = layer.windows
    plain = layer.method == "MAX" and not (layer.with_mask or layer.is_global)
    # Then one place in the window is on the map in all of them.
    covered = not any(pad) or ((kernel, pad) == ((3, 3), (1, 1)) and max(stride) == 1)
    return plain and covered and max(*stride, 2) <= min(kernel) <= max(kernel) <= 3


@dataclass(frozen=True)
class _SoftmaxOfColumns:
    """torch vectorises along the classes, which wastes nearly all of it on two or three."""

    layer: Softmax

    def __call__(self, x: Tensor) -> Tensor:
        if self.layer.axis % x.ndim != x.ndim - 1 or x.shape[-1] > 8:
            return self.layer.forward(x)
        return x.movedim(-1, 0).softmax(0).movedim(0, -1)


@dataclass(frozen=True)
class _OneRow:
    """torch multiplies a single row on one thread, but shares out a batch of products."""

    layer: InnerProduct

    def __call__(self, x: Tensor) -> Tensor:
        x, weight, bias = self.layer.operands(x)
        parts = math.gcd(len(weight), torch.get_num_threads())
        if x.numel() != x.shape[-1] or parts == 1 or weight.numel() not in _WEIGHTS_IN_PARTS:
            return linear(x, weight, bias)
        row = x.reshape(1, 1, -1).expand(parts, -1, -1)
        blocks = weight.unflatten(0, (parts, -1)).mT
        y = row @ blocks if bias is None else torch.baddbmm(bias.view(parts, 1, -1), row, blocks)
        return y.view(*x.shape[:-1], -1)


def use_inference_kernels(graph: Graph) -> Graph:
    def kernel(layer: Layer | None) -> Callable[..., Tensor] | None:
        if type(layer) is Pooling and _has_small_windows(layer):
            return _MaxOfSlices(layer)
        if type(layer) is InnerProduct:
            return _OneRow(layer)
        return _SoftmaxOfColumns(layer) if type(layer) is Softmax else None

    kernels = ((index, node, kernel(node.layer)) for index, node in enumerate(graph.nodes))
    return graph.rewritten({index: [replace(node, op=op)] for index, node, op in kernels if op})
