"""Weights and solver states in either format: read by content, written by file name."""

import os
from typing import Any

from caffe_on_torch.errors import WeightsError
from caffe_on_torch.files import StrPath, reading
from caffe_on_torch.proto import binary
from caffe_on_torch.proto.span import Span
from caffe_on_torch.proto.stored import SavedLayer, SolverState, StoredLayer

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# What downloads of a model often turn out to be.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    b"<!doctype html": "a web page. Download the raw file instead",
    b"<html": "a web page. Download the raw file instead",
}


def read_weights(path: StrPath, opened: Span | None = None) -> list[StoredLayer]:
    """Every layer of a weight file, in the file's order.

    Given the file `opened`, this checks it, but leaves large blobs `unread` in it.
    """
    start = _start(path)
    if start.startswith(b"\x08"):  # field 1 as a number: SolverState.iter
        raise WeightsError(
            f"{path}: this file holds a solver state, not weights. Use the .caffemodel that "
            "was saved with it, or resume training from it as a snapshot."
        )
    return _format(start).read_weights(path, opened)


def read_solver_state(path: StrPath, opened: Span | None = None) -> SolverState:
    return _format(_start(path)).read_solver_state(path, opened)


def write_weights(
    path: StrPath, net_name: str, layers: list[SavedLayer], with_diff: bool, hdf5: bool = False
) -> None:
    if hdf5 or _names_hdf5(path):
        _hdf5().write_weights(path, layers, with_diff)
    else:
        binary.write_weights(path, net_name, layers)


def write_solver_state(path: StrPath, state: SolverState) -> None:
    (_hdf5() if _names_hdf5(path) else binary).write_solver_state(path, state)


def _format(start: bytes) -> Any:
    return _hdf5() if start.startswith(_HDF5_SIGNATURE) else binary


def _names_hdf5(path: StrPath) -> bool:
    return os.fspath(path).endswith(".h5")


def _hdf5() -> Any:
    from caffe_on_torch.proto import hdf5  # h5py takes a tenth of a second to import

    return hdf5


def _start(path: StrPath) -> bytes:
    with reading(path, WeightsError) as file, file.open("rb") as stream:
        start = stream.read(64)
    if not start:
        raise WeightsError(f"{path}: the file is empty. Check that it was copied whole.")
    for signature, what in _IMPOSTORS.items():
        if start.lstrip().lower().startswith(signature):
            raise WeightsError(f"{path}: this is not a model but {what}.")
    return start
