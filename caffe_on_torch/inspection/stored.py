"""Describing files of numbers: weights, solver states, side files, means and HDF5 data."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.errors import DataError, WeightsError
from caffe_on_torch.files import StrPath, reading
from caffe_on_torch.inspection.dumps import NPY_DAMAGE
from caffe_on_torch.inspection.kinds import Report, open_hdf5
from caffe_on_torch.inspection.statistics import Statistics
from caffe_on_torch.proto import binary, snapshots

_MOST_CHANNELS = 16


def _row(array: NDArray[Any]) -> Report:
    return {"shape": array.shape, "count": array.size} | Statistics(array).summary()


def _not_finite(named_rows: Iterable[tuple[str, Report]]) -> list[str]:
    return [
        f"{name} has {row['nan']} NaN and {row['inf']} infinite values, of {row['count']}."
        for name, row in named_rows
        if row["nan"] or row["inf"]
    ]


def _weights(path: StrPath) -> Report:
    layers = snapshots.read_weights(path)
    if not layers:
        raise WeightsError(f"{path}: there is no layer in this file. Check that it is Caffe's.")
    blobs = [(x.name, i, blob) for x in layers for i, blob in enumerate(x.blobs) if blob]
    rows = [{"layer": name, "blob": index} | _row(blob.data) for name, index, blob in blobs]
    return {
        "layers_with_blobs": sum(bool(layer.blobs) for layer in layers),
        "parameters": sum(row["count"] for row in rows),
        "has_diffs": any(blob.diff is not None for *_, blob in blobs),
        "blobs": rows,
        "problems": _not_finite((f"Blob {r['blob']} of layer {r['layer']!r}", r) for r in rows),
    }


def _solver_state(path: StrPath) -> Report:
    state = snapshots.read_solver_state(path)
    rows = [{"blob": index} | _row(blob.data) for index, blob in enumerate(state.history)]
    return {
        "iteration": state.iter,
        "current_step": state.current_step,
        "learned_net": state.learned_net,
        "history": rows,
        "problems": _not_finite((f"Blob {row['blob']} of the history", row) for row in rows),
    }


def _run_state(path: StrPath) -> Report:
    from caffe_on_torch.solvers import side_file

    content = side_file.read(path)
    try:
        parts = [
            {"rank": rank, "part": name, "holds": ", ".join(_contents(part))}
            for rank, state in enumerate(content.ranks)
            for name, part in state["parts"].items()
        ]
        seed = int(content.ranks[0]["seed"]) if content.ranks else None
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise WeightsError(f"{path}: the file is damaged. Copy it again.") from None
    stem, problems = Path(path).with_suffix(""), []
    for suffix in ("", ".h5"):
        files = [f"{stem}.{kind}{suffix}" for kind in ("caffemodel", "solverstate")]
        if all(map(os.path.isfile, files)) and side_file.digests(files) == content.snapshot:
            break
    else:
        files = []
        problems.append("The snapshot that it was written with is not beside it, or has changed.")
    ranks = len(content.ranks)
    return {"snapshot": files, "ranks": ranks, "seed": seed, "parts": parts, "problems": problems}


def _contents(part: dict[str, Any]) -> Iterator[str]:
    for name, value in part.items():
        yield f"{name} = {value}" if isinstance(value, int | float) else name


def _mean(path: StrPath) -> Report:
    with reading(path, DataError) as file, file.open("rb") as stream:
        is_numpy = stream.read(1) == b"\x93"
    mean = _read_npy(path) if is_numpy else binary.read_blob(path).data
    image = mean[0] if mean.ndim == 4 and len(mean) == 1 else mean
    channels = image if image.ndim == 3 and len(image) <= _MOST_CHANNELS else []
    whole = _row(mean)
    return whole | {
        "channels": [{"channel": i} | Statistics(c).summary() for i, c in enumerate(channels)],
        "problems": _not_finite([("The mean", whole)]),
    }


def _read_npy(path: StrPath) -> NDArray[Any]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"it holds {array.dtype}")
    except NPY_DAMAGE as error:
        raise DataError(f"{path}: cannot be read as an array of numbers: {error}") from None
    return array


def _hdf5_data(path: StrPath) -> Report:
    from caffe_on_torch.proto.hdf5_checks import datasets_in

    with open_hdf5(path) as file:
        rows = [{"name": n, "shape": x.shape, "type": str(x.dtype)} for n, x in datasets_in(file)]
    return {"datasets": rows, "problems": []}


DESCRIBERS: dict[str, Callable[[StrPath], Report]] = {
    "weights": _weights,
    "solver state": _solver_state,
    "run state": _run_state,
    "mean": _mean,
    "HDF5 data": _hdf5_data,
}
