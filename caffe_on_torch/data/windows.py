"""Batches of warped detection windows, as R-CNN trains on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.data.images import Picture, decode_picture, read_file, resize
from caffe_on_torch.data.parallel import parallel_map
from caffe_on_torch.data.window_file import WindowFile
from caffe_on_torch.errors import DataError, located
from caffe_on_torch.proto.stored import Floats
from caffe_on_torch.rng import RandomStream


class Warped(NamedTuple):
    pixels: NDArray[np.uint8]  # N, 3, size, size
    # 2, N, size: the rows and the columns that show the image rather than padding.
    visible: NDArray[np.bool_]
    labels: Floats


class Span(NamedTuple):
    """Along one axis: the pixels to take from the image, and where they go in the crop."""

    source: slice
    target: slice


@dataclass(frozen=True)
class WindowBatches:
    file: WindowFile
    counts: tuple[int, int]  # of background and foreground windows in a batch
    size: int
    context_pad: int
    square: bool
    mirror: bool
    cache_images: bool

    def listed_files(self) -> list[str]:
        used = np.union1d(self.file.background[:, 0], self.file.foreground[:, 0])
        return [self.file.images[index] for index in used]

    def batches(self, random_state: Any) -> Iterator[tuple[Warped, Any]]:
        stream = RandomStream(0)
        stream.state = random_state
        read = cache(read_file) if self.cache_images else read_file
        while True:
            windows, mirrored = self._draw(stream)
            count = len(windows)
            batch = Warped(
                np.zeros((count, 3, self.size, self.size), np.uint8),
                np.zeros((2, count, self.size), bool),
                windows[:, 1].astype(np.float32),
            )
            fill = partial(self._fill, batch, windows, mirrored, read)
            parallel_map(fill, np.unique(windows[:, 0]).tolist())
            yield batch, stream.state

    def _draw(self, stream: RandomStream) -> tuple[NDArray[np.int32], list[bool]]:
        """Each item draws in turn: its window, and whether to mirror it."""
        words = stream.words(sum(self.counts) * (1 + self.mirror)).reshape(sum(self.counts), -1)
        kinds = (self.file.background, self.file.foreground)
        picks = np.split(words[:, 0], self.counts[:1])
        windows = [kind[p % len(kind)] for kind, p in zip(kinds, picks, strict=True) if len(p)]
        return np.concatenate(windows), ((words[:, -1] % 2 == 1) & self.mirror).tolist()

    def _fill(
        self, batch: Warped, windows: NDArray[np.int32], mirrored: list[bool], read: Any, image: int
    ) -> None:
        """Decode one image, and warp all of the batch's windows that lie in it."""
        path = self.file.images[image]
        with located(self.file.path):
            content = read(path)
            with located(path):
                picture = decode_picture(content, color=True)
                for item in np.flatnonzero(windows[:, 0] == image).tolist():
                    box = windows[item, 2:].tolist()
                    rows, columns, warped = self._warp(picture, box, mirrored[item])
                    batch.pixels[item, :, rows, columns] = warped.transpose(2, 0, 1)
                    batch.visible[0, item, rows] = batch.visible[1, item, columns] = True

    def _warp(self, picture: Picture, box: list[int], mirror: bool) -> tuple[slice, slice, Picture]:
        x1, y1, x2, y2 = box
        height, width, _ = picture.shape
        least = max(x2 - x1, y2 - y1) + 1 if self.square else 0
        rows = self._span(y1, y2, least, height, mirror=False)
        columns = self._span(x1, x2, least, width, mirror)
        if rows is None or columns is None:
            raise DataError(
                f"the window {box} lies outside the image, which is {width} wide and {height} "
                "high. Give x1 y1 x2 y2, counted from 0."
            )
        sizes = (span.target.stop - span.target.start for span in (rows, columns))
        warped = resize(picture[rows.source, columns.source], *sizes)
        return rows.target, columns.target, warped[:, ::-1] if mirror else warped

    def _span(self, first: int, last: int, least: int, limit: int, mirror: bool) -> Span | None:
        """None if the image lacks the pixels. In float32, since Caffe's rounding shows."""
        size = np.float32(self.size)
        if self.context_pad or self.square:
            centre = np.float32(first + (last - first + 1) / 2)
            half = np.float32(max(last - first + 1, least) / 2)
            reach = half * (size / (size - 2 * self.context_pad))
            first, last = _round(centre - reach), _round(centre + reach)
        elif first < 0 or last >= limit:
            return None
        scale = size / np.float32(last - first + 1)
        before, after = max(0, -first), max(0, last + 1 - limit)
        source = slice(first + before, last + 1 - after)
        start = _round(np.float32(after if mirror else before) * scale)
        stop = min(start + _round(np.float32(source.stop - source.start) * scale), self.size)
        return Span(source, slice(start, stop)) if start < stop else None


def _round(value: np.float32) -> int:
    """C's round: halves go away from zero."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))
