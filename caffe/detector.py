"""Detector: a classifier run on windows of an image, as in R-CNN."""

import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from caffe import io
from caffe.classifier import ImageNet
from caffe.io import Array
from caffe_on_torch.errors import CaffeError
from caffe_on_torch.files import StrPath


class Detector(ImageNet):
    """With `context_pad`, that many pixels on each side of a crop show the window's context."""

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        """Set the context, and the fill for what lies outside the image: the mean."""
        name = self.inputs[0]
        _, channels, height, width = self.blobs[name].shape
        if context_pad and 2 * context_pad >= min(height, width):
            raise io.InputError(f"context_pad {context_pad} fills the {height} x {width} input.")
        self.context_pad = context_pad
        self.crop_dims = np.array([height, width, channels])
        zeros = np.zeros((channels, height, width), np.float32)
        self.crop_mean = self.transformer.deprocess(name, zeros).reshape(self.crop_dims)

    def crop(self, im: Array, window: Sequence[int]) -> Array:
        """The window (ymin, xmin, ymax, xmax); with context, warped to the input's size."""
        top, left, bottom, right = map(int, window)
        if not self.context_pad:
            return im[top:bottom, left:right]
        rows, to_rows = self._with_context(top, bottom, im.shape[0], self.crop_dims[0])
        columns, to_columns = self._with_context(left, right, im.shape[1], self.crop_dims[1])
        if not im[rows, columns].size:
            raise io.InputError(f"the window {window} lies outside the image of shape {im.shape}.")
        crop = self.crop_mean.copy()
        target = crop[to_rows, to_columns]
        target[...] = io.resize_image(im[rows, columns], target.shape)
        return crop

    def _with_context(self, first: int, last: int, limit: int, size: int) -> tuple[slice, slice]:
        """Along one axis: what to take from the image, and where it goes in the crop."""
        half = (last - first + 1) / 2
        reach = half * size / (size - 2 * (self.context_pad or 0))
        start, end = round(first + half - reach), round(first + half + reach)
        scale = size / (end - start + 1)
        outside = round(max(-start, 0) * scale)
        start, end = (min(max(position, 0), limit) for position in (start, end))
        return slice(start, end), slice(outside, outside + round((end - start + 1) * scale))

    def detect_windows(
        self, images_windows: Iterable[tuple[StrPath, Iterable[Sequence[int]]]]
    ) -> list[dict[str, Any]]:
        """For each window of each file: its `window`, `prediction` and `filename`."""
        detections = []
        for filename, given in images_windows:
            if windows := list(given):
                image = io.load_image(filename, color=self.crop_dims[2] != 1)
                scores = self._score(self.crop(image, window) for window in windows)
                detections += [
                    {"window": window, "prediction": score, "filename": filename}
                    for window, score in zip(windows, scores, strict=True)
                ]
        return detections

    def detect_selective_search(self, image_fnames: Iterable[StrPath]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of an outside package, which needs MATLAB."""
        try:
            search = import_module("selective_search_ijcv_with_python")
        except ImportError as error:
            raise CaffeError(f"{error}. Install it, or give windows to detect_windows.") from None
        paths = [os.path.abspath(name) for name in image_fnames]
        windows = search.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, windows, strict=True))
