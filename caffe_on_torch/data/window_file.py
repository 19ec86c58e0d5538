"""R-CNN's window file: for each image its path, its size, and boxes with a label and an overlap."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.data.lists import read_lines, whole_number
from caffe_on_torch.errors import DataError

_LAYOUT = (
    "For each image write `# index`, its path, channels, height, width and number of windows, "
    "then `label overlap x1 y1 x2 y2` for each window."
)


@dataclass(frozen=True)
class WindowFile:
    path: str
    images: list[str]
    # One row for each window: image, label, x1, y1, x2, y2.
    background: NDArray[np.int32]
    foreground: NDArray[np.int32]
    numbered_in_order: bool


class _Words:
    """Any white space separates the file's words, so its lines matter only to errors."""

    def __init__(self, path: str) -> None:
        self.path, self.line = path, 0
        self.rest = self._split(read_lines(path))

    def _split(self, lines: list[tuple[int, str]]) -> Iterator[str]:
        for self.line, text in lines:
            yield from text.split()

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.path}:{self.line}: {problem}")

    def unexpected(self, word: str, wanted: str) -> DataError:
        found = repr(word[:80]) if word else "the end of the file"
        return self.error(f"found {found}, where {wanted} was expected. {_LAYOUT}")

    def integer(self, what: str) -> int:
        word = next(self.rest, "")
        value = whole_number(word)
        if value is None:
            raise self.unexpected(word, f"a whole number for {what}")
        return value

    def overlap(self) -> np.float32:
        word = next(self.rest, "")
        try:
            return np.float32(word)
        except ValueError:
            raise self.unexpected(word, "an overlap") from None


def read_window_file(path: str, root: str, fg_threshold: float, bg_threshold: float) -> WindowFile:
    words = _Words(path)
    images: list[str] = []
    background, foreground = array("i"), array("i")
    in_order = True
    for mark in words.rest:
        if mark != "#":
            raise words.unexpected(mark, "`#`")
        image = len(images)
        in_order &= words.integer("the image's index") == image
        images.append(root + next(words.rest, ""))
        channels, _, _ = map(words.integer, ("channels", "height", "width"))
        if channels != 3:
            raise words.error(f"the image has {channels} channels. Write 3: all are read as BGR.")
        for _ in range(words.integer("the number of windows")):
            label, overlap = words.integer("a label"), words.overlap()
            x1, y1, x2, y2 = box = list(map(words.integer, ("x1", "y1", "x2", "y2")))
            if overlap >= fg_threshold:
                if label <= 0:
                    raise words.error(f"a foreground window has label {label}. Count from 1.")
                foreground.extend((image, label, *box))
            elif overlap < bg_threshold:
                background.extend((image, 0, *box))
            else:
                continue
            if x2 < x1 or y2 < y1:
                raise words.error(f"the window {box} is empty. Give its corners as x1 y1 x2 y2.")
    tables = [np.array(rows, np.int32).reshape(-1, 6) for rows in (background, foreground)]
    return WindowFile(path, images, tables[0], tables[1], in_order)
