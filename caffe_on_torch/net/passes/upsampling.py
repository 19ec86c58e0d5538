"""Deconvolution with a long stride, as FCN and HED end with, as one matrix product.

The top is a grid of stride x stride cells, and each is a linear map of the few input positions
that reach it. That is several times faster than oneDNN's transposed convolution.
"""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.layers.convolution import Deconvolution
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.passes.products import linear

_LEAST_STRIDE = 4


@dataclass(frozen=True)
class _ByCells:
    layer: Deconvolution

    def __call__(self, x: Tensor) -> Tensor:
        layer, stride = self.layer, self.layer.stride[0]
        rows, columns = (size // stride for size in layer.kernel)
        x = F.pad(x, [columns - 1, columns - 1, rows - 1, rows - 1])
        patches = x.unfold(2, rows, 1).unfold(3, columns, 1).flip(4, 5).movedim(1, 3).flatten(3)
        weight = layer.weight.reshape(layer.channels, -1, rows, stride, columns, stride)
        weight = weight.permute(0, 2, 4, 1, 3, 5).reshape(patches.shape[3], -1)
        bias = None if layer.bias is None else layer.bias[:, None].repeat(1, stride**2).flatten()
        cells = linear(patches, weight.T, bias).unflatten(3, (-1, stride, stride))
        y = cells.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
        top, left = layer.pad
        return F.pad(y, [-left, -left, -top, -top]) if top or left else y


def _suits(layer: Deconvolution) -> bool:
    return (
        (layer.axis, layer.group, layer.top_count, layer.dilation) == (1, 1, 1, (1, 1))
        and layer.stride[0] == layer.stride[1] >= _LEAST_STRIDE
        and not any(size % layer.stride[0] for size in layer.kernel)
    )


def upsample_by_cells(graph: Graph) -> Graph:
    return graph.rewritten(
        {
            index: [replace(node, op=_ByCells(node.layer))]
            for index, node in enumerate(graph.nodes)
            if type(node.layer) is Deconvolution and _suits(node.layer)
        }
    )
