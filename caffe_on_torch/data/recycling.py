"""Reusing the memory of batches. Faulting in a new batch's pages costs more than filling them."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from caffe_on_torch.proto.stored import Shape

_SMALLEST_BYTES = 2**20  # below this, malloc does as well
_MOST_SPARES = 4


class Recycler:
    """Makes arrays whose memory comes back once no array or tensor refers to it."""

    def __init__(self) -> None:
        self._spares: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_SPARES)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()

    def empty(self, shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALLEST_BYTES:
            return np.empty(shape, dtype)
        try:
            memory = self._spares.pop()
        except IndexError:
            memory = None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = np.empty(size, np.uint8)
        # Through a memoryview, so that NumPy makes `flat` the base of every view.
        flat = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(flat, self._spares.append, memory)
        return flat.reshape(shape)
