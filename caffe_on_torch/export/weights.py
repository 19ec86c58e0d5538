"""Weights alone, from one file format to another. None of this needs torch."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from caffe_on_torch.errors import WeightsError
from caffe_on_torch.export.names import Names
from caffe_on_torch.extras import require
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto import schema, snapshots
from caffe_on_torch.proto.stored import Floats, SavedLayer, StoredBlob, StoredLayer

# How the two files of a .py export are known: the source's first words, and the weights' metadata.
SOURCE_HEADING = "A Caffe net as a PyTorch module, written by caffe-on-torch."
SOURCE_MARK = {"format": "pt", "for": "the .py file of this name"}


def read_layers(path: StrPath) -> list[StoredLayer]:
    layers = [layer for layer in snapshots.read_weights(path) if layer.blobs]
    if not layers:
        raise WeightsError(f"{path}: no layer in this file has weights. Check that it is the one.")
    return layers


def _arrays(layers: list[StoredLayer]) -> dict[str, Floats]:
    """Keyed `layer.0`, `layer.1`... A layer whose name repeats is `layer_2`."""
    names, first = Names(layer.name for layer in layers), set()
    arrays = {}
    for layer in layers:
        name = names.new(layer.name) if layer.name in first else layer.name
        first.add(layer.name)
        for index, blob in enumerate(layer.blobs):
            if blob is not None:
                arrays[f"{name}.{index}"] = blob.data
    return arrays


def _write_safetensors(layers: list[StoredLayer], path: Path) -> None:
    path.write_bytes(require("safetensors.numpy", "export").save(_arrays(layers)))


def _write_npz(layers: list[StoredLayer], path: Path) -> None:
    arrays = _arrays(layers)
    for key in (key for key in arrays if "\0" in key):
        raise WeightsError(f"a .npz cannot hold the name {key!r}. Use .safetensors.")
    # np.savez takes names as keywords, and adds a suffix to the path.
    with zipfile.ZipFile(path, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array)


def _write_caffe(layers: list[StoredLayer], path: Path, hdf5: bool) -> None:
    saved = []
    for layer in layers:
        blobs = [StoredBlob(x.data, legacy=x.legacy) for x in layer.blobs if x is not None]
        # Old files pad shapes with ones, and only binary proto can say that they do.
        padded = hdf5 and any(blob.legacy and blob.data.shape[0] == 1 for blob in blobs)
        if padded or len(blobs) < len(layer.blobs):
            why = "has its shapes in the old four-axis form" if padded else "borrows some blobs"
            raise WeightsError(
                f"layer {layer.name!r} {why}, so converting it needs the prototxt (--model) of a "
                "TEST net that has this layer."
            )
        saved.append(SavedLayer(schema.LayerParameter(name=layer.name), blobs, [True] * len(blobs)))
    snapshots.write_weights(path, "", saved, with_diff=False, hdf5=hdf5)


WRITERS: dict[str, Callable[[list[StoredLayer], Path], None]] = {
    ".safetensors": _write_safetensors,
    ".npz": _write_npz,
    ".caffemodel": lambda layers, path: _write_caffe(layers, path, hdf5=False),
    ".h5": lambda layers, path: _write_caffe(layers, path, hdf5=True),
}


def belongs_to_source(path: Path) -> bool:
    safetensors = require("safetensors", "export")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() == SOURCE_MARK
    except (safetensors.SafetensorError, OSError):
        return False
