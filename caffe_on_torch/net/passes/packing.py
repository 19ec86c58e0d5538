"""For frozen nets on the CPU: a convolution, a residual sum and an activation as one call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.activations import ReLU
from caffe_on_torch.layers.arithmetic import Eltwise
from caffe_on_torch.layers.convolution import Convolution
from caffe_on_torch.layers.forks.mobile import CONVOLUTIONS, ReLU6
from caffe_on_torch.net.graph import Graph, Node
from caffe_on_torch.net.passes.products import can_use_onednn
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.stored import Shape

Kernel = Callable[..., Tensor]
# A oneDNN call costs 20 microseconds. Below this many multiplications, a matrix product is sooner.
_LEAST_WORK = 1_000_000


class _Packed:
    """activation(convolution(x) + residual), on weights laid out for the latest shape of x."""

    sets_layout = True

    def __init__(self, layer: Convolution, activation: ReLU | ReLU6 | None) -> None:
        self.layer, self.activation = layer, activation
        self._weight = layer.storage(0)
        self._counts_writes = not self._weight.is_inference()
        self._plan: tuple[object, Kernel] = (None, self._plainly)

    def __call__(self, x: Tensor, *residual: Tensor) -> Tensor:
        plan, key = self._plan, (x.shape, self._counts_writes and self._weight._version)
        if plan[0] != key:
            plan = self._plan = key, self._kernel(x, bool(residual))
        return plan[1](x.contiguous(memory_format=torch.channels_last), *residual)

    def _finish(self, y: Tensor, residual: Tensor | None) -> Tensor:
        if residual is not None:
            y += residual
        if isinstance(self.activation, ReLU):
            return self.activation.forward(y, in_place=True)
        return self.activation.forward(y) if self.activation else y

    def _plainly(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._finish(self.layer.convolve(x, self.layer.weight, self.layer.bias), residual)

    def _kernel(self, x: Tensor, adds: bool) -> Kernel:
        layer, activation = self.layer, self.activation
        weight, bias = layer.weight, layer.bias
        sizes = zip(x.shape[2:], layer.pad, layer.extent, strict=True)
        fits = len(x) and all(size + 2 * pad >= extent for size, pad, extent in sizes)
        if not (fits and can_use_onednn(x, weight)):
            return self._plainly
        pointwise = {*layer.kernel, *layer.stride, layer.group} == {1} and not any(layer.pad)
        if pointwise and bias is not None and x.numel() * len(weight) < _LEAST_WORK:
            return self._as_product(x.shape, weight, bias)

        geometry = (layer.pad, layer.stride, layer.dilation, layer.group)
        operands = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape), bias
        convolve = torch.ops.mkldnn._convolution_pointwise
        arguments: tuple[Any, ...]
        if adds:
            arguments = (*operands, *geometry, "add", None, "relu" if activation else None, [], "")
            return lambda x, other: convolve.binary(
                x, other.contiguous(memory_format=torch.channels_last), *arguments
            )
        if isinstance(activation, ReLU6):
            after = ("hardtanh", [0.0, 6.0])
        else:
            after = ("leaky_relu", [activation.slope]) if activation else ("none", [])
        arguments = (*operands, *geometry, *after, "")
        return lambda x: convolve.default(x, *arguments)

    def _as_product(self, shape: Shape, weight: Tensor, bias: Tensor) -> Kernel:
        """A 1 x 1 convolution of channels_last maps, whose pixels are the rows of a matrix."""
        (batch, channels, height, width), outputs = shape, len(weight)
        matrix = weight.reshape(outputs, channels).T.contiguous()
        rows = (batch * height * width, channels), (channels, 1)
        strides = (height * width * outputs, 1, width * outputs, outputs)

        def multiply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            y = torch.addmm(bias, x.as_strided(*rows), matrix)
            return self._finish(y.as_strided((batch, outputs, height, width), strides), residual)

        return multiply


def _is_plain_sum(layer: Layer | None) -> bool:
    if type(layer) is not Eltwise or len(layer.spec.bottom) != 2:
        return False
    param = layer.spec.eltwise_param
    return schema.enum_name(param, "operation") == "SUM" and set(param.coeff) <= {1}


def pack_convolutions(graph: Graph) -> Graph:
    readers = graph.sole_readers()
    changes: dict[int, list[Node]] = {}

    def next_layer(index: int) -> Layer | None:
        reader = readers.get(graph.nodes[index].tops[0])
        return None if reader is None or reader in changes else graph.nodes[reader].layer

    for index, node in enumerate(graph.nodes):
        layer = node.layer
        if not isinstance(layer, Convolution) or type(layer) not in CONVOLUTIONS:
            continue
        if (layer.axis, len(layer.kernel), len(node.tops)) != (1, 2, 1):
            continue
        chain, residual, activation = [index], [], None
        if _is_plain_sum(next_layer(index)):
            chain.append(readers[node.tops[0]])
            residual = [value for value in graph.nodes[chain[-1]].bottoms if value != node.tops[0]]
        after = next_layer(chain[-1])
        # After a sum, oneDNN offers only the plain ReLU.
        if (type(after) is ReLU and not (residual and after.slope)) or (
            type(after) is ReLU6 and not (residual or after.slope)
        ):
            activation = after
            chain.append(readers[graph.nodes[chain[-1]].tops[0]])
        changes |= {member: [] for member in chain}
        # Where the last of them was, as the residual may be made after the convolution.
        changes[chain[-1]] = [
            replace(
                node,
                op=_Packed(layer, activation),
                bottoms=(*node.bottoms, *residual),
                tops=graph.nodes[chain[-1]].tops,
                layers=tuple(graph.nodes[member].layers[0] for member in chain),
            )
        ]
    return graph.rewritten(changes)
