"""Finding where a net meets one of the bugs in Caffe's handling of buffers and losses."""

from collections.abc import Iterator, Mapping

from torch import nn

from caffe_on_torch.layers import Layer
from caffe_on_torch.net.graph import Graph, Node

_TRUE_GRADIENT = "Here it is the true gradient."


class Differences:
    def __init__(
        self,
        graph: Graph,
        overwriters: Mapping[int, Layer],
        plan: Mapping[int, tuple[bool, ...]] | None,
    ) -> None:
        """`plan` is from `plan_backward`, or None for a net whose gradients do not matter."""
        self._graph, self._overwriters, self._learns = graph, overwriters, plan is not None
        plan = plan or {}
        self._nodes = {node.layers[0]: node for node in graph.nodes if node.layers}
        self._plan = {
            layer: flags for index, flags in plan.items() for layer in graph.nodes[index].layers
        }
        self._producers = {top: layer for layer, node in self._nodes.items() for top in node.tops}
        self._read = {value for node in self._nodes.values() for value in node.bottoms}
        # For each value, the first in-place layer that loses its sign. Later values come first.
        self._sign_losers: dict[int, Layer] = {}
        for value in reversed([v for v in overwriters if v in self._read or v in self._producers]):
            writer = overwriters[value]
            if not self._keeps_sign(writer, value):
                self._sign_losers[value] = writer
            elif later := self._sign_losers.get(self._nodes[writer].tops[0]):
                self._sign_losers[value] = later
        # For each in-place layer, the other blobs that show its result to someone.
        self._exposed: dict[Layer, str] = {}
        seen = self._read | graph.results
        for index, node in enumerate(graph.nodes):
            if not node.layers and node.tops[0] in seen and index in plan:
                self._exposed[self._producers[node.bottoms[0]]] = graph.values[node.tops[0]].name

    def __iter__(self) -> Iterator[tuple[Layer, str]]:
        """Each layer that gives other results than in Caffe, and a sentence that says how."""
        for layer, node in self._nodes.items():
            shapes = [self._graph.values[value].shape for value in node.bottoms]
            found = [
                *layer.differences(*shapes),
                *self._overwritten(layer, node),
                *self._losses(layer, node),
                *self._unwanted_gradients(layer, node),
            ]
            if layer in self._plan:
                found += [*layer.gradient_differences(*shapes), *self._bypassed(layer, node)]
            yield from ((layer, sentence) for sentence in found)

    def _overwritten(self, layer: Layer, node: Node) -> Iterator[str]:
        buffers, writers = layer.caffe_buffers, self._overwriters
        if not buffers.works_in_place and layer in map(writers.get, node.bottoms):
            yield "in place, Caffe overwrites the bottom while it reads it. Here it stays intact."
            return
        if buffers.shares_diff and not node.bottoms and node.tops[0] in writers:
            yield "Caffe lets an in-place layer overwrite this blob. Here it stays intact."
        if layer not in self._plan:
            return
        if buffers.spoils_diff_in_place and layer.in_place:
            yield f"in place, Caffe overwrites the diff before it reads it. {_TRUE_GRADIENT}"
            return
        for what in buffers.backward_reads:
            values = node.tops if what == "top" else node.bottoms
            if what == "bottom" and buffers.copies_bottom and layer.in_place:
                values = values[1:]
            culprits = self._sign_losers if what == "sign of bottom" else writers
            if writer := next(filter(None, map(culprits.get, values)), None):
                yield (
                    f"Caffe's gradient is wrong, because an in-place {writer.spec.type} "
                    f"overwrites a value that it needs. {_TRUE_GRADIENT}"
                )
                return

    def _keeps_sign(self, writer: Layer, value: int) -> bool:
        """A sign may go where the gradient is 0 anyway, but not if another branch has one."""
        chain = self._same_buffer(self._nodes[writer].tops[0], diff=False)
        return writer.caffe_buffers.keeps_sign and any(
            self._nodes[layer].bottoms[:1] == (value,) for layer in chain
        )

    def _same_buffer(self, value: int, diff: bool) -> Iterator[Layer]:
        """The producer of `value`, and those before it on the same data or diff, up to a fork."""
        while layer := self._producers.get(value):
            node, buffers = self._nodes[layer], layer.caffe_buffers
            if len(node.tops) > 1 and not diff:
                return
            yield layer
            shared = buffers.shares_diff == "in forward" if diff else buffers.aliases
            if not node.bottoms or not (shared or layer.in_place):
                return
            value = node.bottoms[0]

    def _losses(self, layer: Layer, node: Node) -> Iterator[str]:
        if layer.is_loss and node.tops[0] in self._read:
            yield "another layer reads this loss, which Caffe miscounts. Here it counts once."
        for top in self._graph.loss_weights.keys() & node.tops:
            # Inserting a Split after one top clears the weights of all (insert_splits.cpp), and
            # a top that is a layer's own blob takes that blob's diff.
            if not layer.spec.loss_weight or any(
                other.caffe_buffers.shares_diff and not other.spec.bottom
                for other in self._same_buffer(top, diff=True)
            ):
                yield "Caffe loses this loss_weight. Here it counts once."
                return

    def _unwanted_gradients(self, layer: Layer, node: Node) -> Iterator[str]:
        buffers, flags = layer.caffe_buffers, self._plan.get(layer)
        leaks = buffers.writes_diff == "in forward" or (
            flags is not None and (buffers.writes_diff or buffers.shares_diff or layer.in_place)
        )
        if leaks and node.bottoms and not (flags and flags[0]):
            before = self._same_buffer(node.bottoms[0], diff=True)
            if any(other in self._plan for other in before):
                yield (
                    "no gradient is wanted for the bottom, but Caffe writes to its diff, which an "
                    f"earlier layer takes for one. {_TRUE_GRADIENT}"
                )
        specs = zip(layer.spec.param, map(layer.storage, range(len(layer.blobs))), strict=False)
        if self._learns and any(
            spec.lr_mult and isinstance(blob, nn.Parameter) and not blob.requires_grad
            for spec, blob in specs
        ):
            yield (
                "another layer freezes this shared param. Caffe computes a gradient for it, which "
                "counts in clip_gradients. Here there is none."
            )

    def _bypassed(self, layer: Layer, node: Node) -> Iterator[str]:
        if layer in self._exposed:
            yield (
                f"in place, it also changes the blob {self._exposed[layer]!r}, but Caffe leaves it "
                f"out of the gradient that comes back from there. {_TRUE_GRADIENT}"
            )
        if layer.caffe_buffers.shares_diff == "in backward":
            for other in self._same_buffer(node.bottoms[0], diff=True):
                if other.caffe_buffers.shares_diff == "in forward" and other in self._plan:
                    yield (
                        f"in Caffe no gradient gets from here through the {other.spec.type} "
                        f"before it. {_TRUE_GRADIENT}"
                    )
                    return
