"""The text files that name a data set's files."""

import codecs
import os
from contextlib import suppress
from typing import NamedTuple

from caffe_on_torch.errors import DataError
from caffe_on_torch.files import StrPath, reading


class ListedImage(NamedTuple):
    name: str
    label: int
    line: int


def read_lines(path: StrPath) -> list[tuple[int, str]]:
    """The lines that are not blank, trimmed, with their numbers."""
    with reading(path, DataError) as file:
        content = file.read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"\0" in content:
        raise DataError(
            f"{path}: this is a binary or UTF-16 file, where a list of files was expected. "
            "Give a text file, saved as UTF-8."
        )
    # Decoded as file names are, so that the bytes that Caffe would open are opened in any locale.
    texts = (os.fsdecode(line).strip() for line in content.splitlines())
    lines = [(number, text) for number, text in enumerate(texts, 1) if text]
    if not lines:
        raise DataError(f"{path}: the list is empty. Name at least one file in it.")
    return lines


def read_image_list(path: StrPath) -> list[ListedImage]:
    """Lines of `name label`; names may hold spaces. In a list of bare names all labels are 0."""
    lines = [(number, line.rsplit(None, 1)) for number, line in read_lines(path)]
    if all(len(words) == 1 for _, words in lines):
        return [ListedImage(name, 0, number) for number, (name,) in lines]
    images = []
    for number, words in lines:
        label = whole_number(words[1]) if len(words) == 2 else None
        if label is None:
            raise DataError(
                f"{path}:{number}: the line ends in {words[-1][-80:]!r}, where a label was "
                "expected. Write a file's name, a space and a whole number; for other labels, "
                "use HDF5Data."
            )
        images.append(ListedImage(words[0], label, number))
    return images


def whole_number(word: str) -> int | None:
    """A 32-bit integer, also when a program has written it as 3.0 or 3e+00."""
    with suppress(ValueError):
        value = float(word)
        if value.is_integer() and -(2**31) <= value < 2**31 and "_" not in word:
            return int(value)
    return None
