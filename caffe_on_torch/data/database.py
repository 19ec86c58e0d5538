"""Batches from a database of Datums."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from caffe_on_torch.data.datum import Image, Record
from caffe_on_torch.data.parallel import parallel_map
from caffe_on_torch.data.shards import WHOLE, Shard
from caffe_on_torch.data.stores import RecordStore, cycle, decode_record, record_place
from caffe_on_torch.data.transformer import Cropper, Crops
from caffe_on_torch.proto.stored import Floats, Shape
from caffe_on_torch.rng import RandomStream


class Position(NamedTuple):
    last_key: bytes | None
    random_state: Any


@dataclass(frozen=True)
class DatabaseBatches:
    store: RecordStore
    batch_size: int
    cropper: Cropper
    color: bool | None  # forced on encoded images
    shard: Shard = WHOLE

    def start(self, skip: int, stream: RandomStream) -> tuple[Position, Shape]:
        """The position after `skip` records, and the shape of the batch that begins there."""
        if skip > 2**16:  # so as not to walk round and round
            skip %= len(self.store.keys()) or 1
        records = cycle(self.store)
        last_key = next(islice(records, skip - 1, None))[0] if skip else None
        images, _ = self._decode([next(records)])
        return Position(last_key, stream.state), (
            self.batch_size,
            *self.cropper.shape(images[0].shape),
        )

    def batches(self, position: Position) -> Iterator[tuple[tuple[Crops, Floats], Position]]:
        records = cycle(self.store, position.last_key, views=True)  # the cropper copies
        stream = RandomStream(0)
        stream.state = random_state = position.random_state
        while True:
            batch = list(islice(records, self.batch_size * self.shard.ranks))
            images, labels = self._decode(batch[self.shard.own()])
            crops = self.cropper(images, stream)
            if self.cropper.is_random:
                random_state = stream.state
            yield (crops, np.array(labels, np.float32)), Position(batch[-1][0], random_state)

    def _decode(self, records: list[Record]) -> tuple[Sequence[Image], Sequence[int]]:
        decode = partial(decode_record, self.store, self.color)
        images, labels = zip(*parallel_map(decode, records), strict=True)
        self.cropper.check(images, lambda index: record_place(self.store, records[index][0]))
        return images, labels
