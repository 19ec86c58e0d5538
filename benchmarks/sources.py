"""Each data source on its own, against real Caffe: the time of a batch when nothing else runs."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import cv2
import h5py
import numpy as np

from benchmarks.contestants import HERE, Bench
from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.imageset import ImageSet
from caffe_on_torch.data.lists import read_image_list
from caffe_on_torch.data.writers import write_database
from caffe_on_torch.proto import binary
from caffe_on_torch.proto.stored import StoredBlob


class Size(NamedTuple):
    name: str
    side: int
    crop: int


SIZES = (Size("small", 32, 28), Size("large", 256, 227))
BATCH, IMAGES = 64, 256
MOST_SECONDS = 1  # for each of the 32 figures

# The type and options of each layer. Strings in <> stand for a size's folder and numbers.
_BATCH = f"batch_size: {BATCH}"
_TRANSFORM = 'transform_param { crop_size: <crop> mirror: true mean_file: "<name>/mean" }'
SOURCES = {
    "Data, raw LMDB": (
        "Data",
        f'data_param {{ source: "<name>/raw" backend: LMDB {_BATCH} }} {_TRANSFORM}',
    ),
    "Data, JPEG LMDB": (
        "Data",
        f'data_param {{ source: "<name>/encoded" backend: LMDB {_BATCH} }} {_TRANSFORM}',
    ),
    "Data, raw LevelDB": ("Data", f'data_param {{ source: "<name>/level" {_BATCH} }} {_TRANSFORM}'),
    "ImageData, JPEG": (
        "ImageData",
        f'image_data_param {{ source: "<name>/images.txt" shuffle: true {_BATCH} }} {_TRANSFORM}',
    ),
    "WindowData, JPEG": (
        "WindowData",
        f'window_data_param {{ source: "<name>/windows.txt" context_pad: 4 {_BATCH} }}'
        + _TRANSFORM,
    ),
    "HDF5Data, shuffled": (
        "HDF5Data",
        f'hdf5_data_param {{ source: "<name>/hdf5.txt" shuffle: true {_BATCH} }}',
    ),
    "MemoryData": (
        "MemoryData",
        f"memory_data_param {{ channels: 3 height: <crop> width: <crop> {_BATCH} }}",
    ),
    "DummyData, gaussian": (
        "DummyData",
        f"dummy_data_param {{ shape {{ dim: [{BATCH}, 3, <crop>, <crop>] }}"
        f' shape {{ dim: {BATCH} }} data_filler {{ type: "gaussian" }} data_filler {{ }} }}',
    ),
}


def write_data(size):
    """Everything that SOURCES read, in a folder named after the size."""
    folder, side, random = Path(size.name), size.side, np.random.default_rng(0)
    folder.mkdir()
    # Enlarged noise compresses about as well as a photograph does.
    noise = random.integers(256, size=(IMAGES, side // 6, side // 6, 3), dtype=np.uint8)
    pictures = np.array([cv2.resize(picture, (side, side)) for picture in noise])
    paths = [f"{folder}/{index}.jpg" for index in range(IMAGES)]
    windows = []
    for index, (path, picture) in enumerate(zip(paths, pictures, strict=True)):
        cv2.imwrite(path, picture)
        windows.append(f"# {index} {path} 3 {side} {side} 8")
        for overlap in (0, 1) * 4:
            (x1, x2), (y1, y2) = np.sort(random.integers(side, size=(2, 2)))
            windows.append(f"1 {overlap} {x1} {y1} {x2} {y2}")
    (folder / "windows.txt").write_text("\n".join(windows))
    (folder / "images.txt").write_text("\n".join(f"{path} 1" for path in paths))
    listed = read_image_list(folder / "images.txt")
    write_database(folder / "encoded", "LMDB", ImageSet("", encoded=True).records(listed))

    images = pictures.transpose(0, 3, 1, 2)
    for name, backend in (("raw", "LMDB"), ("level", "LEVELDB")):
        records = ((b"%08d" % i, encode_datum(image, 1)) for i, image in enumerate(images))
        write_database(folder / name, backend, records)
    binary.write_blob(folder / "mean", StoredBlob(images.mean(0, np.float32)[None], legacy=True))
    with h5py.File(folder / "data.h5", "w") as file:
        file["data"] = images[..., : size.crop, : size.crop].astype(np.float32)
        file["label"] = np.ones(IMAGES, np.float32)
    (folder / "hdf5.txt").write_text(f"{folder}/data.h5")


def write_nets(size):
    paths = []
    for index, (kind, options) in enumerate(SOURCES.values()):
        options = options.replace("<name>", size.name).replace("<crop>", str(size.crop))
        paths.append(Path(size.name, f"{index}.prototxt"))
        paths[-1].write_text(f'layer {{ type: "{kind}" top: "data" top: "label" {options} }}')
    return paths


def table(reference, seconds):
    """Print the table. `reference` is real Caffe's prefix, or None."""
    sides = {"theirs": [Path(reference).absolute() / "bin/python", "-I"]} if reference else {}
    sides["ours"] = [sys.executable]
    columns = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        bench = Bench(Path(scratch), reference, "cpu", min(seconds, MOST_SECONDS))
        for size in SIZES:
            write_data(size)
            nets = write_nets(size)
            times = {}
            for side, python in sides.items():
                done = bench.run(*python, HERE / "sources_side.py", side, bench.seconds, *nets)
                times[side] = list(map(float, done.stdout.split()))
            label = f"{size.crop} px"
            if reference:
                columns[f"Caffe, {label}"] = [f"{ms:.3g}" for ms in times["theirs"]]
            columns[f"Ours, {label}"] = [f"{ms:.3g}" for ms in times["ours"]]
            if reference:
                ratios = np.divide(times["theirs"], times["ours"])
                columns[f"Speed-up, {label}"] = [f"{ratio:.2f}x" for ratio in ratios]

    print(f"\nA batch of {BATCH} colour images from each data source, in milliseconds.\n")
    rule = ["---", *["---:"] * len(columns)]
    for cells in (["Source", *columns], rule, *zip(SOURCES, *columns.values(), strict=True)):
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    table(os.environ.get("COT_REFERENCE"), MOST_SECONDS)
