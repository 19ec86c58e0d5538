"""Running a graph whole, as one autograd graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.errors import CaffeError, DefinitionError
from caffe_on_torch.layers import Layer
from caffe_on_torch.limits import check_room
from caffe_on_torch.net.graph import Graph, Node
from caffe_on_torch.proto.stored import Shape


class Step:
    """A node ready to run. It checks its bottoms' shapes whenever they change."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._checked: list[torch.Size] | None = None

    def __call__(self, op: Callable[..., Any], bottoms: list[Tensor]) -> Sequence[Tensor]:
        for position in self.node.blocked:
            bottoms[position] = bottoms[position].detach()
        if not self.node.layers or torch.compiler.is_compiling() or torch._C._is_tracing():
            return several(op(*bottoms))
        shapes = [bottom.shape for bottom in bottoms]
        expected = None if shapes == self._checked else self._check([tuple(s) for s in shapes])
        try:
            if expected and bottoms and bottoms[0].is_cpu:
                check_room(max(map(math.prod, expected)))
            tops = several(op(*bottoms))
        except CaffeError as error:
            error.locate(self.node.layers[0].place)
            raise
        except Exception as error:
            place = self.node.layers[0].place
            if problem := _users_fault(error, shapes):
                raise DefinitionError(f"{place}: {problem}") from error
            error.add_note(f"in {place}")
            raise
        if expected is not None:
            self._check_tops(op, tops, expected)
            self._checked = shapes
        return tops

    def _check(self, shapes: list[Shape]) -> list[Shape]:
        for layer in self.node.layers:
            try:
                # Bottoms beyond a layer's own are for a later one, such as a residual sum.
                count = len(layer.spec.bottom)
                shapes = [*layer.top_shapes(*shapes[:count]), *shapes[count:]]
            except CaffeError as error:
                error.locate(layer.place)
                raise
        return shapes

    def _check_tops(self, op: object, tops: Sequence[Tensor], expected: list[Shape]) -> None:
        layer = self.node.layer
        found = [tuple(top.shape) for top in tops]
        if layer and op in (layer, self.node.op) and not layer.shapes_vary and found != expected:
            raise DefinitionError(
                f"{layer.place}: forward gave tops of shapes {[list(s) for s in found]}, but "
                f"top_shapes says {[list(s) for s in expected]}. Make the two methods agree."
            )


def _users_fault(error: Exception, shapes: list[torch.Size]) -> str | None:
    """Words for the failures of torch's kernels that a definition can cause."""
    if isinstance(error, RuntimeError | ZeroDivisionError | IndexError):
        if any(0 in shape for shape in shapes):
            return (
                f"it cannot run on bottoms of shapes {[list(s) for s in shapes]}, as one is empty "
                f"({error}). Check the sizes before it."
            )
        if "without overflow" in str(error):
            return f"one of its options is too large ({error}). Check them."
    return None


def several(tops: Tensor | Sequence[Tensor] | None) -> Sequence[Tensor]:
    return (tops,) if isinstance(tops, Tensor) else tops or ()


class Program:
    """Runs a graph's nodes in order, and lets go of each value after its last reader."""

    def __init__(self, graph: Graph, keys: Mapping[Layer, str] | None = None) -> None:
        """With `keys`, layers are called as modules, looked up by key at each run."""
        self.graph = graph
        needed = graph.results
        self._steps: list[tuple[Step, str | None, list[int]]] = []
        for node in reversed(graph.nodes):
            if node.layers or needed.intersection(node.tops):
                finished = [v for v in {*node.bottoms, *node.tops} if v not in needed]
                needed.update(node.bottoms)
                key = keys[node.layers[0]] if keys and node.layers else None
                self._steps.append((Step(node), key, finished))
        self._steps.reverse()

    def run(
        self,
        inputs: Mapping[str, Tensor],
        modules: Mapping[str, Any],
        fetched: Mapping[int, Tensor],
    ) -> tuple[dict[str, Tensor], list[tuple[Tensor, float]]]:
        """The outputs by name, and the tops with a loss weight. `fetched` stands in for sources."""
        graph = self.graph
        values: list[Any] = [None] * len(graph.values)
        for name, value in graph.inputs.items():
            values[value] = inputs[name]
        for step, key, finished in self._steps:
            node = step.node
            op = node.op if key is None else modules[key]
            if fetched and not node.bottoms and node.tops[0] in fetched:
                tops: Sequence[Tensor] = [fetched[value] for value in node.tops]
            else:
                tops = step(op, [values[value] for value in node.bottoms])
            for value, top in zip(node.tops, tops, strict=True):
                values[value] = top
            for value in finished:
                values[value] = None
        outputs = {name: values[value] for name, value in graph.outputs.items()}
        return outputs, [(values[value], weight) for value, weight in graph.loss_weights.items()]

    def run_in_order(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """`run`, with inputs and outputs by position."""
        named = dict(zip(self.graph.inputs, inputs, strict=True))
        return list(self.run(named, {}, {})[0].values())
