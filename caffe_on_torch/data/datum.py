"""Datum, the record of Caffe's databases: one image and its label."""

import re
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from caffe_on_torch.data.images import decode_picture
from caffe_on_torch.errors import DataError
from caffe_on_torch.proto import schema

# Channels, height, width; uint8 or float32.
Image: TypeAlias = NDArray[Any]
# A key and a value.
Record: TypeAlias = tuple[bytes, bytes]

_parse = schema.Datum.FromString
# float_data is not packed: on the wire, each value follows its own tag.
_TAGGED_FLOAT = np.dtype([("tag", np.uint8), ("value", "<f4")])
_FLOAT_TAG = schema.Datum(float_data=[0]).SerializeToString()[0]
# Whole-number fields, up to a first float.
_BEFORE_FLOATS = re.compile(rb"(?:[\x08\x10\x18\x28][\x80-\xff]*+[\x00-\x7f])*+(?=\x35)")


def decode_datum(value: bytes, color: bool | None = None) -> tuple[Image, int]:
    """`color` forces an encoded image to three channels, or to one."""
    value, floats = _take_floats(value)
    try:
        datum = _parse(value)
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


def _take_floats(value: bytes) -> tuple[bytes, Image | None]:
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
