"""Small data sets for the tests of data layers and tools."""

import copy
import pickle
from pathlib import Path

import cv2
import numpy as np

from caffe_on_torch.proto import binary
from caffe_on_torch.proto.stored import StoredBlob
from tests.compare import assert_close
from tests.helpers import images
from tests.reference.packing import seeded


def batches(net, count):
    return [net() for _ in range(count)]


def assert_copies_continue(net, after=2):
    batches(net, after)
    twins = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    expected = batches(net, 6)
    for twin in twins:
        assert_close(batches(twin, 6), expected, 0)


def picture(shape, seed=0):
    """Height, width and channels."""
    return images(1, shape, seed)[0]


def encoded(pixels, extension=".png", *options):
    return cv2.imencode(extension, pixels, np.array(options, int))[1].tobytes()


def write_pictures(shapes, folder="pictures"):
    """PNG files, and list.txt, in which picture i has the label i."""
    Path(folder).mkdir()
    names = [f"image {i}.png" if i == 1 else f"{i}.png" for i in range(len(shapes))]
    for seed, (name, shape) in enumerate(zip(names, shapes, strict=True)):
        Path(folder, name).write_bytes(encoded(picture(shape, seed)))
    Path("list.txt").write_text("".join(f"{name} {i}\n" for i, name in enumerate(names)))


def write_mean(shape, path="mean"):
    binary.write_blob(path, StoredBlob(seeded((1, *shape), 0, 0, 255), legacy=True))
