"""The mean image of a database."""

import logging
import re
from functools import partial
from pathlib import Path

import numpy as np

from caffe_on_torch.data.parallel import parallel_stream
from caffe_on_torch.data.stores import decode_record, open_store, record_place
from caffe_on_torch.errors import DataError
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto import binary
from caffe_on_torch.proto.stored import Floats, StoredBlob

log = logging.getLogger(__name__)


def _is_part_of(file: Path, database: Path) -> bool:
    own = re.fullmatch(r"(data|lock)\.mdb|CURRENT|MANIFEST-\d+|\d+\.(ldb|sst|log)", file.name)
    return file == database or (bool(own) and file.parent == database)


def compute_image_mean(database: str, backend: str, output: StrPath | None = None) -> Floats:
    """The mean as C, H, W, also written to `output`. Sums are in float32, for Caffe's bytes."""
    store = open_store(database, backend)
    if output and _is_part_of(Path(output).resolve(), Path(database).resolve()):
        raise DataError(f"{output}: this is a file of the database. Give the mean another name.")
    decode = partial(decode_record, store, None)
    log.info("Starting iteration")
    total, count = None, 0
    images = parallel_stream(
        lambda r: (r[0], decode(r)[0]), store.records(views=True), lambda r: r[1].nbytes
    )
    for count, (key, image) in enumerate(images, 1):
        if total is None:
            total = np.zeros(image.shape, np.float32)
        if image.shape != total.shape:
            raise DataError(
                f"{record_place(store, key)}: the image has shape {list(image.shape)}, but the "
                f"first has {list(total.shape)}. Convert the images again, to one size."
            )
        total += image
        if count % 10_000 == 0:
            log.info(f"Processed {count} files.")
    if total is None:
        raise DataError(f"{database}: the database has no records. Create it again.")
    if count % 10_000:
        log.info(f"Processed {count} files.")
    mean = total / np.float32(count)
    if output:
        log.info(f"Write to {output}")
        binary.write_blob(output, StoredBlob(mean[None], legacy=True))
    log.info(f"Number of channels: {len(mean)}")
    for index, channel in enumerate(mean):
        # cumsum adds in Caffe's order.
        log.info(f"mean_value channel [{index}]: {channel.cumsum()[-1] / channel.size:g}")
    return mean
