"""A graph as an nn.Module: what a Net and its frozen copy have in common."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from caffe_on_torch.allocator import Headroom
from caffe_on_torch.devices import add_anchor, working_on
from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers import Layer
from caffe_on_torch.net.compiled import compile_stretches
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.passes import rewrite_across, tune, tune_at_rest, tune_each
from caffe_on_torch.net.passes.bfloat16 import use_bfloat16, widen
from caffe_on_torch.net.program import Program, Step
from caffe_on_torch.precision import check_precision
from caffe_on_torch.proto.stored import Shape


class Evaluation(NamedTuple):
    loss: Tensor  # the weighted sum of all tops that have a loss weight
    outputs: dict[str, Tensor]


class RunOptions(NamedTuple):
    precision: str = "fp32"
    compile: bool = False


_DEFAULTS = RunOptions()
AT_REST = "cpu at rest"  # stands for a kind of device among the keys of programs


class GraphModule(nn.Module):
    _anchor: Tensor
    _tune = staticmethod(tune)
    _is_at_rest = False
    run_options = _DEFAULTS

    def __init__(self, source: str, graph: Graph, layers: Iterable[Layer]) -> None:
        super().__init__()
        self.source = source
        self.graph = graph
        add_anchor(self)
        self._headroom = Headroom(0)  # holds nothing, but has large buffers come from the heap
        self._tuned: dict[str | None, Program] = {}
        self._sources = [Step(node) for node in graph.nodes if node.is_source]
        self._replayable = all(
            node.is_source or all(x.only_launches_kernels for x in node.layers)
            for node in graph.nodes
        )
        self._keys: dict[Layer, str] = {}
        for layer in layers:
            # torch reserves dots, and a layer may be named like an attribute or another layer.
            key = layer.spec.name.replace(".", "_") or "_"
            while hasattr(self, key):
                key += "_"
            self.add_module(key, layer)
            self._keys[layer] = key
        self._hook_tables = [table for layer in self._keys for table in layer.hook_tables]
        self._plain = Program(graph, self._keys)

    @property
    def device(self) -> torch.device:
        return self._buffers["_anchor"].device  # type: ignore[union-attr]

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """The inputs in order, with the shapes that the prototxt gives them."""
        return {name: self.graph.values[value].shape for name, value in self.graph.inputs.items()}

    @property
    def output_names(self) -> list[str]:
        return list(self.graph.outputs)

    def run_with(self, precision: str = "fp32", compile: bool = False) -> Self:
        """Compute in fp32, tf32 or bf16, and through torch.compile or not. Weights stay float32."""
        self.run_options = RunOptions(check_precision(precision), compile)
        self._tuned.clear()
        return self

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """Run as a frozen copy would, while nobody writes to a weight's `.data` or `.numpy()`."""
        before, self._is_at_rest = self._is_at_rest, True
        try:
            with torch.no_grad():
                yield
        finally:
            self._is_at_rest = before
            self._tuned.pop(AT_REST, None)

    def runs_at_rest(self) -> bool:
        """Not for a callback or another thread that wants gradients meanwhile."""
        if not self._is_at_rest or torch.is_grad_enabled():
            return False
        return self.device.type == "cpu" and self.run_options == _DEFAULTS

    def forward(self, /, *inputs: Any, **named: Any) -> dict[str, Tensor]:
        """Run the net on tensors or arrays, given by position or name; return its outputs."""
        names = list(self.graph.inputs)
        given = [*names[: len(inputs)], *named]
        if len(inputs) > len(names) or (given != names and sorted(given) != sorted(names)):
            raise DefinitionError(
                f"{self.source}: the net's inputs are {names}, but it was given "
                f"{len(inputs)} by position and {list(named)} by name."
            )
        tensors = map(self._as_input, (*inputs, *named.values()))
        return self._outputs(dict(zip(given, tensors, strict=True)))

    def _outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs, _ = self._run(inputs, {})
        return {name: top.contiguous() for name, top in outputs.items()}

    def evaluate(
        self,
        inputs: Mapping[str, Tensor] | None = None,
        fetched: Mapping[int, Tensor] | None = None,
    ) -> Evaluation:
        """One pass as a solver makes it. Inputs that are not given are zeros, as in Caffe.

        The data layers run, unless `fetched` holds what `fetch` got from them.
        """
        inputs = dict(inputs or {})
        for name, shape in self.input_shapes.items():
            if name not in inputs:
                inputs[name] = self._anchor.new_zeros(shape)
        outputs, losses = self._run(inputs, fetched or {})
        return Evaluation(total_loss(losses, self._anchor), outputs)

    def _run(
        self, inputs: Mapping[str, Tensor], fetched: Mapping[int, Tensor]
    ) -> tuple[dict[str, Tensor], list[tuple[Tensor, float]]]:
        precision = self.run_options.precision
        if self.run_options == _DEFAULTS or torch.compiler.is_compiling():
            outputs, losses = self._program().run(inputs, self._modules, fetched)
        else:
            with working_on(self.device, precision):
                outputs, losses = self._program().run(inputs, self._modules, fetched)
        if precision == "bf16":
            outputs = {name: widen(top) for name, top in outputs.items()}
            losses = [(widen(top), weight) for top, weight in losses]
        return outputs, losses

    def fetch(self) -> dict[int, Tensor]:
        """Run only the data layers. Gives their tops by the index of the value."""
        return {
            value: top
            for step in self._sources
            for value, top in zip(step.node.tops, step(step.node.op, []), strict=True)
        }

    def _as_input(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            array = np.array(value, order="C")
            if array.dtype.kind not in "biuf":
                raise DefinitionError(
                    f"{self.source}: an input is a {type(value).__name__}. Give a tensor or an "
                    "array of numbers for each, as in net(x) or net(data=x)."
                )
            value = torch.from_numpy(array).to(self.device)
        dtype = self._buffers["_anchor"].dtype  # type: ignore[union-attr]
        if value.dtype == dtype:
            return value
        # Under autocast, a narrower float is the caller's choice.
        narrow = value.dtype in (torch.float16, torch.bfloat16)
        keep = narrow and torch.is_autocast_enabled(value.device.type)
        return value if keep else value.to(dtype)

    def can_replay(self) -> bool:
        """Whether a CUDA graph would do all that the layers do, the data layers apart."""
        is_cuda = self._buffers["_anchor"].is_cuda  # type: ignore[union-attr]
        return is_cuda and self._replayable and self.runs_tuned()

    def runs_tuned(self) -> bool:
        """Whether nothing could tell the rewritten graph from the layers called one by one."""
        return self._tuned_for() is not None

    def _tuned_for(self) -> str | None:
        """The kind of device, if the net runs tuned."""
        anchor: Any = self._buffers["_anchor"]
        kind = "cpu" if anchor.is_cpu else "cuda" if anchor.is_cuda else None
        if (
            torch.compiler.is_compiling()
            or torch._C._is_tracing()
            or kind is None
            or torch.is_autocast_enabled(kind)
            or torch._C._are_functorch_transforms_active()
            or nn.modules.module._has_any_global_hook()
        ):
            return None
        in_place = list(map(self._modules.get, self._keys.values())) == list(self._keys)
        return kind if in_place and not any(self._hook_tables) else None

    def _program(self) -> Program:
        kind = self._tuned_for()
        if kind is None and self.run_options.precision != "bf16":
            return self._plain
        if self._is_at_rest and self.runs_at_rest():
            kind = AT_REST
        if (program := self._tuned.get(kind)) is None:
            program = self._tuned[kind] = Program(self._graph_for(kind))
        return program

    def _graph_for(self, kind: str | None) -> Graph:
        """Tuned for this kind of device; for none, with each layer called as a module."""
        if kind == AT_REST:
            return tune_at_rest(self.graph, "cpu")
        precision, compile = self.run_options
        finish = use_bfloat16 if precision == "bf16" else lambda graph: graph
        if kind is None:
            calls = {
                index: [replace(node, op=partial(self._call, self._keys[node.layers[0]]))]
                for index, node in enumerate(self.graph.nodes)
                if node.layers
            }
            return finish(self.graph.rewritten(calls))
        if not compile:
            # A frozen net's own kernels are float32.
            return finish((tune if precision == "bf16" else self._tune)(self.graph, kind))
        graph = rewrite_across(self.graph)
        return compile_stretches(finish(graph), finish(tune_each(graph, kind)))

    def _call(self, key: str, *bottoms: Tensor) -> Any:
        return getattr(self, key)(*bottoms)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # torch would give each layer its own copy of a buffer that they share.
        converted: dict[int, tuple[Tensor, Tensor]] = {}

        def once(tensor: Tensor) -> Tensor:
            if id(tensor) not in converted:
                converted[id(tensor)] = tensor, fn(tensor)
            return converted[id(tensor)][1]

        return super()._apply(lambda t: fn(t) if isinstance(t, nn.Parameter) else once(t), recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tuned": {}, "_is_at_rest": False}


def total_loss(tops: list[tuple[Tensor, float]], like: Tensor) -> Tensor:
    """The sum of weight * sum(top), with no work spent on the usual single scalar."""
    sums = ((top.sum() if top.ndim else top, weight) for top, weight in tops)
    terms = [value if weight == 1 else value * weight for value, weight in sums]
    return sum(terms[1:], terms[0]) if terms else like.new_zeros(())
