"""A solver's passes at the speed of a whole graph, which still fill a BlobRunner's blobs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.layers.activations import ReLU
from caffe_on_torch.memory import Memory, flush_views
from caffe_on_torch.net import debug
from caffe_on_torch.net.by_blob import BlobRunner
from caffe_on_torch.net.module import AT_REST, Evaluation, total_loss
from caffe_on_torch.net.net import Net
from caffe_on_torch.net.passes import tune, tune_at_rest
from caffe_on_torch.net.program import Program, several
from caffe_on_torch.net.segments import keeping


@dataclass
class _Record:
    """By value of the graph."""

    data: dict[int, Tensor] = field(default_factory=dict)
    diffs: dict[int, Tensor] = field(default_factory=dict)


def learns_without_a_loss(net: Net) -> bool:
    """Under force_backward, gradients may also come from diffs set by hand or by a Python layer."""
    graph = net.graph
    unweighted = set(graph.outputs.values()) - set(graph.loss_weights)
    return net.force_backward and bool(unweighted or not all(node.tops for node in graph.nodes))


class Recorder:
    """Stands in for the net in a solver. `publish` hands the last pass to the blobs.

    The two are apart because a CUDA graph refills the same tensors without running any Python.
    """

    def __init__(self, runner: BlobRunner) -> None:
        self.runner, self.net = runner, runner.net
        graph, names = self.net.graph, runner.names
        made = [value for node in graph.nodes if node.layers for value in node.tops]
        # A blob shows its last value, and the gradient with respect to the first that gets one.
        self._shown = sorted(
            set({names[value]: value for value in made}.values()) - runner.constants
        )
        self._set_by_user = [*graph.inputs.values(), *runner.constants]
        self._dummies = [node for node in graph.nodes if runner.constants.intersection(node.tops)]
        with_diff: set[str] = set()
        self._watched: dict[int, bool] = {}  # and whether a ReLU may overwrite the tensor
        for node in graph.nodes:
            flags = runner.plan.get(node.layers[0], ()) if node.layers else ()
            for value, flag in zip(node.bottoms, flags, strict=False):
                if flag and names[value] not in with_diff:
                    with_diff.add(names[value])
                    self._watched[value] = type(node.layer) is ReLU and value not in self._shown
        self._programs: dict[tuple[str, bool], Program] = {}
        self._always_by_layer = learns_without_a_loss(self.net)
        self._latest: _Record | None = None
        self._captured = _Record()

    def can_replay(self) -> bool:
        return self.net.can_replay() and not (self._always_by_layer or self.runner.is_watched)

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """As `Net.at_rest`."""
        try:
            with self.net.at_rest():
                yield
        finally:
            self._programs.pop((AT_REST, False), None)

    def fetch(self) -> dict[int, Tensor]:
        return self.net.fetch() | self._given()

    def _given(self) -> dict[int, Tensor]:
        """What the user can set: the inputs, and under ~value, the diffs of the losses."""
        graph, blobs = self.net.graph, self.runner.blob_of
        given = {value: blobs[value].data for value in self._set_by_user}
        for value in graph.loss_weights:
            memory = blobs[value].memory(diff=True)
            if isinstance(memory, Memory) and memory.is_viewed:
                given[~value] = self.runner.loss_diff(value).diff
        return {key: tensor.to(self.net._anchor) for key, tensor in given.items()}

    def evaluate(self, fetched: Mapping[int, Tensor] | None = None) -> Evaluation:
        """As `Net.evaluate`. Layer by layer, it also runs backward if gradients are enabled."""
        flush_views()
        self._latest = record = _Record()
        if self._always_by_layer or self.runner.is_watched:
            return self._by_layer()
        graph, learning = self.net.graph, torch.is_grad_enabled()
        if not fetched:
            dummies = (zip(node.tops, node.op(), strict=True) for node in self._dummies)
            fetched = dict(chain(*dummies)) | self._given()
        fetched = {value: self._watch(value, tensor) for value, tensor in fetched.items()}
        self._release(learning)
        inputs = {name: fetched[value] for name, value in graph.inputs.items()}
        values, losses = self._program(learning).run(inputs, {}, fetched)
        record.data = {value: values[str(value)].detach() for value in self._shown}
        if self.net.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self._captured = record
        for index, (value, (top, _)) in enumerate(zip(graph.loss_weights, losses, strict=True)):
            if ~value in fetched and fetched[~value].shape == top.shape:
                losses[index] = top * fetched[~value], 1
        outputs = {name: values[str(value)] for name, value in graph.outputs.items()}
        return Evaluation(total_loss(losses, self.net._anchor), outputs)

    def _by_layer(self) -> Evaluation:
        loss = self.runner.forward()
        if torch.is_grad_enabled():
            self.runner.backward()
            if self.runner.debug_info:
                debug.log_norms(self.net.learnables)
        outputs = {name: self.runner.blobs[name].data.to(loss) for name in self.net.output_names}
        return Evaluation(loss, outputs)

    def _release(self, diffs: bool) -> None:
        """Free the last pass first, so that the net needs no more memory than in Caffe."""
        blobs = self.runner.blob_of
        given = [blobs[value].memory() for value in self._set_by_user]
        for memory in (
            *(blobs[value].memory() for value in self._shown),
            *(blobs[value].memory(diff=True) for value in self._watched if diffs),
        ):
            if isinstance(memory, Memory) and memory not in given:
                memory.release()

    def _program(self, learning: bool) -> Program:
        kind, rests = self.net.device.type, self.net.runs_at_rest()
        key = (AT_REST if rests else kind, learning)
        if key not in self._programs:
            graph = self.net.graph
            kept = [*self._shown, *graph.outputs.values()]
            kept += [value for value, spent in self._watched.items() if learning and not spent]
            tuned = (tune_at_rest if rests else tune)(keeping(graph, graph.nodes, kept), kind)
            changes = {
                index: [replace(node, op=partial(self._run_watching, node.op, node.tops))]
                for index, node in enumerate(tuned.nodes)
                if learning and not self._watched.keys().isdisjoint(node.tops)
            }
            self._programs[key] = Program(tuned.rewritten(changes))
        return self._programs[key]

    def _run_watching(
        self, op: Callable[..., Any], values: tuple[int, ...], *bottoms: Tensor
    ) -> list[Tensor]:
        tops = op(*bottoms)
        return list(map(self._watch, values, several(tops)))

    def _watch(self, value: int, tensor: Tensor) -> Tensor:
        """Have autograd record the tensor's gradient."""
        if value not in self._watched or not torch.is_grad_enabled():
            return tensor
        if tensor.is_leaf:  # a weight, which would keep the hook, or data under force_backward
            tensor = (tensor if tensor.requires_grad else tensor.detach().requires_grad_()).clone()
        elif self._watched[value] and tensor._is_view():
            tensor = tensor.clone()  # writing to a view would drop its hooks
        assert self._latest
        tensor.register_hook(partial(self._latest.diffs.__setitem__, value))
        return tensor

    def publish(self) -> None:
        record, self._latest = self._latest or self._captured, None
        for value, tensor in record.data.items():
            self.runner.store(value, tensor)
        if record.data:
            self.runner.forget_passes()
            for value in self.net.graph.loss_weights:
                self.runner.loss_diff(value)
        for value, diff in record.diffs.items():
            if diff is not None:
                self.runner.blob_of[value].memory(diff=True).write(diff)
