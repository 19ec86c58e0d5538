"""HDF5 snapshots: .caffemodel.h5 and .solverstate.h5.

Writing goes through h5py's low-level API, in Caffe's order, to get Caffe's bytes.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5l, h5o, h5p, h5s, h5t

from caffe_on_torch.errors import WeightsError
from caffe_on_torch.files import StrPath, replacing
from caffe_on_torch.proto.hdf5_checks import check_filters, links_in, open_checked, reading_hdf5
from caffe_on_torch.proto.span import Span
from caffe_on_torch.proto.stored import SavedLayer, SolverState, StoredBlob, StoredLayer

# No part is empty or a dot, and none after the first is a number, as a blob's name is.
_PATH = re.compile(r"(?!\.(/|$))[^/\0]+(/(?!(\.|[0-9]+)(/|$))[^/\0]+)*")
# Caffe cannot save a layer whose name repeats or is not a path. Here it goes under this prefix, by
# its position, with its name in an attribute.
_RENAMED = "numbered_"
_NUMBERS, _TEXT = (h5t.FLOAT, h5t.INTEGER, h5t.ENUM), (h5t.STRING,)


def read_weights(path: StrPath, opened: Span | None = None) -> list[StoredLayer]:
    layers: list[StoredLayer] = []
    parents = set()

    def visit(name: str, group: Any) -> None:
        members = _members(group)
        blobs = {key: item for key, item in members.items() if isinstance(item, h5py.Dataset)}
        if name and not all(re.fullmatch("0|[1-9][0-9]{0,2}", key) for key in blobs):
            raise ValueError(f"the blobs of layer {name!r} are not numbered but {list(blobs)[:5]}")
        if name and (blobs or not members):
            keys = map(str, range(max(map(int, blobs), default=-1) + 1))
            stored = [_blob(blobs[key], opened) if key in blobs else None for key in keys]
            layers.append(StoredLayer(_name(group, name), stored))
        if inner := {key: item for key, item in members.items() if isinstance(item, h5py.Group)}:
            if group in parents:
                raise ValueError(f"the link {name!r} leads back to a group of layers")
            parents.add(group)
        for key, item in inner.items():
            visit(f"{name}/{key}" if name else key, item)

    with _opened(path, opened, "Caffe weights", "data") as root:
        for section in filter(root.__contains__, ("data", _RENAMED + "data")):
            visit("", root[section])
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


def read_solver_state(path: StrPath, opened: Span | None = None) -> SolverState:
    with _opened(path, opened, "a solver state", "history") as root:
        blobs = _members(root["history"])
        history = [_blob(blobs[str(index)], opened) for index in range(len(blobs))]
        learned_net = _text(_values(root["learned_net"], _TEXT)) if "learned_net" in root else None
        iteration, step = (int(_values(root[name]).item()) for name in ("iter", "current_step"))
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


def _members(group: Any) -> dict[str, Any]:
    """What a group holds, in the order of the names. All of it is in this file."""
    access = h5p.create(h5p.LINK_ACCESS)
    access.set_nlinks(1)  # so that a soft link cannot pass through an external one
    members = {}
    for name, link in links_in(group):
        key = name.decode(errors="replace")
        if link not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
            raise ValueError(f"{key!r} is a link to another file or group. Copy its values in")
        item = h5o.open(group.id, name, lapl=access)
        if isinstance(item, h5d.DatasetID):
            storage = item.get_create_plist()
            if storage.get_external_count() or storage.get_layout() == h5d.VIRTUAL:
                raise ValueError(f"the values of {key!r} in {group.name} are in another file")
            members[key] = h5py.Dataset(item, readonly=True)
        elif isinstance(item, h5g.GroupID):
            members[key] = h5py.Group(item)
    return members


def _blob(dataset: Any, opened: Span | None) -> StoredBlob:
    shape, stored = dataset.shape, dataset.id.get_storage_size()
    # Floats in one run need no more of h5py, which is slow for each call. Chunks have no offset.
    if opened and dataset.id.get_type() == h5t.IEEE_F32LE and (start := dataset.id.get_offset()):
        span = opened[start : start + stored]
        if len(span) == 4 * math.prod(shape):
            if isinstance(span, Span):
                return StoredBlob.in_file(span, shape)
            return StoredBlob(np.frombuffer(span, "<f4").reshape(shape))
    return StoredBlob(np.asarray(_values(dataset), np.float32))


def _values(dataset: Any, kinds: tuple[int, ...] = _NUMBERS) -> Any:
    _check_type(dataset.id, kinds, dataset.name)
    check_filters(dataset)
    # Before allocating. Deflate packs by about a thousand to one at best.
    stored = min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
    if dataset.nbytes > stored * (1100 if dataset.compression else 1):
        raise ValueError(f"{dataset.name} has shape {dataset.shape}, but holds {stored} bytes")
    return dataset[()]


def _name(group: Any, path: str) -> str:
    if "name" not in group.attrs:
        return path
    _check_type(group.attrs.get_id("name"), _TEXT, f"the name of {path!r}")
    return _text(group.attrs["name"])


def _check_type(item: Any, kinds: tuple[int, ...], what: str) -> None:
    """Before reading: the library crashes on converting some damaged types."""
    if item.get_type().get_class() not in kinds:
        raise ValueError(f"{what} is not {'text' if kinds == _TEXT else 'made of numbers'}")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else bytes.decode(value)


@contextmanager
def _opened(path: StrPath, opened: Span | None, what: str, group: str) -> Iterator[dict[str, Any]]:
    """The members of the file's root."""
    source = None if opened is None else opened.file
    with reading_hdf5(path, what, WeightsError), open_checked(path, source) as file:
        root = _members(file["/"])
        if not isinstance(root.get(group), h5py.Group):
            raise WeightsError(
                f"{path}: not {what}: this HDF5 file has no group /{group}, but "
                f"{', '.join(list(root)[:5]) or 'nothing'}. Check that it is the right file."
            )
        yield root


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
