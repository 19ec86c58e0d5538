"""What the tables of whole nets run: a folder of files under agreed names."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import caffe_on_torch as cot


@dataclass(frozen=True)
class Project:
    """`write(folder, zoo)` leaves deploy.prototxt, weights.caffemodel and inputs.

    If there is a `batch`, it also leaves net.prototxt and its data, for training.
    """

    write: Callable[[Path, Path | None], None]
    batch: str | None = None
    unable: frozenset[str] = frozenset()  # the contestants that lack one of its layers
    needs_zoo: bool = False


def write_weights(folder):
    """Untrained, but such that values neither overflow nor die out."""
    net = cot.load(folder / "deploy.prototxt")
    torch.manual_seed(0)
    for layer in net.layers:
        for index, blob in enumerate(layer.blobs):
            if blob.ndim > 1:
                torch.nn.init.kaiming_uniform_(blob)
            elif layer.spec.type == "BatchNorm":
                torch.nn.init.constant_(blob, (0, 2, 1)[index])
            elif layer.spec.type == "Scale":
                torch.nn.init.constant_(blob, index == 0)
    net.save(folder / "weights.caffemodel")
