"""Binary-proto files: .caffemodel, .solverstate and .binaryproto."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from caffe_on_torch.errors import CaffeError, DataError, WeightsError
from caffe_on_torch.files import StrPath, reading, replacing
from caffe_on_torch.proto import forks, schema, wire
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.span import Span
from caffe_on_torch.proto.stored import Floats, SavedLayer, SolverState, StoredBlob, StoredLayer

SIZE_LIMIT = 2**31 - 1


def _number(message: str, field: str) -> int:
    return getattr(schema, message).DESCRIPTOR.fields_by_name[field].number


_DATA, _DIFF, _DOUBLE_DATA, _DOUBLE_DIFF = _VALUES = [
    _number("BlobProto", name) for name in ("data", "diff", "double_data", "double_diff")
]
# NVCaffe packs values into bytes instead. For each of the two: the number of its type's field.
_RAW_DATA, _RAW_DIFF = _RAW_TYPE_FIELDS = {12: 10, 13: 11}
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
_LAYER, _V1_LAYER = _number("NetParameter", "layer"), _number("NetParameter", "layers")
_V0_LAYER = _number("V1LayerParameter", "layer")
_HISTORY = _number("SolverState", "history")


def decode_blob(encoded: wire.Encoded) -> StoredBlob:
    """A BlobProto, with its values left in `encoded`. One that is left in a file has no diff."""
    values: dict[int, wire.Encoded] = {}
    rest, last_bytes = [], {}
    for field in wire.fields(encoded):
        last_bytes[field.number] = bytes(field.encoded[-1:])[0]
        if field.number in _RAW_TYPE_FIELDS and field.payload is not None:
            values[field.number] = field.payload
        elif field.number not in _VALUES:
            rest.append(bytes(field.encoded))
        elif field.payload is not None and field.number not in values:
            values[field.number] = field.payload
        else:
            # Values may also come unpacked or in pieces; protobuf rewrites them as one run.
            whole = schema.BlobProto.FromString(bytes(encoded))
            whole.DiscardUnknownFields()
            return decode_blob(memoryview(whole.SerializeToString()))
    header = schema.BlobProto.FromString(b"".join(rest))
    legacy_dims = ("num", "channels", "height", "width")
    legacy = any(header.HasField(name) for name in legacy_dims)
    shape = [getattr(header, name) for name in legacy_dims] if legacy else list(header.shape.dim)

    def find(single: int, double: int, raw: int) -> tuple[wire.Encoded, np.dtype[Any]]:
        kind = np.dtype("<f8" if double in values else "<f4")
        payload = values.get(double, values.get(single, memoryview(b"")))
        if not payload and raw in values:
            code = last_bytes.get(_RAW_TYPE_FIELDS[raw], 0)
            if code not in _RAW_TYPES:
                raise DecodeError(f"a blob's raw_data_type is {code}, not a floating-point type")
            kind, payload = np.dtype(_RAW_TYPES[code]), values[raw]
        valid = len(shape) <= 32 and min(shape, default=0) >= 0
        valid = valid and math.prod(max(size, 1) for size in shape) <= SIZE_LIMIT
        if not valid or len(payload) != math.prod(shape) * kind.itemsize:
            count = len(payload) // kind.itemsize
            raise DecodeError(f"a blob of shape {shape[:33]} holds {count} values")
        return payload, kind

    def array(payload: wire.Encoded, kind: np.dtype[Any]) -> Floats:
        content = bytes(payload) if isinstance(payload, Span) else payload
        return np.frombuffer(content, kind).astype(np.float32, copy=False).reshape(shape)

    has_diff = _DIFF in values or _DOUBLE_DIFF in values or bool(values.get(_RAW_DIFF))
    diff = find(_DIFF, _DOUBLE_DIFF, _RAW_DIFF) if has_diff else None
    data, kind = find(_DATA, _DOUBLE_DATA, _RAW_DATA)
    if isinstance(data, Span) and kind == np.float32:
        return StoredBlob.in_file(data, tuple(shape), legacy)
    return StoredBlob(array(data, kind), diff and array(*diff), legacy)


def _encode_blob(blob: StoredBlob) -> list[wire.Chunk]:
    header = schema.BlobProto()
    shape = blob.data.shape
    if blob.legacy:
        header.num, header.channels, header.height, header.width = shape
    elif shape:
        header.shape.dim.extend(shape)
    values: list[wire.Chunk] = []
    for number, array in ((_DATA, blob.data), (_DIFF, blob.diff)):
        if array is not None and array.size:
            values += wire.delimited(number, [np.ascontiguousarray(array, "<f4").data.cast("B")])
    dims = header.SerializeToString()
    return [dims, *values] if blob.legacy else [*values, dims]


def blob_message(blob: StoredBlob) -> Message:
    return schema.BlobProto.FromString(b"".join(_encode_blob(blob)))


def stored_blob(message: Message) -> StoredBlob:
    try:
        return decode_blob(memoryview(message.SerializeToString()))
    except DecodeError as cause:
        raise WeightsError(f"the BlobProto is not valid: {cause}. Check its shape.") from None


def read_blob(path: StrPath) -> StoredBlob:
    """A .binaryproto file, such as a mean image."""
    with _decoding(path, "a .binaryproto blob", DataError) as content:
        return decode_blob(content)


def write_blob(path: StrPath, blob: StoredBlob) -> None:
    _write(path, _encode_blob(blob))


def read_weights(path: StrPath, opened: Span | None = None) -> list[StoredLayer]:
    """The name and blobs of every layer. The rest is skipped, since forks reuse its numbers."""
    layers = []
    with _decoding(path, "Caffe weights", WeightsError, opened) as content:
        for number, payload, _ in wire.fields(content):
            if number == _LAYER and payload is not None:
                layers.append(_decode_layer(payload, "LayerParameter"))
            elif number == _V1_LAYER and payload is not None:
                if inner := wire.payloads(payload, _V0_LAYER):
                    layers.append(_decode_layer(inner[-1], "V0LayerParameter"))
                else:
                    layers.append(_decode_layer(payload, "V1LayerParameter"))
    return layers


def _decode_layer(encoded: wire.Encoded, message: str) -> StoredLayer:
    names = wire.payloads(encoded, _number(message, "name"))
    name = str(bytes(names[-1]), "utf-8", "replace") if names else ""
    blobs = wire.payloads(encoded, _number(message, "blobs"))
    try:
        return StoredLayer(name, [decode_blob(blob) for blob in blobs])
    except DecodeError as error:
        raise DecodeError(f"in layer {name!r}, {error}") from None


def write_weights(path: StrPath, net_name: str, layers: list[SavedLayer]) -> None:
    number = _number("LayerParameter", "blobs")
    encoded = [
        wire.splice(
            forks.as_saved(layer.spec).SerializeToString(),
            number,
            [_encode_blob(b) for b in layer.blobs],
        )
        for layer in layers
    ]
    _write(
        path, wire.splice(schema.NetParameter(name=net_name).SerializeToString(), _LAYER, encoded)
    )


def read_solver_state(path: StrPath, opened: Span | None = None) -> SolverState:
    with _decoding(path, "a solver state", WeightsError, opened) as content:
        fields = list(wire.fields(content))
        if any(field.number == _LAYER for field in fields):
            raise WeightsError(
                f"{path}: this file holds weights, not a solver state. Resume from the "
                ".solverstate, or give this file as the weights to fine-tune from."
            )
        state = schema.SolverState.FromString(
            b"".join(bytes(field.encoded) for field in fields if field.number != _HISTORY)
        )
        if not state.HasField("iter") or state.iter < 0:
            raise DecodeError("it has no iteration number")
        if state.current_step < 0 or not isinstance(state.learned_net, str):
            raise DecodeError("its step count or the name of its weights is damaged")
        history = [decode_blob(blob) for blob in wire.payloads(content, _HISTORY)]
    learned_net = state.learned_net if state.HasField("learned_net") else None
    return SolverState(state.iter, learned_net, history, state.current_step)


def write_solver_state(path: StrPath, state: SolverState) -> None:
    header = schema.SolverState(
        iter=state.iter, learned_net=state.learned_net, current_step=state.current_step
    )
    history = [_encode_blob(blob) for blob in state.history]
    _write(path, wire.splice(header.SerializeToString(), _HISTORY, history))


def read_net(path: StrPath) -> schema.Message:
    """A whole NetParameter. `read_weights` is faster, and also reads the files of forks."""
    with _decoding(path, "a binary net", WeightsError) as content:
        net = schema.NetParameter.FromString(bytes(content))
        if not (net.layer or net.layers):
            raise DecodeError("it has no layers")
    return net


def write_net(path: StrPath, net: schema.Message) -> None:
    _write(path, [net.SerializeToString()])


@contextmanager
def _decoding(
    path: StrPath, what: str, error: type[CaffeError], opened: Span | None = None
) -> Iterator[wire.Encoded]:
    with reading(path, error) as file:
        if file.stat().st_size > SIZE_LIMIT:
            raise error(f"{path}: not {what}: a binary-proto file cannot be larger than 2 GiB.")
        try:
            yield np.fromfile(file, np.uint8).data.toreadonly() if opened is None else opened[:]
        except DecodeError as cause:
            raise error(
                f"{path}: cannot be read as {what}: {cause}. "
                "Check that it is the right file, and that it was copied whole."
            ) from None


def _write(path: StrPath, chunks: list[wire.Chunk]) -> None:
    size = sum(map(len, chunks))
    if size > SIZE_LIMIT:
        raise WeightsError(
            f"{path}: would have {size} bytes, past the 2 GiB limit of binary proto. Use HDF5: "
            "a name that ends in .h5, or `snapshot_format: HDF5` in the solver."
        )
    with replacing(path, WeightsError) as scratch, scratch.open("wb") as file:
        # Longer writes take huge pages of cache, which some virtual machines are slow to supply.
        for chunk in chunks:
            file.writelines(chunk[at : at + 2**20] for at in range(0, len(chunk), 2**20))
