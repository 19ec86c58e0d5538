"""Indices that arrive as floats in a blob: labels, words, rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import torch
from torch import Tensor

from caffe_on_torch.errors import DataError
from caffe_on_torch.layers.base import Layer

Complaint: TypeAlias = Callable[[int], str]

_watch: "ContextVar[IndexWatch | None]" = ContextVar("index watch", default=None)


def in_range(layer: Layer, indices: Tensor, count: int, complaint: Complaint) -> Tensor:
    """The indices to use. One outside [0, count) is an error, which `complaint` words."""
    if torch.compiler.is_compiling() or not indices.numel():
        return indices
    if _would_stall(indices):
        # Without a watch, the kernel that uses a bad index stops the process.
        watch = _watch.get()
        return watch.note(layer, indices, count, complaint) if watch and count else indices
    for index in map(int, indices.aminmax()):
        if not 0 <= index < count:
            raise DataError(complaint(index))
    return indices


def _would_stall(indices: Tensor) -> bool:
    return not indices.is_cpu


class IndexWatch:
    """Keeps bad indices on the GPU until `check`. Meanwhile, layers get the nearest good ones."""

    def __init__(self) -> None:
        # 0 stands for a place that has only had good indices.
        self._seen: dict[Layer, tuple[Tensor, Complaint]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _watch.set(self)
        try:
            yield
        finally:
            _watch.reset(token)
        self.check()

    def note(self, layer: Layer, indices: Tensor, count: int, complaint: Complaint) -> Tensor:
        seen = self._seen[layer][0].to(indices.device) if layer in self._seen else indices.new(0)
        if (missing := indices.numel() - len(seen)) > 0:
            if indices.is_cuda and torch.cuda.is_current_stream_capturing():
                return indices  # every replay would clear the record
            seen = torch.cat([seen, seen.new_zeros(missing)])
        self._seen[layer] = seen, complaint
        safe, record = indices.clamp(0, count - 1), seen[: indices.numel()].view(indices.shape)
        torch.where(safe == indices, record, indices, out=record)
        return safe

    def check(self) -> None:
        for layer, (seen, complaint) in self._seen.items():
            if bad := seen[seen != 0][:1].tolist():
                seen.zero_()
                raise DataError(f"{layer.place}: {complaint(bad[0])}")
