"""Batches from a database of Datums."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from caffe_on_torch.data.datum import Image, decode_datum
from caffe_on_torch.data.stores import Record, RecordStore, cycle
from caffe_on_torch.data.transformer import Cropper, Crops
from caffe_on_torch.errors import DataError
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

    def start(self, skip: int, stream: RandomStream) -> tuple[Position, Shape]:
        """The position after `skip` records, and the shape of the batch that begins there."""
        records = cycle(self.store)
        last_key = next(islice(records, skip - 1, None))[0] if skip else None
        images, _ = self._decode([next(records)])
        return Position(last_key, stream.state), (
            self.batch_size,
            *self.cropper.shape(images[0].shape),
        )

    def batches(self, position: Position) -> Iterator[tuple[tuple[Crops, Floats], Position]]:
        records = cycle(self.store, position.last_key)
        stream = RandomStream(0)
        stream.state = random_state = position.random_state
        while True:
            batch = list(islice(records, self.batch_size))
            images, labels = self._decode(batch)
            crops = self.cropper(images, stream)
            if self.cropper.is_random:
                random_state = stream.state
            yield (crops, np.array(labels, np.float32)), Position(batch[-1][0], random_state)

    def _decode(self, records: list[Record]) -> tuple[list[Image], list[int]]:
        images: list[Image] = []
        labels = []
        for key, value in records:
            try:
                image, label = decode_datum(value)
                if not images or image.shape != images[-1].shape:
                    self._check_joins(image, images)
            except DataError as error:
                error.locate(f"{self.store.path}, record {key.decode(errors='replace')!r}")
                raise
            images.append(image)
            labels.append(label)
        return images, labels

    def _check_joins(self, image: Image, batch: list[Image]) -> None:
        shape = self.cropper.shape(image.shape)
        if batch and shape != self.cropper.shape(batch[0].shape):
            raise DataError(
                f"the image has shape {list(image.shape)}, but its batch began with "
                f"{list(batch[0].shape)}. Resize the images, or set crop_size or `batch_size: 1`."
            )
