"""A part of an open file, read only when it is wanted, and then straight to where it is wanted.

A memory map would do the same, but kills the process if someone cuts the file short.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from typing import Any

from caffe_on_torch.errors import WeightsError
from caffe_on_torch.files import StrPath, reading

_WORTH_LEAVING = 2**16


@dataclass(frozen=True)
class Span:
    file: BufferedReader
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> "Span | memoryview":
        """Like a memoryview's. A short part is read at once."""
        start, stop, _ = part.indices(self.size)
        span = Span(self.file, self.start + start, max(stop - start, 0))
        return span if span.size >= _WORTH_LEAVING else memoryview(bytes(span))

    def __bytes__(self) -> bytes:
        self.file.seek(self.start)
        content = self.file.read(self.size)
        self._check(len(content))
        return content

    def read_into(self, buffer: Any) -> None:
        with reading(self.file.name, WeightsError):
            self.file.seek(self.start)
            self._check(self.file.readinto(buffer))

    def _check(self, count: int) -> None:
        if count != self.size:
            raise OSError(errno.EIO, "it was cut short while it was being read")


@contextmanager
def open_span(path: StrPath) -> Iterator[Span]:
    """A whole weight file or solver state."""
    with reading(path, WeightsError) as name:
        file = name.open("rb")
    with file:
        yield Span(file, 0, os.fstat(file.fileno()).st_size)
