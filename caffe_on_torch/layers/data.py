"""Layers that bring data into a net."""

from collections.abc import Iterator

from torch import Tensor

from caffe_on_torch.data.database import DatabaseBatches
from caffe_on_torch.data.prefetch import Prefetcher
from caffe_on_torch.data.stores import open_store
from caffe_on_torch.data.transformer import make_transformer
from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Layer, at_least, register_layer
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.stored import Shape
from caffe_on_torch.rng import RandomStream


@register_layer("Input")
class Input(Layer):
    """Names the blobs that the caller supplies."""

    num_bottoms = 0
    num_tops = at_least(1)
    is_input = True

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shapes = [tuple(shape.dim) for shape in self.spec.input_param.shape] or [()]
        tops = self.top_count
        if len(shapes) not in (1, tops):
            raise DefinitionError(
                f"there are {len(shapes)} shapes for {tops} tops. Give one, or one for each."
            )
        return shapes * (tops // len(shapes))


@register_layer("Data")
class Data(Layer):
    """Batches of images and labels from a database, in key order, wrapping round at the end."""

    num_bottoms = 0
    num_tops = range(1, 3)
    shapes_vary = True

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.data_param
        if not 0 < param.batch_size < 2**31:
            raise DefinitionError(f"batch_size is {param.batch_size}; it must be positive.")
        cropper, self.normaliser = make_transformer(self.spec.transform_param, self.training)
        store = open_store(param.source, schema.enum_name(param, "backend"))
        source = DatabaseBatches(store, param.batch_size, cropper)
        # Caffe seeds its transformer twice and its thread once (base_data_layer.cpp).
        words = self.stream.words(3 if cropper.is_random else 1).tolist()
        seed = words[1] if cropper.is_random else 0
        # The thread's word is free, so rand_skip moves no other random number.
        skip = words[-1] % param.rand_skip if param.rand_skip else 0
        position, self.first_shape = source.start(skip, RandomStream(seed))
        self.batches = Prefetcher(source, position, param.prefetch)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [self.first_shape, self.first_shape[:1]][: self.top_count]

    def differences(self, *bottoms: Shape) -> Iterator[str]:
        if self.spec.data_param.rand_skip:
            yield "rand_skip skips records here; Caffe ignores it."

    def forward(self) -> Tensor | tuple[Tensor, Tensor]:
        crops, labels = next(self.batches)
        images = self.normaliser(crops)
        if self.top_count == 1:
            return images
        return images, self.normaliser.upload(labels).to(images.dtype)
