"""Making batches in a background thread."""

import os
import queue
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar

Batch = TypeVar("Batch", covariant=True)

DEPTH = 4  # Caffe's, for the layers that have no `prefetch` option
_DEEPEST = 1024


class BatchSource(Protocol[Batch]):
    """A fixed description of a stream of batches. All that moves is in the position.

    One that opens files as it goes also has `listed_files()`, for a solver to check first.
    """

    def batches(self, position: Any) -> Iterator[tuple[Batch, Any]]:
        """Batches without end from `position`, each with the position that follows it."""


class Prefetcher(Generic[Batch]):
    """Keeps up to `depth` batches ready. Copies continue from the last batch handed out."""

    def __init__(self, source: BatchSource[Batch], position: Any, depth: int) -> None:
        self.source = source
        self.position = position
        self.depth = min(max(depth, 1), _DEEPEST)
        self._worker: _Worker | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self.source, self.position, self.depth)

    def seek(self, position: Any) -> None:
        """Drop the batches that are ready, and go on from `position`."""
        if self._worker is not None and self._worker.process == os.getpid():
            self._finalizer()
        self._worker, self.position = None, position

    def __next__(self) -> Batch:
        # Threads do not survive a fork.
        if self._worker is None or self._worker.process != os.getpid():
            self._worker = _Worker(self.source.batches(self.position), self.depth)
            self._finalizer = weakref.finalize(self, self._worker.stop)
        item = self._worker.ready.get()
        if isinstance(item, BaseException):
            self._worker = None  # asking again fails in the same way
            raise item
        self._worker.room.put(True)
        batch, self.position = item
        return batch


class _Worker(threading.Thread):
    def __init__(self, batches: Iterator[Any], depth: int) -> None:
        super().__init__(name="caffe-on-torch prefetch", daemon=True)
        self.process = os.getpid()
        self.ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._batches = batches
        self._wanted = True
        for _ in range(depth):
            self.room.put(True)
        self.start()

    def run(self) -> None:
        try:
            while self.room.get() and self._wanted:
                self.ready.put(next(self._batches))
        except Exception as error:
            self.ready.put(error)
        finally:
            del self._batches

    def stop(self) -> None:
        self._wanted = False
        self.room.put(False)
        if threading.current_thread() is not self:
            self.join(timeout=5)
