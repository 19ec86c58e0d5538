"""Opening an HDF5 file so that damage in it is an error.

HDF5's older structures, which Caffe and h5py write, have no checksums, and the library follows the
lists in them without looking for a loop. So it reads through a Python object, which sees each such
structure first. The layouts are those of the HDF5 File Format Specification.
"""

import io
import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import h5py
from h5py import h5l, h5z

from caffe_on_torch.errors import CaffeError
from caffe_on_torch.files import StrPath, reading

_END_OF_LIST = 1
_CHUNKS_IN_A_NODE = 64
_FEWEST_SETTINGS = {h5z.FILTER_DEFLATE: 1, h5z.FILTER_NBIT: 3, h5z.FILTER_SZIP: 4}
# The list of a virtual dataset's sources, by any of three marks, since damage may spoil some: its
# version and count, a name before a selection, or a later selection of a block.
_SOURCES = re.compile(
    rb"(?s)^[\0\x01](?!\0{3}).{3}\0{5}.{32}"
    rb"|[ -\xff]\0[\x02\x03]\0{3}[\x01-\x03]\0{3}.{12}"
    rb"|.{29}\x02\0{3}\x01\0{7}[^\0].\0{2}[\x01-\x20]\0{3}\x01\0{3}"
)


@contextmanager
def reading_hdf5(path: StrPath, what: str, error: type[CaffeError]) -> Iterator[None]:
    """Turn damage, which h5py reports in many ways, into `error`."""
    damage = (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError)
    with reading(path, error):
        try:
            yield
        except damage as cause:
            raise error(f"{path}: cannot be read as {what}: {cause}") from None


@contextmanager
def open_checked(path: StrPath, opened: io.BufferedReader | None = None) -> Iterator[Any]:
    """An h5py.File, whose links to other files do not work. It uses the file `opened`, if given."""
    with (
        nullcontext(opened) if opened else open(path, "rb") as source,
        h5py.File(_CheckingReader(source), "r") as file,
    ):
        yield file


def links_in(group: Any) -> Iterator[tuple[bytes, int | None]]:
    """Each name, in order, with its type of link. A name with a slash would be a path: None."""
    names: list[bytes] = []
    group.id.links.iterate(names.append)
    for name in sorted(names):
        yield name, None if b"/" in name else group.id.links.get_info(name).type


def datasets_in(file: Any) -> list[tuple[str, Any]]:
    """By path, through hard links. h5py's `visititems` would follow a loop of index nodes."""
    groups, seen, found = [("", file["/"])], {file["/"]}, []
    for prefix, group in groups:
        for name, link in links_in(group):
            if link == h5l.TYPE_HARD:
                path, item = prefix + name.decode(errors="replace"), group[name]
                if isinstance(item, h5py.Dataset):
                    found.append((path, item))
                elif isinstance(item, h5py.Group) and item not in seen:
                    seen.add(item)
                    groups.append((f"{path}/", item))
    return sorted(found, key=lambda pair: pair[0])


def check_filters(dataset: Any) -> None:
    """Look for what the library's filters take on trust."""
    storage = dataset.id.get_create_plist()
    if storage.get_nfilters() and dataset.chunks:
        sides = zip(dataset.chunks, dataset.maxshape, strict=True)
        if any(most and side > most for side, most in sides):
            raise ValueError(f"{dataset.name} is damaged: its chunks are larger than it is")
    for code, _, settings, _ in map(storage.get_filter, range(storage.get_nfilters())):
        if len(settings) < _FEWEST_SETTINGS.get(code, 0):
            raise ValueError(f"{dataset.name} is damaged: its filter lacks its settings")
        if code == h5z.FILTER_FLETCHER32 and dataset.id.chunk_iter(lambda x: x.size < 4 or None):
            raise ValueError(f"{dataset.name} is damaged: a chunk is shorter than its checksum")


class _CheckingReader:
    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self.read, self.seek, self.tell = file.read, file.seek, file.tell
        self._base: int | None = None  # where addresses count from
        self._address = self._length = 8  # the bytes in each
        self._parents: dict[int, int] = {}

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = self._file.readinto(buffer)
        head = bytes(memoryview(buffer)[:8])
        if self._base is None:
            if head == b"\x89HDF\r\n\x1a\n":
                self._base = start
                sizes = 13 if self._number(8, 1) < 2 else 9
                self._address, self._length = self._bytes(sizes, 2)
        elif head.startswith(b"HEAP\0"):
            self._check_local_heap(start - self._base)
        elif head.startswith(b"GCOL\1"):
            self._check_global_heap(start - self._base)
        elif head[:5] in (b"TREE\0", b"TREE\1") and any(head[5:6]):
            self._check_tree_node(start - self._base, count)
        self.seek(start + count)
        return count

    def _bytes(self, address: int, size: int) -> bytes:
        self.seek(min((self._base or 0) + address, self._size))
        return self.read(size)

    def _number(self, address: int, size: int) -> int:
        return int.from_bytes(self._bytes(address, size), "little")

    def _check_local_heap(self, at: int) -> None:
        """It holds a group's names, and a linked list of its free blocks."""
        size, free = (self._number(at + 8 + i * self._length, self._length) for i in (0, 1))
        data, seen = self._number(at + 8 + 2 * self._length, self._address), set()
        while free != _END_OF_LIST and free < size:
            if free in seen:
                raise ValueError(f"the heap at byte {at} is damaged: its free list is a loop")
            seen.add(free)
            free = self._number(data + free, self._length)

    def _check_global_heap(self, at: int) -> None:
        """It holds strings, each after its size. Number 0 is free space, its header included."""
        header = math.ceil((8 + self._length) / 8) * 8
        place, end = at + header, at + self._number(at + 8, self._length)
        while place + header <= end:
            number, size = self._number(place, 2), self._number(place + 8, self._length)
            step = header + math.ceil(size / 8) * 8 if number else size
            if not 0 < step <= end - place:
                raise ValueError(f"the heap at byte {at} is damaged: an item has size {size}")
            item = self._bytes(place + header, min(size, self._size)) if number else b""
            # The library compares this checksum only after it has trusted the rest.
            if _SOURCES.search(item) and _checksum(item[:-4]) != item[-4:]:
                raise ValueError(f"the heap at byte {at} is damaged: a checksum is wrong")
            place += step

    def _check_tree_node(self, at: int, size: int) -> None:
        """A node of the index of a group or of chunks. Keys alternate with children's addresses."""
        is_of_chunks, level = self._bytes(at + 4, 2)
        header, key = 8 + 2 * self._address, self._length
        if is_of_chunks:
            key = (size - header - _CHUNKS_IN_A_NODE * self._address) // (_CHUNKS_IN_A_NODE + 1)
        for index in range(self._number(at + 6, 2)):
            place = at + header + key + index * (key + self._address)
            child = self._number(place, self._address)
            head = self._bytes(child, 6)
            if head[:-2] == b"TREE" and (
                head[-1] >= level or self._parents.setdefault(child, place) != place
            ):
                raise ValueError(f"the index at byte {at} is damaged: it is not a tree")


def _checksum(content: bytes) -> bytes:
    """Jenkins's lookup3."""

    def rotated(word: int, bits: int) -> int:
        return (word % 2**32 << bits) | (word % 2**32 >> 32 - bits)

    a = b = c = 0xDEADBEEF + len(content)
    for index, words in enumerate(struct.iter_unpack("<3I", content + bytes(-len(content) % 12))):
        for bits in (4, 6, 8, 16, 19, 4) if index else ():
            a, b, c = b, c + b, (a - c) ^ rotated(c, bits)
        a, b, c = ((x + word) % 2**32 for x, word in zip((a, b, c), words, strict=True))
    for bits in (14, 11, 25, 16, 4, 14, 24):
        a, b, c = b, (c ^ b) - rotated(b, bits), a
    return struct.pack("<I", b % 2**32)
