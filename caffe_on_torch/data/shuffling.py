"""Reading a database in a new random order on each pass, as some forks of Caffe do."""

import itertools
from collections.abc import Iterator

import numpy as np

from caffe_on_torch.data.datum import Record
from caffe_on_torch.data.stores import RecordStore

_MARK = b" #"


class ShuffledStore:
    """A store without end. Each key gains the count of records read, to resume from."""

    def __init__(self, store: RecordStore, seed: int) -> None:
        self.path, self._store, self.seed = store.path, store, seed
        self._keys = store.keys()

    def keys(self) -> list[bytes]:
        return self._keys

    def records(self, after: bytes | None = None, views: bool = False) -> Iterator[Record]:
        if not self._keys:
            return
        done = 0 if after is None else int(after.rpartition(_MARK)[2])
        for epoch in itertools.count(done // len(self._keys)):
            order = np.random.RandomState([self.seed, epoch]).permutation(len(self._keys))
            for index in order[done % len(order) :]:
                previous = self._keys[index - 1] if index else None
                key, value = next(self._store.records(previous, views))
                done += 1
                yield b"%b%b%d" % (key, _MARK, done), value
