"""HDF5 snapshots: .caffemodel.h5 and .solverstate.h5.

Writing goes through h5py's low-level API, in Caffe's order, to get Caffe's bytes.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5p, h5s, h5t

from caffe_on_torch.errors import WeightsError
from caffe_on_torch.files import StrPath, reading, replacing
from caffe_on_torch.proto.stored import SavedLayer, SolverState, StoredBlob, StoredLayer


def read_weights(path: StrPath) -> list[StoredLayer]:
    layers: list[StoredLayer] = []

    def visit(name: str, group: Any) -> None:
        if not isinstance(group, h5py.Group):
            return
        # A name with slashes, such as inception_3a/1x1, is a path of groups.
        blobs = {int(key): item for key, item in group.items() if isinstance(item, h5py.Dataset)}
        if blobs or not len(group):
            if not all(0 <= index < 1000 for index in blobs):
                raise ValueError(f"layer {name!r} has blobs numbered {sorted(blobs)}")
            indices = range(max(blobs, default=-1) + 1)
            layers.append(
                StoredLayer(name, [_blob(blobs[i]) if i in blobs else None for i in indices])
            )

    with _opened(path, "Caffe weights", "data") as file:
        file["data"].visititems(visit)
    return layers


def write_weights(path: StrPath, layers: list[SavedLayer], with_diff: bool) -> None:
    names = Counter(layer.spec.name for layer in layers if layer.blobs)
    for name, count in names.items():
        if count > 1 or {"", "."} & set(name.split("/")):
            raise WeightsError(
                f"{path}: HDF5 files find layers by name, and {name!r} is "
                f"{'used more than once' if count > 1 else 'not a valid HDF5 path'}. "
                "Rename the layer, or save as binary proto."
            )
    with _created(path) as file:
        data = _group(file, "data")
        diff = _group(file, "diff") if with_diff else None
        for layer in layers:
            data_group = _group(data, layer.spec.name)
            diff_group = _group(diff, layer.spec.name) if diff else None
            for index, (blob, owned) in enumerate(zip(layer.blobs, layer.owned, strict=True)):
                if owned:
                    _write(data_group, str(index), blob.data)
                if diff_group:
                    _write(diff_group, str(index), blob.diff)
            del data_group, diff_group  # closes them


def read_solver_state(path: StrPath) -> SolverState:
    with _opened(path, "a solver state", "history") as file:
        history = [_blob(file["history"][str(i)]) for i in range(len(file["history"]))]
        learned_net = file["learned_net"].asstr("utf-8")[()] if "learned_net" in file else None
        iteration, step = (int(file[name][...].item()) for name in ("iter", "current_step"))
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
    return StoredBlob(np.asarray(dataset[()], np.float32))


@contextmanager
def _opened(path: StrPath, what: str, group: str) -> Iterator[Any]:
    with reading(path, WeightsError), h5py.File(path, "r", locking=False) as file:
        if not isinstance(file.get(group), h5py.Group):
            raise WeightsError(
                f"{path}: not {what}: this HDF5 file has no group /{group}, but "
                f"{', '.join(list(file)[:5]) or 'nothing'}. Check that it is the right file."
            )
        try:
            yield file
        except (KeyError, ValueError, TypeError, RuntimeError) as cause:
            raise WeightsError(f"{path}: cannot be read as {what}: {cause}") from None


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
        if part:
            parent = (
                h5g.open(parent, part) if parent.links.exists(part) else h5g.create(parent, part)
            )
    return parent


def _write(parent: Any, name: str, array: Any, kind: Any = None) -> None:
    array = np.asarray(array, order="C")
    kind = kind or h5t.py_create(array.dtype)
    dataset = h5d.create(parent, name.encode(), kind, h5s.create_simple(array.shape))
    dataset.write(h5s.ALL, h5s.ALL, array, mtype=kind)
