"""CPU kernels for frozen nets, which need no backward pass and may keep what they derive."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.activations import Softmax
from caffe_on_torch.layers.forks.priors import PriorBox
from caffe_on_torch.layers.pooling import Pooling
from caffe_on_torch.net.graph import Graph


@dataclass(frozen=True)
class _MaxOfSlices:
    """MAX pooling along one axis and then the other. torch's kernel also finds the indices."""

    layer: Pooling

    def __call__(self, x: Tensor) -> Tensor:
        windows = self.layer.windows
        counts = windows.counts(x.shape[2:])
        for axis, kernel, stride, count in zip((2, 3), *windows[:2], counts, strict=True):
            lead = (slice(None),) * axis
            first, *others = (
                x[(*lead, slice(i, i + count * stride, stride))] for i in range(kernel)
            )
            whole = others and others[0].shape == first.shape
            x = torch.maximum(first, others.pop(0)) if whole else first.clone()
            for other in others:
                # The last window may hang over the edge.
                reached = x.narrow(axis, 0, other.shape[axis])
                torch.maximum(reached, other, out=reached)
        return x


def _has_small_windows(layer: Pooling) -> bool:
    kernel, stride, pad, _ = layer.windows
    plain = layer.method == "MAX" and not (layer.with_mask or layer.is_global or any(pad))
    return plain and max(stride) <= min(kernel) <= max(kernel) <= 3


@dataclass(frozen=True)
class _SoftmaxOfColumns:
    """torch vectorises along the classes, which wastes nearly all of it on two or three."""

    layer: Softmax

    def __call__(self, x: Tensor) -> Tensor:
        if self.layer.axis % x.ndim != x.ndim - 1 or x.shape[-1] > 8:
            return self.layer.forward(x)
        return x.movedim(-1, 0).softmax(0).movedim(0, -1)


class _RememberedPriors:
    """Priors depend on shapes alone."""

    def __init__(self, layer: PriorBox) -> None:
        self.layer = layer
        self.last: tuple[list[torch.Size], Tensor] | None = None

    def __call__(self, *bottoms: Tensor) -> Tensor:
        last, shapes = self.last, [bottom.shape for bottom in bottoms]
        if last is None or last[0] != shapes:
            last = self.last = shapes, self.layer.forward(*bottoms)
        return last[1].clone()


def use_inference_kernels(graph: Graph) -> Graph:
    def kernel(layer: Layer | None) -> Callable[..., Tensor] | None:
        if type(layer) is Pooling and _has_small_windows(layer):
            return _MaxOfSlices(layer)
        if type(layer) is Softmax:
            return _SoftmaxOfColumns(layer)
        return _RememberedPriors(layer) if type(layer) is PriorBox else None

    kernels = ((index, node, kernel(node.layer)) for index, node in enumerate(graph.nodes))
    return graph.rewritten({index: [replace(node, op=op)] for index, node, op in kernels if op})
