"""The files in which MNIST and CIFAR-10 are published, as records."""

import logging
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.writers import new_database, write_database
from caffe_on_torch.errors import DataError
from caffe_on_torch.files import StrPath, reading

log = logging.getLogger(__name__)

_IDX_BYTES = b"\0\0\x08"
_CIFAR_FILES = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}
_CIFAR_ITEM = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
_CIFAR_BATCH = 10_000


def convert_mnist_data(images: StrPath, labels: StrPath, database: StrPath, backend: str) -> None:
    pixels, classes = _read_idx(images, 3, "images"), _read_idx(labels, 1, "labels")
    if len(pixels) != len(classes):
        raise DataError(
            f"{images} has {len(pixels)} images, but {labels} has {len(classes)} labels. "
            "Give two files of the same set."
        )
    log.info(f"A total of {len(pixels)} items.")
    log.info(f"Rows: {pixels.shape[1]} Cols: {pixels.shape[2]}")
    values = map(encode_datum, pixels[:, None], map(int, classes))
    write_database(database, backend, ((b"%08d" % i, value) for i, value in enumerate(values)))


def _read_idx(path: StrPath, axes: int, what: str) -> NDArray[np.uint8]:
    size = 4 + 4 * axes
    with reading(path, DataError) as name, name.open("rb") as file:
        header = file.read(size)
        if len(header) < size or header[:4] != _IDX_BYTES + bytes([axes]):
            raise DataError(
                f"{path}: not a file of MNIST {what}. Give the images and then the labels, "
                "both unpacked with gunzip."
            )
        shape = struct.unpack(f">{axes}I", header[4:])
        try:
            return np.asarray(np.memmap(file, np.uint8, "r", size, shape))
        except (ValueError, OverflowError):
            raise DataError(
                f"{path}: the file is too short for its shape, {list(shape)}. Download it again."
            ) from None


def convert_cifar_data(source: StrPath, target: StrPath, db_type: str) -> None:
    """Write cifar10_train_<db_type> and cifar10_test_<db_type> into the folder `target`."""
    with ExitStack() as stack:
        puts = [
            stack.enter_context(
                new_database(Path(target, f"cifar10_{part}_{db_type}"), db_type.upper())
            )
            for part in _CIFAR_FILES
        ]
        for put, (part, names) in zip(puts, _CIFAR_FILES.items(), strict=True):
            log.info(f"Writing {part.title()}ing data")
            items = (item for name in names for item in _read_cifar(Path(source, name)))
            for index, (image, label) in enumerate(items):
                put(b"%05d" % index, encode_datum(image, label))


def _read_cifar(path: Path) -> Iterator[tuple[Any, int]]:
    with reading(path, DataError):
        size, expected = path.stat().st_size, _CIFAR_BATCH * _CIFAR_ITEM.itemsize
        if size != expected:
            raise DataError(
                f"{path}: the file has {size} bytes, not {expected}. Use the binary version of "
                "CIFAR-10, unpacked."
            )
        items = np.fromfile(path, _CIFAR_ITEM)
    return zip(items["image"], items["label"].tolist(), strict=True)
