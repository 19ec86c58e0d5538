"""Classifier: a net that prepares its own images."""

from collections.abc import Iterable, Sequence

import numpy as np

from caffe import io
from caffe.io import Array
from caffe.pycaffe import Net
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto.schema import TEST


class ImageNet(Net):
    """A TEST net, with a Transformer that turns images into its first input."""

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        mean: Array | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        name = self.inputs[0]
        self.transformer = io.Transformer({name: self.blobs[name].shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    def _score(self, images: Iterable[Array]) -> Array:
        """The first output for each image."""
        name = self.inputs[0]
        batch = np.array([self.transformer.preprocess(name, image) for image in images])
        return self.forward_all(None, **{name: batch})[self.outputs[0]]


class Classifier(ImageNet):
    """Resizes images to `image_dims`, and crops them to the size of the net's input."""

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        image_dims: Sequence[int] | None = None,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = self.crop_dims if image_dims is None else image_dims

    def predict(self, inputs: Iterable[Array], oversample: bool = True) -> Array:
        """A row of scores for each image: the mean over ten crops, or those of its centre."""
        images = np.array([io.resize_image(image, list(self.image_dims)) for image in inputs])
        if not oversample:
            return self._score(io.center_crop(images, list(self.crop_dims)))
        scores = self._score(io.oversample(images, list(self.crop_dims)))
        return scores.reshape(len(images), 10, -1).mean(1)
