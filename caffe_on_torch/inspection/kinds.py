"""Telling what a file is from its content, and handing it to the code that describes it."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from caffe_on_torch.errors import CaffeError, DefinitionError
from caffe_on_torch.files import StrPath, reading
from caffe_on_torch.proto import freeform, schema

Report: TypeAlias = dict[str, Any]

_SIGNATURES = {
    rb"\x89HDF\r\n\x1a\n": "hdf5",
    rb"caffe-on-torch run state": "run state",
    rb"\x93NUMPY": "mean",
    # A BlobProto begins with num and channels, or with data; a SolverState with iter.
    rb"\x08[\x80-\xff]*[\x00-\x7f]\x10|\*": "mean",
    rb"\x08": "solver state",
    rb"\xff\xfe|\xfe\xff": "net",  # UTF-16, which the parser explains
}
_FOREIGN = {
    rb"PK\x03\x04": "a zip archive, as .npz and .pt2 files are",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\x89PNG|\xff\xd8\xff": "a picture",
    rb'(?s).{4}\0{4}\{"': "a .safetensors file",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_ENOUGH_TEXT = 2**20


def inspect(
    path: StrPath,
    *,
    phase: str | int | None = None,
    level: int | None = None,
    stages: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    records: int = 1000,
) -> Report:
    """Describe any Caffe file.

    For a net, `shapes` gives those of inputs, or of tops that cannot be known. `records` is how
    many of a database's to decode.
    """
    from caffe_on_torch.inspection import databases, stored

    kind = identify(path)
    if kind in ("net", "solver"):
        from caffe_on_torch.inspection import nets

        describe = nets.describe_net if kind == "net" else nets.describe_solver
        report = describe(path, nets.Choices(phase, level, tuple(stages), shapes or {}))
    elif kind in ("LMDB", "LevelDB"):
        report = databases.describe(path, kind, records)
    else:
        report = stored.DESCRIBERS[kind](path)
    return {"file": os.fspath(path), "kind": kind} | report


def identify(path: StrPath) -> str:
    """net, solver, weights, solver state, run state, mean, HDF5 data, LMDB or LevelDB."""
    with reading(path, CaffeError) as file:
        if file.name == "data.mdb" or (file / "data.mdb").is_file():
            return "LMDB"
        if (file / "CURRENT").is_file():
            return "LevelDB"
        if file.is_dir():
            raise CaffeError(f"{path}: this folder is not an LMDB or a LevelDB. Name a file in it.")
        if file.exists() and not file.is_file():
            raise CaffeError(f"{path}: this is a pipe or a device. Save it to a file first.")
        with file.open("rb") as stream:
            start = stream.read(_ENOUGH_TEXT)
    foreign = [what for signature, what in _FOREIGN.items() if re.match(signature, start)]
    if foreign or file.suffix == ".onnx":  # which begins as a solver state does
        what = foreign[0] if foreign else "an ONNX model"
        raise CaffeError(f"{path}: this is {what}, not one of Caffe's files.")
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, start):
            return _hdf5_kind(path) if kind == "hdf5" else kind
    if _CONTROL.search(re.sub(rb"#[^\n]*", b"", start[:4096])):
        return "mean" if start.startswith((b":", b"-")) else "weights"  # shape, or unpacked data
    if text_kind := _text_kind(start.decode("utf-8-sig", "replace")):
        return text_kind
    if not start or ".caffemodel" in Path(path).name:
        return "weights"  # whose reader knows what failed downloads look like
    raise CaffeError(
        f"{path}: this text is not a net or a solver. For a training log, use `cot plot`."
    )


def _text_kind(text: str) -> str | None:
    names = set()
    with suppress(DefinitionError):  # the parser will say more
        for field in freeform.fields(text):
            names.add(field.name)
    # A bracket that never closes hides the field that it belongs to.
    names.update(re.findall(r"^(layers?|net_param)\b", text, re.MULTILINE) if not names else ())
    net, solver = (
        len(names.intersection(message.DESCRIPTOR.fields_by_name))
        for message in (schema.NetParameter, schema.SolverParameter)
    )
    return "solver" if solver > net else "net" if net else None


@contextmanager
def open_hdf5(path: StrPath) -> Iterator[Any]:
    from caffe_on_torch.proto import hdf5_checks  # h5py is slow to import

    with hdf5_checks.reading_hdf5(path, "HDF5", CaffeError), hdf5_checks.open_checked(path) as file:
        yield file


def _hdf5_kind(path: StrPath) -> str:
    with open_hdf5(path) as file:
        groups = {name for name in ("history", "data") if hasattr(file.get(name), "keys")}
    return "solver state" if "history" in groups else "weights" if groups else "HDF5 data"
