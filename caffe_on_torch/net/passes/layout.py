"""channels_last, in which convolution and pooling vectorise over channels.

Other layers keep the layout that they are given, so setting it at each convolution is enough.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.convolution import Convolution
from caffe_on_torch.layers.pooling import Pooling
from caffe_on_torch.net.graph import Graph, Node


@dataclass(frozen=True)
class _ChannelsLast:
    op: Callable[..., Any]
    layer: Layer

    def __call__(self, *bottoms: Tensor) -> Any:
        layout = torch.channels_last
        if isinstance(self.layer, Convolution):
            weight = self.layer.weight
            # Kernels in Caffe's order are converted at each call. A small map is cheaper.
            if weight.numel() > 10 * bottoms[0].numel() and not weight.is_contiguous(
                memory_format=layout
            ):
                layout = torch.contiguous_format
        return self.op(*[x.to(memory_format=layout) for x in bottoms])


def _convolves_images(node: Node) -> bool:
    layer = node.layers[0] if node.layers else None
    return isinstance(layer, Convolution) and layer.axis == 1 and len(layer.kernel) == 2


def use_channels_last(graph: Graph) -> Graph:
    return graph.rewritten(
        {
            index: [replace(node, op=_ChannelsLast(node.op, node.layers[0]))]
            for index, node in enumerate(graph.nodes)
            if _convolves_images(node) or type(node.layer) is Pooling
            if not hasattr(node.op, "sets_layout")
        }
    )


def lay_out_weights(graph: Graph) -> None:
    """Store kernels channels_last, which saves converting them and their gradients each pass."""
    viewed = {
        id(layer.storage(index))
        for node in graph.nodes
        for layer in node.layers
        for index, blob in enumerate(layer.blobs)
        if blob is not layer.storage(index)
    }
    for node in filter(_convolves_images, graph.nodes):
        weight = node.layers[0].storage(0)
        if id(weight) not in viewed:
            weight.data = weight.data.to(memory_format=torch.channels_last)
