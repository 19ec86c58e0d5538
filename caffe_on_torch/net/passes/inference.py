"""CPU kernels for frozen nets, which need no backward pass and may keep what they derive."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.activations import ReLU, Softmax
from caffe_on_torch.layers.convolution import Convolution
from caffe_on_torch.layers.forks.mobile import CONVOLUTIONS, ReLU6
from caffe_on_torch.layers.forks.priors import PriorBox
from caffe_on_torch.layers.pooling import Pooling
from caffe_on_torch.net.graph import Graph, Node
from caffe_on_torch.net.passes.products import can_use_onednn


class _PackedConvolution:
    """A convolution and its activation as one oneDNN call, on weights in oneDNN's own layout."""

    def __init__(self, layer: Convolution, activation: ReLU | ReLU6 | None) -> None:
        self.layer, self.activation = layer, activation
        self.geometry = (layer.pad, layer.stride, layer.dilation, layer.group)
        self.least_size = [
            size - 2 * pad for size, pad in zip(layer.extent, layer.pad, strict=True)
        ]
        self.after: tuple[str, list[float], str] = ("none", [], "")
        if isinstance(activation, ReLU6):
            self.after = ("hardtanh", [0, 6], "")
        elif activation:
            self.after = ("leaky_relu", [activation.slope], "")
        self.packed: tuple[object, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        *_, height, width = shape = x.shape
        too_small = height < self.least_size[0] or width < self.least_size[1] or not shape[0]
        if too_small or not can_use_onednn(x, weight):
            y = self.layer.convolve(x, weight, bias)
            return self.activation.forward(y) if self.activation else y
        # The best layout depends on the size, but any gives the right values.
        packed, version = self.packed, (id(weight), weight.is_inference() or weight._version)
        if packed is None or packed[0] != version:
            weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, shape)
            packed = self.packed = version, weight
        x = x.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise.default(
            x, packed[1], bias, *self.geometry, *self.after
        )


def pack_convolutions(graph: Graph) -> Graph:
    readers = graph.sole_readers()
    changes: dict[int, list[Node]] = {}
    for index, node in enumerate(graph.nodes):
        layer = node.layer
        if not isinstance(layer, Convolution) or type(layer) not in CONVOLUTIONS:
            continue
        if (layer.axis, len(layer.kernel), len(node.tops)) != (1, 2, 1):
            continue
        after = graph.nodes[readers.get(node.tops[0], index)]
        if type(after.layer) is ReLU or (type(after.layer) is ReLU6 and not after.layer.slope):
            op = _PackedConvolution(layer, after.layer)
            changes[readers[node.tops[0]]] = []
            changes[index] = [replace(node, op=op, tops=after.tops, layers=(layer, after.layer))]
        else:
            changes[index] = [replace(node, op=_PackedConvolution(layer, None))]
    return graph.rewritten(changes)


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
            x = first.clone(memory_format=torch.channels_last)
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
