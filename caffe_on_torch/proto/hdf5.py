"""HDF5 snapshots: .caffemodel.h5 and .solverstate.h5.

Writing goes through h5py's low-level API, in Caffe's order, to get Caffe's bytes.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5p, h5s, h5t

from caffe_on_torch.errors import CaffeError, WeightsError
from caffe_on_torch.files import StrPath, reading, replacing
from caffe_on_torch.proto.stored import SavedLayer, SolverState, StoredBlob, StoredLayer

# No part is empty or a dot, and none after the first is a number, as a blob's name is.
_PATH = re.compile(r"(?!\.(/|$))[^/\0]+(/(?!(\.|[0-9]+)(/|$))[^/\0]+)*")
# Caffe cannot save a layer whose name repeats or is not a path. Here it goes under this prefix, by
# its position, with its name in an attribute.
_RENAMED = "numbered_"


def read_weights(path: StrPath) -> list[StoredLayer]:
    layers: list[StoredLayer] = []

    def visit(name: str, group: Any) -> None:
        if not isinstance(group, h5py.Group):
            return
        blobs = {key: item for key, item in group.items() if isinstance(item, h5py.Dataset)}
        if not all(re.fullmatch("0|[1-9][0-9]{0,2}", key) for key in blobs):
            raise ValueError(f"the blobs of layer {name!r} are not numbered but {list(blobs)[:5]}")
        if blobs or not len(group):
            keys = map(str, range(max(map(int, blobs), default=-1) + 1))
            stored = [_blob(blobs[key]) if key in blobs else None for key in keys]
            layers.append(StoredLayer(group.attrs.get("name", name), stored))

    with _opened(path, "Caffe weights", "data") as file:
        for section in filter(file.__contains__, ("data", _RENAMED + "data")):
            file[section].visititems(visit)
    return layers


def write_weights(path: StrPath, layers: list[SavedLayer], with_diff: bool) -> None:
    with _created(path) as file:
        sections = ["data", "diff"] if with_diff else ["data"]
        for section in sections:
            _group(file, section)
        names: set[str] = set()
        for number, layer in enumerate(layers):
            name = layer.spec.name
            # A name with slashes, such as inception_3a/1x1, is a path of groups.
            is_path = name not in names and _PATH.fullmatch(name)
            names.add(name)
            groups = [
                _group(file, f"{section}/{name}" if is_path else f"{_RENAMED}{section}/{number:09}")
                for section in sections
            ]
            if not is_path:
                h5py.Group(groups[0]).attrs["name"] = name
            for index, (blob, owned) in enumerate(zip(layer.blobs, layer.owned, strict=True)):
                if owned:
                    _write(groups[0], str(index), blob.data)
                if with_diff:
                    _write(groups[1], str(index), blob.diff)
            groups.clear()  # closes them


def read_solver_state(path: StrPath) -> SolverState:
    with _opened(path, "a solver state", "history") as file:
        history = [_blob(file["history"][str(i)]) for i in range(len(file["history"]))]
        learned_net = file["learned_net"].asstr("utf-8")[()] if "learned_net" in file else None
        iteration, step = (int(_values(file[name]).item()) for name in ("iter", "current_step"))
        if min(iteration, step) < 0:
            raise ValueError(f"its iteration is {iteration} and its step count {step}")
    return SolverState(iteration, learned_net, history, step)


def write_solver_state(path: StrPath, state: SolverState) -> None:
    with _created(path) as file:
        _write(file, "iter", np.array([state.iter], "<i4"))
        if state.learned_net is not None:
            text = state.learned_net.encode() + b"\0"
            kind = h5t.C_S1.copy()
            kind.set_size(len(text))
            _write(file, "learned_net", np.array(text, f"S{len(text)}"), kind)
        _write(file, "current_step", np.array([state.current_step], "<i4"))
        history = _group(file, "history")
        for index, blob in enumerate(state.history):
            _write(history, str(index), blob.data)


def _blob(dataset: Any) -> StoredBlob:
    return StoredBlob(np.asarray(_values(dataset), np.float32))


def _values(dataset: Any) -> Any:
    # Before allocating. Deflate packs by about a thousand to one at best.
    stored = min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
    if dataset.nbytes > stored * (1100 if dataset.compression else 1):
        raise ValueError(f"{dataset.name} has shape {dataset.shape}, but holds {stored} bytes")
    return dataset[()]


@contextmanager
def open_to_read(path: StrPath, what: str, error: type[CaffeError]) -> Iterator[Any]:
    """An HDF5 file. Damage in it, which h5py reports in many ways, becomes `error`."""
    damage = (AttributeError, KeyError, OverflowError, RuntimeError, TypeError, ValueError)
    with reading(path, error):
        try:
            with h5py.File(path, "r", locking=False) as file:
                yield file
        except damage as cause:
            raise error(f"{path}: cannot be read as {what}: {cause}") from None


@contextmanager
def _opened(path: StrPath, what: str, group: str) -> Iterator[Any]:
    with open_to_read(path, what, WeightsError) as file:
        if not isinstance(file.get(group), h5py.Group):
            raise WeightsError(
                f"{path}: not {what}: this HDF5 file has no group /{group}, but "
                f"{', '.join(list(file)[:5]) or 'nothing'}. Check that it is the right file."
            )
        yield file


@contextmanager
def _created(path: StrPath) -> Iterator[Any]:
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_libver_bounds(h5f.LIBVER_EARLIEST, h5f.LIBVER_LATEST)
    with (
        replacing(path, WeightsError) as scratch,
        h5py.File(h5f.create(os.fsencode(scratch), fapl=access)) as file,
    ):
        yield file.id


def _group(parent: Any, name: str) -> Any:
    for part in name.encode().split(b"/"):
        parent = h5g.open(parent, part) if parent.links.exists(part) else h5g.create(parent, part)
    return parent


def _write(parent: Any, name: str, array: Any, kind: Any = None) -> None:
    array = np.asarray(array, order="C")
    kind = kind or h5t.py_create(array.dtype)
    dataset = h5d.create(parent, name.encode(), kind, h5s.create_simple(array.shape))
    dataset.write(h5s.ALL, h5s.ALL, array, mtype=kind)
