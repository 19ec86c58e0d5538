"""Just enough of protobuf's wire format to move float payloads as buffers.

The protobuf library would copy a model several times and hand its floats over one by one.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from google.protobuf.message import DecodeError

from caffe_on_torch.proto.span import Span

Chunk: TypeAlias = bytes | memoryview
Encoded: TypeAlias = memoryview | Span

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    payload: Encoded | None  # None unless the field is length-delimited
    encoded: Encoded  # the whole field, with its tag


def fields(message: Encoded) -> Iterator[Field]:
    """The fields of an encoded message, as views into it."""
    position = 0
    while position < len(message):
        start, payload = position, None
        tag, position = _read_varint(message, position)
        number, kind = divmod(tag, 8)
        if number == 0 or kind not in (_VARINT, _DELIMITED, *_FIXED_SIZES):
            raise DecodeError("it is not in protobuf's binary format")
        if kind == _VARINT:
            _, position = _read_varint(message, position)
        elif kind == _DELIMITED:
            size, position = _read_varint(message, position)
            payload = message[position : position + size]
            position += size
        else:
            position += _FIXED_SIZES[kind]
        if position > len(message):
            raise DecodeError(f"it is cut short by at least {position - len(message)} bytes")
        yield Field(number, payload, message[start:position])


def payloads(message: Encoded, number: int) -> list[Encoded]:
    """The contents of each length-delimited field with this number."""
    return [f.payload for f in fields(message) if f.number == number and f.payload is not None]


def header(number: int, size: int) -> bytes:
    """What comes before the payload of a length-delimited field."""
    return _varint(number * 8 + _DELIMITED) + _varint(size)


def delimited(number: int, chunks: list[Chunk]) -> list[Chunk]:
    """`chunks` as one length-delimited field."""
    return [header(number, sum(map(len, chunks))), *chunks]


def splice(message: bytes, number: int, items: list[list[Chunk]]) -> list[Chunk]:
    """`message` with a repeated field added where protobuf would write it: in number order."""
    cut = sum(len(f.encoded) for f in fields(memoryview(message)) if f.number < number)
    added = [chunk for item in items for chunk in delimited(number, item)]
    return [message[:cut], *added, message[cut:]]


def _read_varint(data: Encoded, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(bytes(data[position : position + 10])):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("it is cut short or damaged")


def _varint(value: int) -> bytes:
    groups = bytearray()
    while value >= 0x80:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])
