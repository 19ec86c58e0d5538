"""Caffe's transform_param: y = (x[crop] - mean) * scale, then mirror.

It runs in two halves. `Cropper` cuts and mirrors bytes in the prefetching thread, so that a batch
travels to the device small. `Normaliser` does the arithmetic there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from caffe_on_torch.data.datum import Image
from caffe_on_torch.data.recycling import Recycler
from caffe_on_torch.errors import DataError, DefinitionError, located
from caffe_on_torch.proto import binary
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Floats, Shape
from caffe_on_torch.rng import RandomStream

_NUMPY_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}
_VALUES_IN_CACHE = 2**16


class Crops(NamedTuple):
    pixels: NDArray[Any]  # N, C, H, W
    windows: NDArray[np.int64]  # 3, N: mirrored, top, left


def read_mean(param: Message) -> Floats | None:
    """The mean image, as C, H, W."""
    if not param.HasField("mean_file"):
        return None
    if param.mean_value:
        raise DefinitionError("both mean_file and mean_value are given. Keep one.")
    mean = binary.read_blob(param.mean_file).data
    if not 2 <= mean.ndim <= 4 or not mean.size:
        raise DataError(
            f"{param.mean_file}: the mean has shape {list(mean.shape)}, not 1, C, H, W."
        )
    return np.array(mean[0] if mean.ndim == 4 else mean, ndmin=3)


@dataclass(frozen=True)
class Cropper:
    size: int  # 0 for the whole image
    mirror: bool  # at random, in TEST too
    random_position: bool
    mean_shape: Shape | None
    mean_values: int
    memory: Recycler = field(default_factory=Recycler, kw_only=True)

    @property
    def is_random(self) -> bool:
        return self.mirror or self.random_position

    def shape(self, image: Shape) -> Shape:
        """The shape that an image has after cropping."""
        if self.mean_shape not in (None, image):
            raise DataError(
                f"the image has shape {list(image)}, but mean_file has "
                f"{list(self.mean_shape or ())}. Compute the mean of this data, before cropping."
            )
        if self.mean_values not in (0, 1, image[0]):
            raise DataError(
                f"there are {self.mean_values} mean_values for an image with {image[0]} "
                "channels. Give one, or one for each channel."
            )
        if self.size > min(image[1:]):
            raise DataError(f"crop_size {self.size} is larger than the image, {list(image)}.")
        return (image[0], self.size, self.size) if self.size else image

    def check(self, images: Sequence[Image], place: Callable[[int], str]) -> None:
        """Refuse images that cannot make one batch. `place` says where an image came from."""
        shapes = [image.shape for image in images]
        for shape in dict.fromkeys(shapes):
            with located(place(shapes.index(shape))):
                if self.shape(shape) != self.shape(shapes[0]):
                    raise DataError(
                        f"the image has shape {list(shape)}, but its batch began with "
                        f"{list(shapes[0])}. "
                        + (
                            "Resize the images, or set crop_size or `batch_size: 1`."
                            if shape[0] == shapes[0][0]
                            else "For encoded images, set force_color or force_gray."
                        )
                    )

    def __call__(self, images: Sequence[Image], stream: RandomStream) -> Crops:
        """Crop images that all have the same `shape`."""
        count = len(images)
        windows = np.zeros((3, count), np.int64)
        if not (self.size or self.mirror):
            return Crops(np.array(images), windows)
        # Each image draws in turn: mirror, top, left.
        draws = self.mirror + 2 * self.random_position
        words = stream.words(count * draws).reshape(count, draws).T
        if self.mirror:
            windows[0] = words[0] % 2
        if self.size:
            slack = np.array([image.shape[1:] for image in images]).T - self.size
            windows[1:] = words[-2:] % (slack + 1) if self.random_position else slack // 2
        _, height, width = shape = self.shape(images[0].shape)
        dtype = np.result_type(*{image.dtype for image in images})
        pixels = self.memory.empty((count, *shape), dtype)
        for out, image, (mirrored, top, left) in zip(
            pixels, images, windows.T.tolist(), strict=True
        ):
            crop = image[:, top : top + height, left : left + width]
            if mirrored:
                _copy_mirrored(out, crop)
            else:
                out[...] = crop
        return Crops(pixels, windows)


def _copy_mirrored(out: Image, image: Image) -> None:
    width = image.shape[2]
    if width < 64 or not image.strides[2] == image.itemsize == out.itemsize == 1:
        out[...] = image[:, :, ::-1]
        return
    # Eight bytes at a time: words in reverse order, each with its bytes swapped.
    whole = width - width % 8
    out[:, :, :whole].view("<u8")[...] = image[:, :, width - whole :].view(">u8")[:, :, ::-1]
    out[:, :, whole:] = image[:, :, : width - whole][:, :, ::-1]


class Normaliser(nn.Module):
    """Subtracts the mean and scales, on this module's device and in its dtype."""

    mean: Tensor

    def __init__(self, mean: Floats, scale: float, follows_crop: bool = False) -> None:
        """`mean` is C, H, W: of the whole image if it `follows_crop`, or else one to broadcast."""
        super().__init__()
        self.scale, self.follows_crop, self.has_mean = scale, follows_crop, bool(mean.any())
        both = np.array([mean, mean[..., ::-1]] if follows_crop else mean)
        self.register_buffer("mean", torch.from_numpy(both), persistent=False)
        self._memory = Recycler()

    def forward(self, pixels: NDArray[Any], windows: Any = None) -> Tensor:
        """Takes the fields of Crops."""
        mean = self.mean
        if self.follows_crop:
            height, width = pixels.shape[2:]
            mirrored, top, left = windows
            left = np.where(mirrored, mean.shape[-1] - width - left, left)
            windows = np.array([mirrored, top, left])
            mean = mean.unfold(2, height, 1).unfold(3, width, 1)  # every crop
        if (dtype := host_dtype(mean)) is None:
            values = upload(pixels, mean.device).to(mean.dtype)
            self._apply_to(
                values, mean, upload(windows, mean.device) if self.follows_crop else None
            )
            return values
        # NumPy, since torch's threads would stall on the core that is busy prefetching.
        batch, host_mean = self._memory.empty(pixels.shape, dtype), mean.numpy()
        step = _VALUES_IN_CACHE // pixels[0].size
        for start in range(0, len(batch), step or 1):
            rows = slice(start, start + step) if step else start
            batch[rows] = pixels[rows]
            self._apply_to(batch[rows], host_mean, windows[:, rows] if self.follows_crop else None)
        return torch.from_numpy(batch)

    def _apply_to(self, values: Any, mean: Any, windows: Any) -> None:
        """In place, on arrays or on tensors."""
        if self.has_mean:
            values -= mean if windows is None else mean[windows[0], :, windows[1], windows[2]]
        if self.scale != 1:
            values *= self.scale


def host_dtype(tensor: Tensor) -> Any:
    """The NumPy type for making tensors like this one, or None if only torch can."""
    return _NUMPY_FLOATS.get(tensor.dtype) if tensor.is_cpu else None


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Move an array to a device without making the host wait for it."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def channel_means(param: Message) -> Floats:
    return np.array(param.mean_value or [0], np.float32).reshape(-1, 1, 1)


def make_transformer(param: Message, training: bool) -> tuple[Cropper, Normaliser]:
    mean = read_mean(param)
    cropper = Cropper(
        size=param.crop_size,
        mirror=param.mirror,
        random_position=training and param.crop_size > 0,
        mean_shape=None if mean is None else mean.shape,
        mean_values=len(param.mean_value),
    )
    if mean is None:
        return cropper, Normaliser(channel_means(param), param.scale)
    return cropper, Normaliser(mean, param.scale, bool(param.crop_size or param.mirror))
