"""Batches from HDF5 files, and into one.

A file is read a part at a time, so its size does not matter. Shuffling deals a file's blocks of
rows into parts, and permutes the rows of each part. Most files are a single part.
"""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.blob import check_shape
from caffe_on_torch.data.parallel import parallel_map
from caffe_on_torch.data.recycling import Recycler
from caffe_on_torch.data.shards import WHOLE, Shard
from caffe_on_torch.errors import DataError, did_you_mean
from caffe_on_torch.files import working_directory_hint
from caffe_on_torch.limits import check_room
from caffe_on_torch.proto.hdf5_checks import check_filters, open_checked, reading_hdf5
from caffe_on_torch.proto.stored import Floats, Shape

Arrays: TypeAlias = list[NDArray[Any]]  # one for each top

PART_BYTES = 2**29
_BLOCKS_IN_A_PART = 512
_INDEX_BYTES = 8
_BYTES_FOR_A_THREAD = 2**23


class Position(NamedTuple):
    cycle: int = 0
    file: int = 0  # in this cycle's order
    part: int = 0
    row: int = 0


class Part(NamedTuple):
    path: str
    blocks: list[range]


@contextmanager
def _datasets(path: str, names: list[str], row_shapes: list[Shape] | None) -> Iterator[list[Any]]:
    with reading_hdf5(path, "HDF5 data", DataError), h5py.File(path, "r", locking=False) as file:
        datasets = [_dataset(path, file, name) for name in names]
        shapes = [dataset.shape for dataset in datasets]
        found = ", ".join(f"{n!r} has shape {list(s)}" for n, s in zip(names, shapes, strict=True))
        if len({shape[0] for shape in shapes}) > 1:
            raise DataError(f"{path}: {found}. Give every dataset the same number of rows.")
        if row_shapes not in (None, [shape[1:] for shape in shapes]):
            raise DataError(
                f"{path}: {found}, but the rows of the first file have shapes "
                f"{[list(shape) for shape in row_shapes or ()]}. Make all the files alike."
            )
        yield datasets


def _dataset(path: str, file: Any, name: str) -> Any:
    dataset = file.get(name)
    if not isinstance(dataset, h5py.Dataset):
        raise DataError(
            f"{path}: there is no dataset {name!r}, only {list(file)[:10]}. Each top reads the "
            f"dataset of its own name.{did_you_mean(name, file)}"
        )
    if dataset.dtype.kind not in "biuf" or not dataset.shape or not all(dataset.shape):
        raise DataError(
            f"{path}: the dataset {name!r} has type {dataset.dtype} and shape {dataset.shape}. "
            "It must hold numbers, in at least one row."
        )
    return dataset


def _check(path: str, names: list[str], trail: tuple[tuple[str, str], ...] = ()) -> None:
    """Look for damage on the way to these datasets, in whichever files hold their rows.

    The rows themselves are then read without Python's help, which would need the GIL.
    """
    with reading_hdf5(path, "HDF5 data", DataError), open_checked(path) as file:
        list(file)
        for name in names:
            if (place := (os.path.realpath(path), name)) in trail:
                raise ValueError(f"the dataset {name!r} takes its rows from itself")
            for other, inner in _sources(file, name):
                beside = path if other == "." else os.path.join(os.path.dirname(path), other)
                if found := next(filter(os.path.exists, (beside, other)), None):
                    _check(found, [inner], (*trail, place))


def _sources(file: Any, name: str) -> set[tuple[str, str]]:
    """The files and names that an external link or a virtual dataset stands for."""
    parts = name.split("/")
    for end in range(1, len(parts) + 1):
        link = file.get("/".join(parts[:end]), getlink=True) if parts[end - 1] else None
        if isinstance(link, h5py.ExternalLink):
            return {(link.filename, "/".join([link.path, *parts[end:]]))}
    dataset = file.get(name)
    if not isinstance(dataset, h5py.Dataset):
        return set()
    if dataset.is_virtual:
        return {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}
    dataset.id.get_storage_size()  # walks the index of its chunks
    check_filters(dataset)
    return set()


def read_row_shapes(path: str, names: list[str]) -> list[Shape]:
    _check(path, names)
    with _datasets(path, names, None) as datasets:
        shapes = [check_shape(dataset.shape[1:]) for dataset in datasets]
    check_room(sum(map(math.prod, shapes)))
    return shapes


@dataclass(frozen=True)
class HDF5Batches:
    paths: list[str]
    names: list[str]
    row_shapes: list[Shape]
    batch_size: int
    shuffle_seed: int | None
    shard: Shard = WHOLE

    def listed_files(self) -> list[str]:
        return self.paths

    def batches(self, position: Position) -> Iterator[tuple[Arrays, Position]]:
        memories = [Recycler() for _ in self.names]
        wanted = self.batch_size * self.shard.ranks
        passed = done = 0  # rows of all ranks' batches, and of this one's
        held: Part | None = None
        for at, part in self._parts(position):
            if part != held:
                arrays: Arrays = []  # frees the last part first
                arrays, held = self._load(part), part
            order = self._order(len(arrays[0]), *at[:3], 1)
            row = at.row
            while row < len(order):
                if not passed:
                    shapes = ((self.batch_size, *shape) for shape in self.row_shapes)
                    batch = list(map(Recycler.empty, memories, shapes, (a.dtype for a in arrays)))
                run = np.asarray(order[row : row + wanted - passed])
                rows = run[self.shard.own(passed)]
                for top, array in enumerate(arrays):
                    if batch[top].dtype != array.dtype:  # a batch may span files of two types
                        batch[top] = _widened(batch[top], done)
                        batch[top][done : done + len(rows)] = array[rows]
                    elif len(rows):
                        _gather(array, rows, batch[top][done : done + len(rows)])
                row, passed = row + len(run), (passed + len(run)) % wanted
                done = (done + len(rows)) % self.batch_size
                if not passed:
                    yield batch, at._replace(row=row)

    def _order(self, length: int, *place: int) -> range | NDArray[np.int64]:
        """A permutation that depends only on its place, so that a position needs no state."""
        if self.shuffle_seed is None or length == 1:
            return range(length)
        return np.random.default_rng([self.shuffle_seed, len(place), *place]).permutation(length)

    def _parts(self, start: Position) -> Iterator[tuple[Position, Part]]:
        layouts: dict[str, tuple[range, int]] = {}
        for cycle in count(start.cycle):
            for file, index in enumerate(self._order(len(self.paths), cycle)):
                if (cycle, file) < start[:2]:
                    continue
                path = self.paths[index]
                starts, per_part = layouts[path] = layouts.get(path) or self._layout(path)
                order = self._order(len(starts), cycle, file)
                for part in range(math.ceil(len(starts) / per_part)):
                    at = Position(cycle, file, part)
                    if at[:3] >= start[:3]:
                        chosen = sorted(order[part * per_part : (part + 1) * per_part])
                        edges = (starts[block] for block in chosen)
                        blocks = [range(e, min(e + starts.step, starts.stop)) for e in edges]
                        yield max(at, start), Part(path, blocks)

    def _layout(self, path: str) -> tuple[range, int]:
        """The first row of each of the file's blocks, and the number of blocks in a part."""
        _check(path, self.names)
        with _datasets(path, self.names, self.row_shapes) as datasets:
            rows = len(datasets[0])
            row_bytes = _INDEX_BYTES + sum(dataset.nbytes // rows for dataset in datasets)
            chunks = max(datasets, key=lambda dataset: dataset.nbytes).chunks
        fitting = max(PART_BYTES // row_bytes, 1)
        if rows <= fitting:
            return range(0, rows, rows), 1
        # Whole chunks, so that none is decompressed twice.
        unit = chunks[0] if chunks else 1
        block = min(math.ceil(fitting / _BLOCKS_IN_A_PART / unit) * unit, fitting)
        return range(0, rows, block), fitting // block

    def _load(self, part: Part) -> Arrays:
        arrays = []
        with _datasets(part.path, self.names, self.row_shapes) as datasets:
            for dataset in datasets:
                kind = dataset.dtype.newbyteorder("=") if dataset.dtype.itemsize <= 8 else float
                array = np.empty((sum(map(len, part.blocks)), *dataset.shape[1:]), kind)
                row = 0
                for block in part.blocks:
                    source = slice(block.start, block.stop)
                    dataset.read_direct(array, source, slice(row, row + len(block)))
                    row += len(block)
                arrays.append(array)
        return arrays


def _gather(array: NDArray[Any], rows: NDArray[Any], out: NDArray[Any]) -> None:
    def copy(start: int) -> None:
        # Any other mode makes NumPy copy through a buffer.
        array.take(rows[start : start + step], 0, out[start : start + step], mode="clip")

    step = max(_BYTES_FOR_A_THREAD * len(out) // out.nbytes, 1)
    parallel_map(copy, range(0, len(rows), step))


def _widened(batch: NDArray[Any], done: int) -> NDArray[np.float64]:
    wide = np.empty(batch.shape)
    wide[:done] = batch[:done]
    return wide


def write_rows(path: str, arrays: Mapping[str, Floats], first_row: int) -> None:
    """Add rows to datasets; row 0 begins a new file. The file is whole between calls."""
    try:
        with h5py.File(path, "r+" if first_row else "w", locking=False) as file:
            for name, array in arrays.items():
                if first_row and file[name].shape[1:] != array.shape[1:]:
                    raise DataError(
                        f"{path}: {name!r} has rows of shape {list(file[name].shape[1:])}, but "
                        f"this batch has {list(array.shape[1:])}. Keep one shape for all batches."
                    )
            for name, array in arrays.items():
                row = array.shape[1:]
                if not first_row:
                    chunk = (max(2**12 // math.prod(row), 1), *row)
                    file.create_dataset(name, (0, *row), "f4", maxshape=(None, *row), chunks=chunk)
                file[name].resize(first_row + len(array), axis=0)
                file[name][first_row:] = array
    except OSError as error:
        raise DataError(
            f"{path}: cannot be written: {error}.{working_directory_hint(path)}"
        ) from None
