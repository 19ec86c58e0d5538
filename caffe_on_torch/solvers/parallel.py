"""Keeping the solvers of several ranks equal: one start, and averaged gradients."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.distributed import Group
from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.memory import flush_views
from caffe_on_torch.net import Net
from caffe_on_torch.net.backward import plan_backward
from caffe_on_torch.net.module import Evaluation
from caffe_on_torch.net.recorder import Recorder
from caffe_on_torch.solvers.update import Update

# Large enough to hide a message's fixed cost, and small enough to leave early in backward.
BUCKET_BYTES = 2**23


def copy_from_root(group: Group, update: Update) -> None:
    """Take rank 0's weights and history."""
    flush_views()
    tensors = [x for t in update.tensors for x in (t, *update.optimizer.history(t))]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if group.any(shapes != group.from_root(shapes))[0]:
        raise DefinitionError(
            f"{update.net.source}: the ranks' blobs differ in number or shape. "
            "Give every rank the same solver and net."
        )
    for tensor in tensors:
        group.copy_from_root(tensor)


class _Bucket:
    """Gradients that travel as one message."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        sizes = [weight.numel() for weight in weights]
        self.flat = weights[0].new_empty(sum(sizes))
        parts = zip(self.flat.split(sizes), weights, strict=True)
        self._parts = [part.view(weight.shape) for part, weight in parts]
        self._spares: dict[int, Tensor] = {}
        self.awaited = 0

    def pack(self, ranks: int) -> Tensor:
        # A weight that this rank's pass did not reach may have a gradient on another.
        for index, weight in enumerate(self.weights):
            if weight.grad is None:
                if index not in self._spares:
                    self._spares[index] = torch.empty_like(weight)
                weight.grad = self._spares[index].zero_()
        torch._foreach_copy_(self._parts, self._gradients())
        return self.flat.div_(ranks)

    def unpack(self) -> None:
        # Into the same tensors, which a CUDA graph of the update reads.
        torch._foreach_copy_(self._gradients(), self._parts)

    def _gradients(self) -> list[Any]:
        return [weight.grad for weight in self.weights]


class Averager:
    """Computes an iteration's gradients, and leaves in each `grad` the mean over the ranks.

    Buckets leave in one fixed order, each as soon as backward has filled it and those before it.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._layout: object = None
        self._buckets: list[_Bucket] = []
        self._waits: list[Callable[[], None]] = []  # one for each bucket that has left

    def compute_gradients(self, update: Update) -> Evaluation:
        layout = [(id(t), t.requires_grad, t.device, t.dtype) for t in update.tensors]
        if layout != self._layout:
            self._layout, self._buckets = layout, list(map(_Bucket, _deal(update.net)))
        self._waits = []
        # Layer by layer, a shared weight's gradient arrives in several parts.
        by_layer = isinstance(update.passes, Recorder) and update.passes.runner.is_watched
        with ExitStack() as hooks:
            if update.param.layer_wise_reduce and not by_layer:
                update.before_last_pass = partial(self._watch, hooks)
                hooks.callback(setattr, update, "before_last_pass", None)
            result = update.compute_gradients()
        for bucket in self._buckets:
            bucket.awaited = 0
        self._send_ready()
        for bucket, wait in zip(self._buckets, self._waits, strict=True):
            wait()
            bucket.unpack()
        return result

    def _watch(self, hooks: ExitStack) -> None:
        for bucket in self._buckets:
            bucket.awaited = len(bucket.weights)
            arrived = partial(self._arrived, bucket)
            for weight in bucket.weights:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(arrived))

    def _arrived(self, bucket: _Bucket, weight: Tensor) -> None:
        bucket.awaited -= 1
        if not bucket.awaited:
            self._send_ready()

    def _send_ready(self) -> None:
        for bucket in self._buckets[len(self._waits) :]:
            if bucket.awaited:
                return
            self._waits.append(self._group.start_sum(bucket.pack(self._group.count)))


def _deal(net: Net) -> Iterator[list[Tensor]]:
    """In backward's order. Weights off the loss's path come last, so as to hold nothing up."""
    reached = {net.graph.nodes[index].layer for index in plan_backward(net.graph, force=False)}
    on_path: list[Tensor] = []
    off_path: list[Tensor] = []
    for learnable in reversed(net.learnables):
        if learnable.tensor.requires_grad:
            is_reached = any(layer in reached for layer, _ in learnable.users)
            (on_path if is_reached else off_path).append(learnable.tensor)
    yield from _in_buckets(on_path)
    yield from _in_buckets(off_path)


def _in_buckets(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for weight in weights:
        bucket.append(weight)
        size += weight.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
