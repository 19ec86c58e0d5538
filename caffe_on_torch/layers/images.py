"""Layers that read images: from a database, from a list of files, or as detection windows."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from caffe_on_torch.data.database import DatabaseBatches
from caffe_on_torch.data.image_list import ImageListBatches
from caffe_on_torch.data.images import check_new_size, opencv
from caffe_on_torch.data.lists import read_image_list
from caffe_on_torch.data.prefetch import DEPTH, Prefetcher
from caffe_on_torch.data.shards import Agree, Shard
from caffe_on_torch.data.stores import RecordStore, open_store
from caffe_on_torch.data.transformer import (
    Crops,
    Normaliser,
    channel_means,
    host_dtype,
    make_transformer,
    read_mean,
    upload,
)
from caffe_on_torch.data.window_file import read_window_file
from caffe_on_torch.data.windows import WindowBatches
from caffe_on_torch.errors import DataError, DefinitionError
from caffe_on_torch.layers.base import register_layer
from caffe_on_torch.layers.data import PrefetchingSource, positive
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.stored import Floats, Shape
from caffe_on_torch.rng import RandomStream

log = logging.getLogger(__name__)


class ImageSource(PrefetchingSource):
    def draw_words(self, count: int) -> tuple[list[int], int, int]:
        """`count` words for the layer, its transformer's seed, and the word of Caffe's thread.

        Caffe seeds a random transformer both before and after the layer (base_data_layer.cpp).
        """
        param = self.spec.transform_param
        is_random = int(param.mirror or (self.training and param.crop_size > 0))
        words = self.stream.words(count + 2 * is_random + 1).tolist()
        return words[is_random:][:count], words[-2] if is_random else 0, words[-1]


class TransformedImages(ImageSource):
    """Images that go through transform_param, and their labels."""

    shapes_vary = True
    batches: Prefetcher[tuple[Crops, Floats]]
    normaliser: Normaliser

    def take_shard(self, shard: Shard, agree: Agree) -> None:
        """Read in rank 0's order. Crops and mirrors, the position's last field, stay our own."""
        source: Any = self.batches.source
        *order, crops = own = self.batches.position
        position = type(own)(*agree(order), crops)
        self.batches = Prefetcher(replace(source, shard=shard), position, self.batches.depth)

    def forward(self) -> list[Tensor]:
        crops, labels = next(self.batches)
        images = self.normaliser(*crops)
        return [images] if self.top_count == 1 else [images, self.as_top(labels)]


@register_layer("Data")
class Data(TransformedImages):
    """Batches of images and labels from a database, in key order, wrapping round at the end."""

    num_tops = range(1, 3)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.data_param
        batch_size, color = positive(param, "batch_size"), self._forced_color()
        cropper, self.normaliser = make_transformer(self.spec.transform_param, self.training)
        source = DatabaseBatches(self.open(), batch_size, cropper, color)
        _, seed, spare = self.draw_words(0)
        # The thread's word is free, so rand_skip moves no other random number.
        skip = spare % param.rand_skip if param.rand_skip else 0
        position, shape = source.start(skip, RandomStream(seed))
        self.shapes = [shape, shape[:1]]
        self.batches = Prefetcher(source, position, param.prefetch)

    def open(self) -> RecordStore:
        param = self.spec.data_param
        return open_store(param.source, schema.enum_name(param, "backend"))

    def _forced_color(self) -> bool | None:
        param = self.spec.transform_param
        if param.force_color and param.force_gray:
            raise DefinitionError("both force_color and force_gray are set. Keep one.")
        if param.force_gray:
            return False
        return param.force_color or self.spec.data_param.force_encoded_color or None

    def differences(self, *bottoms: Shape) -> Iterator[str]:
        param, transform = self.spec.data_param, self.spec.transform_param
        if param.rand_skip:
            yield "rand_skip skips records here; Caffe ignores it."
        if param.force_encoded_color and not (transform.force_color or transform.force_gray):
            yield "force_encoded_color acts as force_color here; Caffe ignores it."


@register_layer("ImageData")
class ImageData(TransformedImages):
    """Batches from a list of image files and labels, reshuffled at each wrap if asked."""

    num_tops = 2

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.image_data_param
        batch_size, size = positive(param, "batch_size"), (param.new_height, param.new_width)
        check_new_size(*size, "new_height and new_width")
        cropper, self.normaliser = make_transformer(self.spec.transform_param, self.training)
        images = read_image_list(param.source)
        log.info(f"A total of {len(images)} images.")
        source = ImageListBatches(
            param.source, images, param.root_folder, param.is_color, size, batch_size, cropper
        )
        words, seed, _ = self.draw_words(param.shuffle + bool(param.rand_skip))
        skip = words[-1] % param.rand_skip if param.rand_skip else 0
        position, shape = source.start(skip, words[0] if param.shuffle else None, seed)
        self.shapes = [shape, shape[:1]]
        self.batches = Prefetcher(source, position, DEPTH)


@register_layer("WindowData")
class WindowData(ImageSource):
    """Random background and then foreground windows of images, warped to crop_size."""

    num_tops = 2

    def setup(self, *bottoms: Shape) -> None:
        param, transform = self.spec.window_data_param, self.spec.transform_param
        batch_size, size = positive(param, "batch_size"), positive(transform, "crop_size")
        if 2 * param.context_pad >= size:
            raise DefinitionError(
                f"context_pad is {param.context_pad}; it must be under half of crop_size, {size}."
            )
        if param.crop_mode not in ("warp", "square"):
            raise DefinitionError(f'crop_mode is {param.crop_mode!r}; write "warp" or "square".')
        if not 0 <= param.fg_fraction <= 1:
            raise DefinitionError(f"fg_fraction is {param.fg_fraction:g}; it must be from 0 to 1.")
        opencv()
        scale = param.scale if param.HasField("scale") else transform.scale
        self.normaliser = Normaliser(self._mean(size), scale)

        file = read_window_file(
            param.source, param.root_folder, param.fg_threshold, param.bg_threshold
        )
        log.info(f"Number of images: {len(file.images)}")
        foreground = int(np.float32(batch_size) * np.float32(param.fg_fraction))
        counts = (batch_size - foreground, foreground)
        for kind, wanted in zip(("background", "foreground"), counts, strict=True):
            if wanted and not len(getattr(file, kind)):
                raise DataError(
                    f"{param.source}: there is no {kind} window. Check the overlaps against "
                    "fg_threshold and bg_threshold, or change fg_fraction."
                )
        self.numbered_in_order = file.numbered_in_order
        square = param.crop_mode == "square"
        source = WindowBatches(
            file, counts, size, param.context_pad, square, transform.mirror, param.cache_images
        )
        (seed,), _, _ = self.draw_words(1)
        self.shapes = [(batch_size, 3, size, size), (batch_size,)]
        self.batches = Prefetcher(source, RandomStream(seed).state, DEPTH)

    def _mean(self, size: int) -> Floats:
        transform = self.spec.transform_param
        image = read_mean(transform)
        if image is None:
            if len(transform.mean_value) not in (0, 1, 3):
                raise DefinitionError(
                    f"there are {len(transform.mean_value)} mean_values. Give one, or three."
                )
            return channel_means(transform)
        # Caffe takes both offsets from the width, and does not mirror the mean.
        offset = max(image.shape[2] - size, 0) // 2
        centre = image[:, offset : offset + size, offset : offset + size]
        if centre.shape != (3, size, size):
            raise DataError(
                f"mean_file has shape {list(image.shape)}. It needs 3 channels, and room for a "
                f"crop of {size} at its centre."
            )
        return centre

    def differences(self, *bottoms: Shape) -> Iterator[str]:
        if self.normaliser.scale != self.spec.window_data_param.scale:
            yield "the scale in transform_param applies here; Caffe ignores it."
        if not self.numbered_in_order:
            yield (
                "the images are not numbered 0, 1, 2... Here each window is cut from the image "
                "that it is listed under; Caffe would take the image at that number."
            )

    def forward(self) -> list[Tensor]:
        batch = next(self.batches)
        images = self.normaliser(batch.pixels)
        if not batch.visible.all():  # padding is 0 after the mean is subtracted
            values: Any = images.numpy() if host_dtype(images) else images
            rows, columns = (
                batch.visible if host_dtype(images) else upload(batch.visible, images.device)
            )
            values *= rows[:, None, :, None] & columns[:, None, None, :]
        return [images, self.as_top(batch.labels)]
