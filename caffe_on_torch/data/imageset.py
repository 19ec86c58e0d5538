"""Turning a list of image files into a database."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from caffe_on_torch.data.datum import Record, encode_datum
from caffe_on_torch.data.images import (
    check_new_size,
    decode_picture,
    encode_picture,
    read_file,
    resize,
)
from caffe_on_torch.data.lists import ListedImage
from caffe_on_torch.data.parallel import parallel_stream
from caffe_on_torch.errors import DataError, located
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.stored import Shape

log = logging.getLogger(__name__)

_LONGEST_KEY = 511  # LMDB's


class _Converted(NamedTuple):
    value: bytes = b""
    shape: Shape = ()
    problem: str = ""


@dataclass(frozen=True)
class ImageSet:
    """The options of convert_imageset. A file's path is `root` joined to its name as text."""

    root: str
    gray: bool = False
    resize_height: int = 0
    resize_width: int = 0
    check_size: bool = False
    encoded: bool = False
    encode_type: str = ""

    def __post_init__(self) -> None:
        check_new_size(self.resize_height, self.resize_width, "resize_height and resize_width")

    def records(
        self, images: Sequence[ListedImage], advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[Record]:
        """A record for each image that can be read. `advance` gets the number of images done."""
        first: Shape = ()
        skipped = 0
        converted = parallel_stream(self._convert, images, lambda result: len(result.value))
        for index, (image, result) in enumerate(zip(images, converted, strict=True)):
            advance(index + 1)
            if result.problem:
                log.warning(f"Could not open or find file {result.problem}")
                skipped += 1
                continue
            first = first or result.shape
            if self.check_size and result.shape != first:
                raise DataError(
                    f"{self.root}{image.name}: the image has shape {list(result.shape)}, but the "
                    f"first has {list(first)}. Set resize_height and resize_width."
                )
            key = os.fsencode(f"{index:08}_{image.name}")
            yield key[:_LONGEST_KEY], result.value
        if not first:
            raise DataError(
                f"none of the {len(images)} images can be read. Check the root folder, "
                f"{self.root!r}: each name is added straight to it, so it needs its final slash."
            )
        if skipped:
            log.warning(f"Left out {skipped} of {len(images)} files, which cannot be read.")

    def _convert(self, image: ListedImage) -> _Converted:
        path = self.root + image.name
        try:
            content = read_file(path)
            with located(path):
                picture = decode_picture(content, color=not self.gray)
        except DataError as error:
            return _Converted(problem=str(error))
        if self.resize_height:
            picture = resize(picture, self.resize_height, self.resize_width)
        pixels = picture.transpose(2, 0, 1)
        if not (self.encoded or self.encode_type):
            return _Converted(encode_datum(pixels, image.label, encoded=False), pixels.shape)
        own = _format(image.name)
        wanted = _format(self.encode_type) or own
        if wanted != own or self.resize_height:
            with located(path):
                content = encode_picture(picture, wanted)
        datum = schema.Datum(data=content, label=image.label, encoded=True)
        return _Converted(datum.SerializeToString(), pixels.shape)


def _format(name: str) -> str:
    extension = name.rpartition(".")[2].lower()
    return "jpg" if extension == "jpeg" else extension
