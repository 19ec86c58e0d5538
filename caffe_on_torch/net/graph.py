"""A net as a list of operations on values, each of which is assigned once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from caffe_on_torch.layers import Layer
from caffe_on_torch.proto.stored import Shape


@dataclass(frozen=True)
class Value:
    """What the blob `name` holds between two writes. `shape` is as the net was built."""

    name: str
    shape: Shape


@dataclass(frozen=True)
class Node:
    """`tops = op(*bottoms)`, where both are indices of values.

    `layers` are those whose work `op` does, each feeding the next; plumbing has none.
    """

    op: Callable[..., Any]
    bottoms: tuple[int, ...]
    tops: tuple[int, ...]
    layers: tuple[Layer, ...] = ()
    blocked: tuple[int, ...] = ()  # positions of bottoms with propagate_down: false

    @property
    def layer(self) -> Layer | None:
        """The layer, if this node is still just that layer's `forward`."""
        unchanged = self.layers and self.op == self.layers[0].forward
        return self.layers[0] if unchanged else None

    @property
    def is_source(self) -> bool:
        """A data layer: its tops depend on nothing else in the net."""
        return not self.bottoms and not self.layers[0].blobs


@dataclass(frozen=True)
class Graph:
    values: tuple[Value, ...]
    nodes: tuple[Node, ...]
    inputs: dict[str, int]
    outputs: dict[str, int]
    loss_weights: dict[int, float]

    @property
    def results(self) -> set[int]:
        """The values that are read after the last node."""
        return {*self.outputs.values(), *self.loss_weights}

    def sole_readers(self) -> dict[int, int]:
        """For each value whose only use is one unblocked read: the index of that node."""
        reads = Counter(value for node in self.nodes for value in node.bottoms)
        reads.update(self.results)
        return {
            value: index
            for index, node in enumerate(self.nodes)
            for value in node.bottoms
            if reads[value] == 1 and not node.blocked
        }

    def rewritten(self, changes: Mapping[int, Iterable[Node]]) -> "Graph":
        """The graph with the node at each index in `changes` replaced by any number of others."""
        nodes = (new for index, node in enumerate(self.nodes) for new in changes.get(index, [node]))
        return replace(self, nodes=tuple(nodes))

    def stretches(self, suits: Callable[[Node], bool]) -> Iterator[tuple[range, "Graph | None"]]:
        """The nodes in runs. A run of those that suit, if anything needs it, is also a graph."""
        last_read = {value: i for i, node in enumerate(self.nodes) for value in node.bottoms}
        last_read |= dict.fromkeys(self.results, len(self.nodes))
        places = range(0)
        for is_suited, group in groupby(self.nodes, suits):
            nodes = tuple(group)
            places = range(places.stop, places.stop + len(nodes))
            made = {value for node in nodes for value in node.tops}
            tops = sorted(value for value in made if last_read.get(value, -1) >= places.stop)
            bottoms = sorted({value for node in nodes for value in node.bottoms} - made)
            inputs, outputs = ({str(value): value for value in ends} for ends in (bottoms, tops))
            is_graph = is_suited and tops
            yield places, Graph(self.values, nodes, inputs, outputs, {}) if is_graph else None

    def as_node(self, op: Callable[..., Any]) -> Node:
        """For an `op` that takes this graph's inputs and gives its outputs, in order."""
        return Node(op, tuple(self.inputs.values()), tuple(self.outputs.values()))

    def only(self, outputs: dict[str, int]) -> "Graph":
        """The part of the graph that these outputs need."""
        needed = set(outputs.values())
        nodes = []
        for node in reversed(self.nodes):
            if needed.intersection(node.tops):
                needed.update(node.bottoms)
                nodes.append(node)
        made = needed.union(*(node.tops for node in nodes))
        inputs = {name: value for name, value in self.inputs.items() if value in needed}
        weights = {value: weight for value, weight in self.loss_weights.items() if value in made}
        return Graph(self.values, tuple(reversed(nodes)), inputs, outputs, weights)
