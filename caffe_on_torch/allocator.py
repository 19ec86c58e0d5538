"""Keeping glibc from handing large buffers back to the system, only to fault them in again.

With another C library, none of this has any effect.
"""

import contextlib
import ctypes
import functools
import platform

import numpy as np

from caffe_on_torch.limits import free_memory

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# Nearly the largest block that glibc will take from its heap.
_BLOCK = 31 * 2**20


@functools.cache
def keep_freed_memory() -> None:
    """A setting of the whole process, for `cot` and `import caffe`. The library leaves it alone."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@functools.cache
def _take_blocks_from_heap() -> None:
    """glibc does, once one has been freed. Through NumPy, tracemalloc would count it as used."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_BLOCK))))


class Headroom:
    """While this lives, about `size` bytes of the heap stay with the process once they are used.

    The heap shrinks only from its end, so one block is held there. It is never touched, and so
    takes no memory itself.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        count = min(size, (free_memory() or 0) // 4) // _BLOCK if size else 0
        _take_blocks_from_heap()
        with contextlib.suppress(MemoryError):
            blocks = [np.empty(_BLOCK, np.uint8) for _ in range(count)]
            self._end = max(blocks, key=lambda block: block.ctypes.data, default=None)

    def __reduce__(self) -> tuple[object, ...]:
        return Headroom, (self.size,)
