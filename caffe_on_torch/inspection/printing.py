"""A binary file as protobuf text, piece by piece, as the C++ printer in Caffe writes it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf import empty_pb2, text_encoding
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from caffe_on_torch.errors import CaffeError
from caffe_on_torch.files import StrPath, reading
from caffe_on_torch.inspection.kinds import identify
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.binary import SIZE_LIMIT
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import format_prototxt, format_value, read_prototxt

_BINARY = {"weights": "NetParameter", "solver state": "SolverState", "mean": "BlobProto"}
_TEXT = {"net": "NetParameter", "solver": "SolverParameter"}
_FLOATS_AT_ONCE = 2**14
_HEX_DIGITS = {1: 16, 5: 8}  # by wire type
_DEEPEST_GUESS = 10


def as_text(path: StrPath) -> Iterator[str]:
    """Nothing is upgraded, and fields that the schema lacks appear under their numbers."""
    kind = identify(path)
    if kind in _TEXT:
        read_prototxt(path, message := getattr(schema, _TEXT[kind])())
        return iter([format_prototxt(message)])
    if kind in _BINARY:
        with reading(path, CaffeError) as file, file.open("rb") as stream:
            # Neither HDF5's first byte nor NumPy's can begin one of these messages.
            if stream.peek(1)[:1] not in b"\x89\x93" and file.stat().st_size <= SIZE_LIMIT:
                return _fields(_parse(path, _BINARY[kind], stream.read()), "")
    raise CaffeError(f"{path}: this is not a protobuf file, so it has no text form.")


def _parse(path: StrPath, name: str, content: bytes) -> Message:
    try:
        return getattr(schema, name).FromString(content)
    except DecodeError:
        raise CaffeError(
            f"{path}: cannot be read as a {name}. It is damaged, or from a fork that gives "
            "Caffe's field numbers other meanings; without --text, only its blobs are read."
        ) from None


def _fields(message: Message, indent: str) -> Iterator[str]:
    for field, value in message.ListFields():
        start, is_list = f"{indent}{field.name}", hasattr(value, "extend")
        if is_list and field.type == FieldDescriptor.TYPE_FLOAT:
            for first in range(0, len(value), _FLOATS_AT_ONCE):
                yield _floats(start, value[first : first + _FLOATS_AT_ONCE])
            continue
        for item in value if is_list else [value]:
            if field.message_type:
                yield f"{start} {{\n"
                yield from _fields(item, f"{indent}  ")
                yield f"{indent}}}\n"
            else:
                yield f"{start}: {format_value(field, item)}\n"
    yield from _unknown(UnknownFieldSet(message), indent, _DEEPEST_GUESS)


def _floats(start: str, values: list[float]) -> str:
    """`format_value` for many at once: six digits if they give the same float, or else nine."""
    exact = np.array(values, np.float32)
    with np.errstate(over="ignore"):
        short = np.array(("%.6g " * len(values) % tuple(values)).split(), float).astype(np.float32)
    # C's strtof reports an underflow for a subnormal number, which protobuf takes as a mismatch.
    fits = (short == exact) & (abs(exact) >= np.finfo(np.float32).tiny)
    lines = np.array([f"{start}: %.9g\n", f"{start}: %.6g\n"], object)
    return "".join(lines[fits.astype(int)].tolist()) % tuple(values)


def _unknown(fields: Any, indent: str, depth: int) -> Iterator[str]:
    for field in fields:
        start, data = f"{indent}{field.field_number}", field.data
        if field.wire_type in _HEX_DIGITS:
            yield f"{start}: 0x{data:0{_HEX_DIGITS[field.wire_type]}x}\n"
        elif isinstance(data, int):
            yield f"{start}: {data}\n"
        elif (inner := _as_message(data, depth) if isinstance(data, bytes) else data) is None:
            yield f'{start}: "{text_encoding.CEscape(data, as_utf8=False)}"\n'
        else:
            yield f"{start} {{\n"
            yield from _unknown(inner, f"{indent}  ", depth - 1)
            yield f"{indent}}}\n"


def _as_message(data: bytes, depth: int) -> Any:
    """Bytes of no known type are shown as a message if they can be read as one."""
    try:
        return UnknownFieldSet(empty_pb2.Empty.FromString(data)) if data and depth > 0 else None
    except DecodeError:
        return None
