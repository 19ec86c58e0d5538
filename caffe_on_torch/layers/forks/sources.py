"""The forks' data layers: DenseImageData, and Data with `shuffle`."""

from typing import Any

import numpy as np
from torch import Tensor

from caffe_on_torch.data.dense import DenseBatches, RandomWindow, read_pairs
from caffe_on_torch.data.images import check_new_size
from caffe_on_torch.data.prefetch import DEPTH, Prefetcher
from caffe_on_torch.data.shards import Agree, Shard
from caffe_on_torch.data.shuffling import ShuffledStore
from caffe_on_torch.data.stores import RecordStore
from caffe_on_torch.data.transformer import make_transformer
from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import register_layer
from caffe_on_torch.layers.data import positive
from caffe_on_torch.layers.forks.variants import variant_of
from caffe_on_torch.layers.images import Data, TransformedImages
from caffe_on_torch.proto.stored import Shape


@variant_of("Data", lambda spec: spec.data_param.shuffle)
class ShuffledData(Data):
    """Data, in a new random order on each pass."""

    def open(self) -> RecordStore:
        self.store = ShuffledStore(super().open(), int(self.stream.words(1)[0]))
        return self.store

    def take_shard(self, shard: Shard, agree: Agree) -> None:
        self.store.seed = agree(self.store.seed)
        super().take_shard(shard, agree)

    def run_state(self) -> dict[str, Any]:
        return super().run_state() | {"seed": self.store.seed}

    def set_run_state(self, state: dict[str, Any]) -> None:
        super().set_run_state(state)
        self.store.seed = state["seed"]


@register_layer("DenseImageData")
class DenseImageData(TransformedImages):
    """Batches from a list of images, each with an image of its pixels' labels."""

    num_tops = 2

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.dense_image_data_param
        batch_size = positive(param, "batch_size")
        size, window = (param.new_height, param.new_width), (param.crop_height, param.crop_width)
        check_new_size(*size, "new_height and new_width")
        check_new_size(*window, "crop_height and crop_width")
        self.checker, self.normaliser = make_transformer(self.spec.transform_param, self.training)
        if self.checker.size or self.checker.mirror:
            raise DefinitionError(
                "transform_param's crop_size and mirror would not move the labels with the "
                "images. Use crop_height, crop_width and mirror in dense_image_data_param."
            )
        images, label_files = read_pairs(param.source)
        cropper = RandomWindow(0, param.mirror, True, None, 0, window)
        where = (param.source, images, param.root_folder)
        source = DenseBatches(*where, param.is_color, size, batch_size, cropper, label_files)
        (order_seed, skip), _, crop_seed = self.draw_words(2)
        position, (_, channels, *sides) = source.start(
            skip % max(param.rand_skip, 1), order_seed if param.shuffle else None, crop_seed
        )
        image = self.checker.shape((channels - 1, *sides))
        self.shapes = [(batch_size, *image), (batch_size, 1, *sides)]
        self.batches = Prefetcher(source, position, DEPTH)

    def forward(self) -> list[Tensor]:
        (pixels, windows), _ = next(self.batches)
        images, labels = map(np.ascontiguousarray, np.split(pixels, [-1], axis=1))
        self.checker.shape(images.shape[1:])
        return [self.normaliser(images, windows), self.as_top(labels)]
