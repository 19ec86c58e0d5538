"""Runs of layers, tuned as far as is possible while their blobs stay visible."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from torch import Tensor

from caffe_on_torch.layers.convolution import Convolution
from caffe_on_torch.layers.linear import InnerProduct
from caffe_on_torch.layers.shaping import Split
from caffe_on_torch.memory import memories_of
from caffe_on_torch.net.graph import Graph, Node
from caffe_on_torch.net.passes import tune, tune_frozen
from caffe_on_torch.net.passes.normalisation import fold_for_good
from caffe_on_torch.net.program import Step


def _branches(count: int, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x[...] if x.requires_grad else x for _ in range(count))


def keeping(graph: Graph, nodes: Iterable[Node], kept: Iterable[int]) -> Graph:
    """A graph of `nodes`, from which no pass removes these values or a branch of a Split."""
    nodes = (
        replace(node, op=partial(_branches, len(node.tops))) if type(node.layer) is Split else node
        for node in nodes
    )
    return replace(graph, nodes=tuple(nodes), outputs={str(value): value for value in kept})


class Segment:
    """The steps for a graph. With `may_pack`, they are a frozen net's while the weights rest.

    An edit through a view cannot be detected, so once there is one, weights are read afresh.
    """

    def __init__(self, graph: Graph, device_type: str, may_pack: bool) -> None:
        self.graph, self.may_pack = graph, may_pack and device_type == "cpu"
        self._plain = [Step(node) for node in tune(graph, device_type).nodes]
        self._packed: list[Step] | None = None
        self._versions: object = None
        # No pass derives anything from an InnerProduct's weights.
        layers = (node.layers[0] for node in graph.nodes)
        self._weights = [
            (layer, index)
            for layer in layers
            for index in range(len(layer.blobs))
            if type(layer) is not InnerProduct
        ]

    def steps(self) -> list[Step]:
        if not self.may_pack:
            return self._plain
        tensors = [layer.storage(index) for layer, index in self._weights]
        versions = [(id(tensor), tensor.data_ptr(), tensor._version) for tensor in tensors]
        if versions != self._versions or any(memories_of(x)[0].is_exposed for x in tensors):
            # Packing waits for a second pass, as it would be wasted on weights that keep changing.
            self._versions, self._packed = versions, None
            return self._plain
        if self._packed is None:
            copies = replace(self.graph, nodes=tuple(map(_with_own_layer, self.graph.nodes)))
            self._packed = [Step(node) for node in tune_frozen(fold_for_good(copies), "cpu").nodes]
        return self._packed


def _with_own_layer(node: Node) -> Node:
    """Folding gives a convolution new weights, which the net's own layer must not get."""
    if not isinstance(node.layer, Convolution):
        return node
    layer = copy.copy(node.layer)
    vars(layer).update({k: copy.copy(v) for k, v in vars(layer).items() if isinstance(v, dict)})
    return replace(node, op=layer.forward, layers=(layer,))
