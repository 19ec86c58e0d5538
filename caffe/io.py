"""Images, arrays and protocol buffers, and the preparation of a net's input."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from caffe.proto import caffe_pb2
from caffe_on_torch.errors import CaffeError
from caffe_on_torch.extras import require
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto.schema import Message

Array: TypeAlias = NDArray[Any]


class InputError(CaffeError, ValueError):
    """An array or an option that does not suit the net. pycaffe raises ValueError for most."""


def blobproto_to_array(blob: Message, return_diff: bool = False) -> Array:
    """The data, or the diff, as float64. Old files give their shape in four fields."""
    legacy = ("num", "channels", "height", "width")
    is_old = any(blob.HasField(field) for field in legacy)
    shape = [getattr(blob, field) for field in legacy] if is_old else list(blob.shape.dim)
    values = (blob.double_diff or blob.diff) if return_diff else (blob.double_data or blob.data)
    return np.array(values, np.float64).reshape(shape)


def array_to_blobproto(arr: Array, diff: Array | None = None) -> Message:
    return caffe_pb2.BlobProto(
        shape=caffe_pb2.BlobShape(dim=arr.shape),
        data=arr.ravel().tolist(),
        diff=None if diff is None else diff.ravel().tolist(),
    )


def arraylist_to_blobprotovector_str(arraylist: Iterable[Array]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[Array]:
    return [blobproto_to_array(blob) for blob in caffe_pb2.BlobProtoVector.FromString(str).blobs]


def array_to_datum(arr: Array, label: int | None = None) -> Message:
    """A channels x height x width array. uint8 is stored as bytes, anything else as floats."""
    if arr.ndim != 3:
        raise InputError(f"the array has shape {arr.shape}; a Datum is channels x height x width.")
    datum = caffe_pb2.Datum(label=None if label is None else int(label))
    datum.channels, datum.height, datum.width = arr.shape
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        datum.float_data.extend(arr.astype(np.float32).ravel().tolist())
    return datum


def datum_to_array(datum: Message) -> Array:
    if datum.encoded:
        raise InputError("the Datum holds an encoded image. Decode datum.data, as with cv2.")
    shape = (datum.channels, datum.height, datum.width)
    if datum.data:
        return np.frombuffer(bytearray(datum.data), np.uint8).reshape(shape)
    return np.array(datum.float_data, np.float64).reshape(shape)


def load_image(filename: StrPath, color: bool = True) -> Array:
    """Height x width x RGB, or x 1 without `color`, as float32 in [0, 1]. Alpha is dropped."""
    pixels = require("skimage.io", "images").imread(filename)
    image = np.atleast_3d(require("skimage.util", "images").img_as_float(pixels))
    if image.shape[2] < 3:
        image = image[..., [0, 0, 0] if color else [0]]
    elif color:
        image = image[..., :3]
    else:
        image = require("skimage.color", "images").rgb2gray(image[..., :3])[..., None]
    return image.astype(np.float32, order="C")


def resize_image(im: Array, new_dims: Sequence[int], interp_order: int = 1) -> Array:
    """Resize height x width x channels. `interp_order` is the degree of the spline."""
    if im.ndim != 3:
        raise InputError(f"the image has shape {im.shape}; it must be height x width x channels.")
    height, width = (int(size) for size in new_dims[:2])
    if im.shape[2] not in (1, 3):
        factors = (height / im.shape[0], width / im.shape[1], 1)
        zoom = require("scipy.ndimage", "images").zoom
        return zoom(im, factors, order=interp_order).astype(np.float32)
    low, high = float(im.min()), float(im.max())
    if low == high:
        return np.full((height, width, im.shape[2]), low, np.float32)
    # On the range [0, 1], so what lies beyond the border counts as the darkest value.
    resize = require("skimage.transform", "images").resize
    unit = resize((im - low) / (high - low), (height, width), order=interp_order, mode="constant")
    return (unit * (high - low) + low).astype(np.float32)


def center_crop(images: Array, crop_dims: Sequence[int]) -> Array:
    """The middle of one image or of a batch. A spare pixel is left at the bottom and the right."""
    height, width = crop_dims
    if height > images.shape[-3] or width > images.shape[-2]:
        raise InputError(f"a {height} x {width} crop does not fit images of shape {images.shape}.")
    top, left = (images.shape[-3] - height) // 2, (images.shape[-2] - width) // 2
    return images[..., top : top + height, left : left + width, :]


def oversample(images: Iterable[Array], crop_dims: Sequence[int]) -> Array:
    """Ten crops of each image: its four corners and its centre, and then their mirrors."""
    height, width = crop_dims
    crops: list[Array] = []
    for image in images:
        five = [
            image[rows, columns]
            for rows in (slice(height), slice(-height, None))
            for columns in (slice(width), slice(-width, None))
        ]
        five.append(center_crop(image, crop_dims))
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


class Transformer:
    """Prepares images for a net. `inputs` gives the shape of each input blob by name."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def _item_shape(self, in_: str) -> tuple[int, ...]:
        if in_ not in self.inputs:
            raise InputError(f"{in_!r} is not one of the inputs, which are {list(self.inputs)}.")
        return tuple(self.inputs[in_])[1:]

    def preprocess(self, in_: str, data: Array) -> Array:
        """Resize, transpose, swap channels, scale, subtract the mean and scale again."""
        size = self._item_shape(in_)[1:]
        result = np.array(data, np.float32)
        if result.shape[:2] != size:
            result = resize_image(result, size)
        if in_ in self.transpose:
            result = result.transpose(self.transpose[in_])
        if in_ in self.channel_swap:
            result = result[list(self.channel_swap[in_])]
        result *= self.raw_scale.get(in_, 1)
        result -= self.mean.get(in_, 0)
        result *= self.input_scale.get(in_, 1)
        return result

    def deprocess(self, in_: str, data: Array) -> Array:
        """Undo `preprocess`, apart from the resizing."""
        shape = self._item_shape(in_)
        # Only the batch axis goes, so that an image with one channel keeps it.
        result = np.array(data[0] if data.ndim > len(shape) and len(data) == 1 else data)
        result /= self.input_scale.get(in_, 1)
        result += self.mean.get(in_, 0)
        result /= self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            result = result[np.argsort(self.channel_swap[in_])]
        if in_ in self.transpose:
            result = result.transpose(np.argsort(self.transpose[in_]))
        return result.squeeze()

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """(2, 0, 1) turns height x width x channels into Caffe's order."""
        if len(order) != (axes := len(self._item_shape(in_))):
            raise InputError(f"the transpose is {order}, but an item of {in_!r} has {axes} axes.")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """(2, 1, 0) turns RGB into BGR."""
        if len(order) != (channels := self._item_shape(in_)[0]):
            raise InputError(f"the channel swap is {order}, but {in_!r} has {channels} channels.")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Applied before the mean: 255 for a net that was trained on [0, 255]."""
        self._item_shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: Array) -> None:
        """One value for each channel, or an image, which is resized if it has to be."""
        shape, mean = self._item_shape(in_), np.asarray(mean)
        image = mean[:, None, None] if mean.ndim == 1 else np.array(mean, ndmin=3)
        if image.ndim != 3 or len(image) not in (1, shape[0]):
            raise InputError(
                f"the mean has shape {mean.shape}, but an item of {in_!r} has {shape}. Give one "
                "value for each channel, or channels x height x width."
            )
        if mean.ndim > 1 and image.shape[1:] != shape[1:]:
            image = resize_image(image.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = image

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Applied after the mean."""
        self._item_shape(in_)
        self.input_scale[in_] = scale


def __getattr__(name: str) -> Any:
    """Other libraries' names, which scripts reach through this module."""
    if name == "skimage":
        return require("skimage", "images")
    if home := {"resize": "skimage.transform", "zoom": "scipy.ndimage"}.get(name):
        return getattr(require(home, "images"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
