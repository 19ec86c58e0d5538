"""The text files that name a data set's files."""

import codecs
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from caffe_on_torch.errors import DataError
from caffe_on_torch.files import StrPath, reading, working_directory_hint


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


def check_present(paths: Iterable[str]) -> None:
    """Lists each folder once, which is far faster than asking for each of a million files."""

    @cache
    def names_in(folder: str) -> set[str]:
        with suppress(OSError, ValueError):
            return set(os.listdir(folder or "."))
        return set()

    def is_present(path: str) -> bool:
        folder, slash, name = path.rpartition("/")
        return name in names_in(folder + slash) or os.path.exists(path)

    if missing := [path for path in paths if not is_present(path)]:
        more = f", nor {len(missing) - 1} more that are listed" if missing[1:] else ""
        raise DataError(
            f"there is no file {missing[0]!r}{more}.{working_directory_hint(missing[0])} "
            "Correct the list."
        )


def whole_number(word: str) -> int | None:
    """A 32-bit integer, also when a program has written it as 3.0 or 3e+00."""
    with suppress(ValueError):
        value = float(word)
        if value.is_integer() and -(2**31) <= value < 2**31 and "_" not in word:
            return int(value)
    return None
