"""For inference on the CPU: a convolution, a residual sum and an activation as one call.

Weights are folded and packed at each call, which a tape does only once.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.activations import ReLU
from caffe_on_torch.layers.arithmetic import Eltwise
from caffe_on_torch.layers.convolution import Convolution
from caffe_on_torch.layers.forks.mobile import ReLU6
from caffe_on_torch.net.graph import Graph, Node
from caffe_on_torch.net.passes import winograd
from caffe_on_torch.net.passes.convolution import filters_images, patches, suits_onednn
from caffe_on_torch.net.passes.normalisation import Normalised
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.stored import Shape

# Setting up a call costs oneDNN 10 microseconds for a matrix product and 20 for a convolution.
# These are the multiplications from which each is worth it.
_LEAST_FOR_ONEDNN = 700_000
_LEAST_FOR_CONVOLUTION = 3_000_000
# The values that it is worth copying to make a convolution a matrix product.
_MOST_COLUMNS = 40_000


def _onednn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[Shape, Shape, Shape, int],
    post_op: tuple[str, list[float]] = ("none", []),
    residual: Tensor | None = None,
) -> Tensor:
    packed = torch.ops.mkldnn._reorder_convolution_weight.default(weight, *geometry, x.shape)
    convolve = torch.ops.mkldnn._convolution_pointwise
    if residual is None:
        return convolve.default(x, packed, bias, *geometry, *post_op, "")
    after = None if post_op[0] == "none" else "relu"
    return convolve.binary(x, residual, packed, bias, *geometry, "add", None, after, [], "")


@dataclass(frozen=True)
class _Packed:
    """activation(convolution(x) + residual)."""

    sets_layout = True
    needs_finite = True  # oneDNN's ReLU makes a NaN 0

    layer: Convolution
    normalised: Normalised | None
    activation: ReLU | ReLU6 | None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        layer = self.layer
        weight, bias = self.normalised.folded() if self.normalised else (layer.weight, layer.bias)
        x = x.contiguous(memory_format=torch.channels_last)
        if not suits_onednn(layer, x, weight):
            return self._finish(layer.convolve(x, weight, bias), residual)
        if residual is not None:
            residual = residual.contiguous(memory_format=torch.channels_last)
        ((batch, _, *sides),) = layer.top_shapes(tuple(x.shape))
        columns = batch * math.prod(sides) * weight[0].numel()
        is_small = columns * len(weight) < _LEAST_FOR_CONVOLUTION
        is_small &= residual is None or residual.numel() < _MOST_COLUMNS
        needs_no_copy = {*layer.kernel, *layer.stride} == {1}
        is_plain = (layer.group, layer.dilation, layer.pad) == (1, (1, 1), (0, 0))
        if is_small and is_plain and (needs_no_copy or columns < _MOST_COLUMNS):
            return self._as_product(x, weight, bias, residual)

        if rows := winograd.rows_at_a_time(layer, x, winograd.PER_WEIGHT_READ):
            along_width = partial(
                _onednn, geometry=((0, layer.pad[1]), (1, 1), (1, 1), layer.group)
            )
            y = winograd.convolve(x, weight, bias, layer.pad[0], rows, along_width)
            return self._finish(y, residual)
        geometry = (layer.pad, layer.stride, layer.dilation, layer.group)
        return _onednn(x, weight, bias, geometry, self._post_op(), residual)

    def _post_op(self) -> tuple[str, list[float]]:
        if isinstance(self.activation, ReLU6):
            return "hardtanh", [0.0, 6.0]
        return ("leaky_relu", [self.activation.slope]) if self.activation else ("none", [])

    def _finish(self, y: Tensor, residual: Tensor | None) -> Tensor:
        if residual is not None:
            y += residual
        if isinstance(self.activation, ReLU):
            return self.activation.forward(y, in_place=True)
        return self.activation.forward(y) if self.activation else y

    def _as_product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        windows, matrix = patches(self.layer, x), weight.permute(0, 2, 3, 1).flatten(1)
        if windows.shape[2] > windows.shape[4] * windows.shape[5] and not windows.is_contiguous():
            # With few channels, a copy is faster along the map's rows than along a kernel's.
            rows = windows.permute(3, 4, 5, 0, 1, 2).reshape(matrix.shape[1], -1).T
        else:
            rows = windows.reshape(-1, matrix.shape[1]).contiguous()
        if rows.numel() * max(len(matrix), 16) < _LEAST_FOR_ONEDNN:
            # BLAS vectorises along whichever axis of the weights is stored last.
            stored = matrix.contiguous() if len(matrix) <= 8 else matrix.T.contiguous().T
            y, is_finished = F.linear(rows, stored, bias), False
        else:
            packed = torch.ops.mkldnn._reorder_linear_weight.default(matrix.contiguous(), len(rows))
            is_finished = residual is None
            post_op = self._post_op() if is_finished else ("none", [])
            y = torch.ops.mkldnn._linear_pointwise.default(rows, packed, bias, *post_op, "")
        if not is_finished:  # as matrices, so that a chain of products needs no views between
            y = self._finish(y, None if residual is None else residual.movedim(1, 3).view(y.shape))
        return y.view(*windows.shape[:3], -1).permute(0, 3, 1, 2)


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
        folds = isinstance(node.op, Normalised) and not node.op.norm.uses_batch
        normalised = node.op if folds and isinstance(node.op, Normalised) else None
        layer = normalised.convolution if normalised else node.layer
        if not filters_images(layer) or len(node.tops) > 1:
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
                op=_Packed(layer, normalised, activation),
                bottoms=(*node.bottoms, *residual),
                tops=graph.nodes[chain[-1]].tops,
                layers=tuple(x for member in chain for x in graph.nodes[member].layers),
            )
        ]
    return graph.rewritten(changes)
