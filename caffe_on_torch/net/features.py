"""Storing the blobs that a net computes, as databases of float Datums."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from caffe_on_torch.blob import to_array
from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.writers import new_database
from caffe_on_torch.devices import working_on
from caffe_on_torch.errors import DataError
from caffe_on_torch.net.net import Net

log = logging.getLogger(__name__)


def extract_features(
    net: Net,
    targets: Sequence[tuple[str, str]],
    batches: int,
    backend: str,
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Write each row of some outputs as one record. `targets` pairs outputs with new databases."""
    for path, uses in Counter(os.path.realpath(path) for _, path in targets).items():
        if uses > 1:
            raise DataError(f"{path} is named {uses} times. Give each blob its own database.")
    counts = [0] * len(targets)
    with ExitStack() as stack, torch.no_grad(), working_on(net.device):
        puts = [stack.enter_context(new_database(path, backend)) for _, path in targets]
        log.info("Extracting Features")
        for batch in range(batches):
            outputs = net.evaluate().outputs
            for index, (name, _) in enumerate(targets):
                blob = to_array(outputs[name])
                if blob.ndim > 4:
                    raise DataError(
                        f"the blob {name!r} has shape {list(blob.shape)}, but a record holds "
                        "only three axes after the first. Add a Flatten or Reshape layer."
                    )
                for row in blob.reshape(*blob.shape, *[1] * (4 - blob.ndim)):
                    puts[index](b"%010d" % counts[index], encode_datum(row, None))
                    counts[index] += 1
            advance(batch + 1)
    for (name, _), count in zip(targets, counts, strict=True):
        log.info(f"Extracted features of {count} query images for feature blob {name}")
    log.info("Successfully extracted the features!")
