"""A net as the torch calls that each of its layers makes: what every model format is made from."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.errors import CaffeError, located
from caffe_on_torch.export.stand_ins import STAND_INS
from caffe_on_torch.export.symbols import (
    NotExportable,
    Symbol,
    Traced,
    Training,
    history,
    placeholder,
    weight,
)
from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.python import Python
from caffe_on_torch.net.graph import Graph, Node

# For each input, the names of the axes that are left open, by position.
Axes = dict[str, dict[int, str]]


@dataclass(frozen=True)
class Step:
    """A node, and how its tops follow from its bottoms."""

    node: Node
    bottoms: list[Traced]
    tops: list[Traced]
    training_tops: list[Traced] | None  # if the layer takes another path in TRAIN

    @property
    def layer(self) -> Layer | None:
        return self.node.layer

    @property
    def place(self) -> str:
        return self.layer.place if self.layer else "an alias"


@dataclass(frozen=True)
class Trace:
    name: str
    graph: Graph
    axes: Axes
    steps: list[Step]
    values: dict[int, Traced]

    @property
    def input_shapes(self) -> dict[str, tuple[int | str, ...]]:
        """With its name in place of each open axis's size."""
        return {
            name: tuple(self.axes[name].get(*x) for x in enumerate(self.graph.values[value].shape))
            for name, value in self.graph.inputs.items()
        }

    def with_every_blob(self) -> "Trace":
        """The same, with every value as an output named by its number."""
        return replace(self, graph=replace(self.graph, outputs={f"#{v}": v for v in self.values}))


def check_traceable(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.layer, Python):
            raise NotExportable(
                f"{node.layer.place}: a Python layer computes in NumPy, which an export cannot "
                "follow. Write it as a caffe_on_torch.Layer, or name earlier blobs as the outputs."
            )


@torch.no_grad()
def trace(
    name: str, graph: Graph, axes: Axes, examples: Sequence[Mapping[str, Tensor]], learns: bool
) -> Trace:
    """Run the graph on the examples, which differ on all of `axes`. `learns` adds TRAIN."""
    values = {v: placeholder([x[name] for x in examples]) for name, v in graph.inputs.items()}
    last_read = {value: index for index, node in enumerate(graph.nodes) for value in node.bottoms}
    steps = []
    for index, node in enumerate(graph.nodes):
        bottoms = [placeholder(values[v].examples, values[v]) for v in node.bottoms]
        step = _trace_node(node, bottoms, learns)
        steps.append(step)
        for value, top in zip(node.tops, step.tops, strict=True):
            values[value] = placeholder(top.examples, top)
        finished = [values[value] for value in node.bottoms if last_read[value] == index]
        for symbol in history([*bottoms, *step.tops, *(step.training_tops or ()), *finished]):
            if isinstance(symbol, Traced):
                symbol.forget_values()
    return Trace(name, graph, axes, steps, values)


def _trace_node(node: Node, bottoms: list[Traced], learns: bool) -> Step:
    given = [x.detach() if i in node.blocked else x for i, x in enumerate(bottoms)]
    if node.layer is None:
        return Step(node, bottoms, [node.op(*given)], None)
    with located(node.layer.place), _as_refusals():
        layer: Any = copy.copy(node.layer)
        for kind in ("_parameters", "_buffers"):
            tensors = getattr(layer, kind).items()
            vars(layer)[kind] = {k: x if x is None else weight(k, x) for k, x in tensors}
        phase = Training()
        tops = _run(layer, layer.training if layer.phase_is_fixed else phase, given)
        if any(map(_is_random, history(tops))):
            raise NotExportable("it draws random numbers in TEST, so no export could be checked.")
        return Step(
            node, bottoms, tops, _run(layer, True, given) if learns and phase.asked else None
        )


def _run(layer: Any, training: Any, bottoms: list[Traced]) -> list[Traced]:
    layer.training = training
    tops = STAND_INS.get(type(layer), type(layer).forward)(layer, *bottoms)
    tops = [tops] if isinstance(tops, Traced | Tensor) else tops
    return [weight("constant", top) if isinstance(top, Tensor) else top for top in tops]


def _is_random(symbol: Symbol) -> bool:
    if symbol.name.startswith("dropout"):
        return symbol.kwargs.get("training") is True
    return symbol.name.startswith(("rand", "bernoulli", "normal_", "uniform_", "multinomial"))


@contextmanager
def _as_refusals() -> Iterator[None]:
    """The layer has run on tensors, so what fails now is its use of their stand-ins."""
    try:
        yield
    except CaffeError:
        raise
    except (AttributeError, TypeError) as error:
        raise NotExportable(f"its forward cannot be traced: {error}.") from error
