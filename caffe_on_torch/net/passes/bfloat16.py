"""Convolutions and inner products in bfloat16, and whatever it would spoil in float32.

Autocast over a whole net would not do: Caffe's labels and indices are floats like any others.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.layers import Layer
from caffe_on_torch.net.graph import Graph, Node

_NARROWING = {
    *("Convolution", "Deconvolution", "InnerProduct"),
    *("ConvolutionDepthwise", "DepthwiseConvolution"),
}
# These take bfloat16 as it comes, and never round a float32 bottom. All others get float32.
_FOLLOWING = {
    *("BatchNorm", "Concat", "Crop", "Dropout", "Eltwise", "Flatten", "Pooling", "ReLU"),
    *("Permute", "ReLU6", "Reshape", "ShuffleChannel", "Silence", "Slice", "Split", "Tile"),
}


@dataclass(frozen=True)
class _Narrowed:
    op: Callable[..., Any]

    def __call__(self, *bottoms: Tensor) -> Any:
        # A cache of converted weights would go stale in a CUDA graph.
        with torch.autocast(bottoms[0].device.type, torch.bfloat16, cache_enabled=False):
            return self.op(*[x.bfloat16() if x.dtype == torch.float32 else x for x in bottoms])


@dataclass(frozen=True)
class _Widened:
    op: Callable[..., Any]

    def __call__(self, *bottoms: Tensor) -> Any:
        return self.op(*map(widen, bottoms))


def widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x


def use_bfloat16(graph: Graph) -> Graph:
    """The last of the passes, as it hides the nodes' layers from the others."""
    exact = _made_into_labels(graph)
    changes = {}
    for index, node in enumerate(graph.nodes):
        if not node.layers or not node.bottoms:
            continue
        if node.layers[0].spec.type in _NARROWING and exact.isdisjoint(node.tops):
            changes[index] = [replace(node, op=_Narrowed(node.op))]
        elif not _follows(node):
            changes[index] = [replace(node, op=_Widened(node.op))]
    return graph.rewritten(changes)


def _follows(node: Node) -> bool:
    kind = node.layers[0].spec.type
    # Pooling's second top holds indices.
    return kind in _FOLLOWING and not (kind == "Pooling" and len(node.tops) > 1)


def _made_into_labels(graph: Graph) -> set[int]:
    """The values from which fixed layers compute labels, as when a Convolution shrinks a mask."""
    values: set[int] = set()
    for node in reversed(graph.nodes):
        if any(map(_learns, node.layers)):
            values.difference_update(node.tops)
        elif not values.isdisjoint(node.tops):
            values.update(node.bottoms)
        labels = node.layers[0].label_bottoms if node.layers else ()
        values.update(value for place, value in enumerate(node.bottoms) if place in labels)
    return values


def _learns(layer: Layer) -> bool:
    return bool(layer.blobs) and all(spec.lr_mult for spec in layer.spec.param[:1])
