"""Replaying work on a GPU as a CUDA graph, which takes Python and launch costs out of it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

# Ordinary runs before a capture. They let cuDNN settle, and spare work that is never repeated.
_WARM_UP = 2


class Replay(Generic[Result]):
    """Runs a function, and once the same call has come a few times in a row, replays it.

    The function must do the same device work, and nothing else, for equal `key` and input shapes.
    A replay returns the same tensors each time, so copy any that must outlast the next call.
    """

    def __init__(self) -> None:
        self._signature: Hashable = None
        self._repeats = 0
        self._captured: tuple[torch.cuda.CUDAGraph, list[Tensor], Result] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, ()

    def __call__(
        self,
        function: Callable[[Sequence[Tensor]], Result],
        inputs: Sequence[Tensor],
        key: Hashable,
    ) -> Result:
        signature = (key, tuple((x.shape, x.dtype, x.device) for x in inputs))
        if signature != self._signature:
            self._signature, self._repeats, self._captured = signature, 0, None
        self._repeats += 1
        if self._repeats <= _WARM_UP:
            return function(inputs)
        if self._captured is None:
            graph, fixed = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
            with torch.cuda.graph(
                graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
            ):
                self._captured = graph, fixed, function(fixed)
        graph, fixed, result = self._captured
        for target, x in zip(fixed, inputs, strict=True):
            target.copy_(x)
        graph.replay()
        return result
