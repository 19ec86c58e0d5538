"""Graphs that can be tuned while their blobs stay visible."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from torch import Tensor

from caffe_on_torch.layers.shaping import Split
from caffe_on_torch.net.graph import Graph, Node


def _branches(count: int, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x[...] if x.requires_grad else x for _ in range(count))


def keeping(graph: Graph, nodes: Iterable[Node], kept: Iterable[int]) -> Graph:
    """A graph of `nodes`, from which no pass removes these values or a branch of a Split."""
    nodes = (
        replace(node, op=partial(_branches, len(node.tops))) if type(node.layer) is Split else node
        for node in nodes
    )
    return replace(graph, nodes=tuple(nodes), outputs={str(value): value for value in kept})
