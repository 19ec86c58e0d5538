"""Batches from a list of image files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.data.datum import Image
from caffe_on_torch.data.images import read_picture
from caffe_on_torch.data.lists import ListedImage
from caffe_on_torch.data.parallel import parallel_map
from caffe_on_torch.data.shards import WHOLE, Shard
from caffe_on_torch.data.transformer import Cropper, Crops
from caffe_on_torch.errors import located
from caffe_on_torch.proto.stored import Floats, Shape
from caffe_on_torch.rng import RandomStream


class Position(NamedTuple):
    order: NDArray[np.int32]
    done: int  # of `order`
    shuffle_state: Any  # None without shuffling
    crop_state: Any


def shuffled(order: NDArray[np.int32], random_state: Any) -> tuple[NDArray[np.int32], Any]:
    """Caffe's Fisher-Yates shuffle (rng.hpp), with Boost's way of drawing below a bound."""
    stream = RandomStream(0)
    stream.state = random_state
    items = order.tolist()
    last = len(items) - 1
    while last > 0:
        for word in stream.words(last).tolist():
            other = word // (2**32 // (last + 1))
            if other <= last:  # else Boost draws again
                items[last], items[other] = items[other], items[last]
                last -= 1
    return np.array(items, np.int32), stream.state


@dataclass(frozen=True)
class ImageListBatches:
    path: str
    images: list[ListedImage]
    root: str
    color: bool
    new_size: tuple[int, int]
    batch_size: int
    cropper: Cropper
    shard: Shard = field(default=WHOLE, kw_only=True)

    def start(self, skip: int, shuffle_seed: int | None, crop_seed: int) -> tuple[Position, Shape]:
        """The position after `skip` images, and the shape of the batch that begins there."""
        order, state = np.arange(len(self.images), dtype=np.int32), None
        if shuffle_seed is not None:
            order, state = shuffled(order, RandomStream(shuffle_seed).state)
        position = Position(order, skip % len(order), state, RandomStream(crop_seed).state)
        (image,) = self._read([self.images[order[position.done]]])
        return position, (self.batch_size, *self.cropper.shape(image.shape))

    def listed_files(self) -> list[str]:
        return [self.root + image.name for image in self.images]

    def batches(self, position: Position) -> Iterator[tuple[tuple[Crops, Floats], Position]]:
        order, done, shuffle_state, crop_state = position
        stream = RandomStream(0)
        stream.state = crop_state
        while True:
            batch: list[ListedImage] = []
            while missing := self.batch_size * self.shard.ranks - len(batch):
                taken = order[done : done + missing].tolist()
                batch += [self.images[index] for index in taken]
                done = (done + len(taken)) % len(order)
                if done == 0 and shuffle_state is not None:
                    order, shuffle_state = shuffled(order, shuffle_state)
            batch = batch[self.shard.own()]
            crops = self.cropper(self._read(batch), stream)
            labels = np.array([item.label for item in batch], np.float32)
            yield (crops, labels), Position(order, done, shuffle_state, stream.state)

    def _read(self, batch: list[ListedImage]) -> list[Image]:
        def read(item: ListedImage) -> Image:
            with located(f"{self.path}:{item.line}"):
                picture = read_picture(self.root + item.name, self.color, *self.new_size)
            return picture.transpose(2, 0, 1)

        images = parallel_map(read, batch)
        self.cropper.check(images, lambda i: f"{self.path}:{batch[i].line}: {batch[i].name}")
        return images
