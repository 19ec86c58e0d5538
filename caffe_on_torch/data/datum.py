"""Datum, the record of Caffe's databases: one image and its label."""

import math
import re
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from caffe_on_torch.data.images import decode_picture
from caffe_on_torch.errors import DataError
from caffe_on_torch.proto import schema, wire
from caffe_on_torch.proto.stored import Shape

# Channels, height, width; uint8 or float32.
Image: TypeAlias = NDArray[Any]
# A key and a value.
Record: TypeAlias = tuple[bytes, wire.Chunk]

_parse = schema.Datum.FromString
_PIXELS = schema.Datum.DESCRIPTOR.fields_by_name["data"].number
# float_data is not packed: on the wire, each value follows its own tag.
_TAGGED_FLOAT = np.dtype([("tag", np.uint8), ("value", "<f4")])
_FLOAT_TAG = schema.Datum(float_data=[0]).SerializeToString()[0]
# Whole-number fields, up to a first float.
_BEFORE_FLOATS = re.compile(rb"(?:[\x08\x10\x18\x28][\x80-\xff]*+[\x00-\x7f])*+(?=\x35)")

# How Caffe's tools write raw pixels: the three sizes and the length of `data`, the pixels, and then
# at most a label and `encoded: false`. Such a record is read where it lies, with no copy.
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_BEFORE_PIXELS = re.compile(rb"(\x08%b\x10%b\x18%b)\x22%b" % ((_VARINT,) * 4))
_AFTER_PIXELS = re.compile(rb"(?:\x28%b)?(?:\x38\x00)?" % _VARINT)


@lru_cache(4096)
def _raw_layout(before: bytes, sizes: bytes) -> tuple[Shape, int] | None:
    """The shape of the pixels and where they end, if `data` holds just them."""
    datum = _parse(sizes)
    shape = (datum.channels, datum.height, datum.width)
    count = math.prod(shape)
    fits = min(shape) > 0 and before == sizes + wire.header(_PIXELS, count)
    return (shape, len(before) + count) if fits else None


@lru_cache(4096)
def _label(after: bytes) -> int:
    return _parse(after).label


def decode_datum(value: wire.Chunk, color: bool | None = None) -> tuple[Image, int]:
    """The image may be a view of `value`. `color` forces an encoded one to 3 channels, or to 1."""
    value, floats = _take_floats(value)
    try:
        if (before := _BEFORE_PIXELS.match(value)) and (layout := _raw_layout(*before.group(0, 1))):
            shape, end = layout
            if end <= len(value) and (after := _AFTER_PIXELS.fullmatch(value, end)):
                return np.ndarray(shape, np.uint8, value, before.end()), _label(after[0])
        datum = _parse(bytes(value))
    except DecodeError:
        raise DataError("the record is not a Datum. Check how the database was made.") from None
    if datum.encoded:
        return decode_picture(datum.data, color).transpose(2, 0, 1), datum.label
    pixels = datum.data
    values: Image | None = np.frombuffer(pixels, np.uint8) if pixels else floats
    if values is None:
        values = np.array(datum.float_data, np.float32)
    channels, height, width = shape = (datum.channels, datum.height, datum.width)
    if min(shape) <= 0 or len(values) < channels * height * width:
        raise DataError(
            f"the record has shape {list(shape)} but holds {len(values)} values. "
            "Check how the database was made."
        )
    return values[: channels * height * width].reshape(shape), datum.label


def _take_floats(value: wire.Chunk) -> tuple[wire.Chunk, Image | None]:
    """The rest of a record, and a view of its floats, which protobuf is slow to hand over."""
    if header := _BEFORE_FLOATS.match(value):
        count, extra = divmod(len(value) - header.end(), _TAGGED_FLOAT.itemsize)
        run = np.frombuffer(value, _TAGGED_FLOAT, count, header.end())
        if (run["tag"] == _FLOAT_TAG).all():
            return header[0] + value[len(value) - extra :], run["value"]
    return value, None


def encode_datum(image: Image, label: int | None, **fields: Any) -> bytes:
    channels, height, width = image.shape
    datum = schema.Datum(channels=channels, height=height, width=width, label=label, **fields)
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
        return datum.SerializeToString()
    values = np.empty(image.shape, _TAGGED_FLOAT)
    values["tag"], values["value"] = _FLOAT_TAG, image
    return datum.SerializeToString() + values.tobytes()
