"""What weight files and solver states hold, whatever their format."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.proto.schema import Message

Shape: TypeAlias = tuple[int, ...]
Floats: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True)
class StoredBlob:
    """A blob's values. Arrays that were read from a file may be read-only views of it."""

    data: Floats
    diff: Floats | None = None
    legacy: bool = False  # shaped by num, channels, height and width

    def fits(self, shape: Shape) -> bool:
        """Caffe's rule: equal shapes, but old files pad theirs to four axes on the left."""
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        return self.data.shape == (*padding, *shape)


@dataclass(frozen=True)
class StoredLayer:
    """A layer as read. HDF5 files leave out the blobs that a layer borrows, hence None."""

    name: str
    blobs: list[StoredBlob | None]


@dataclass(frozen=True)
class SavedLayer:
    """A layer to write: its definition, its blobs, and which of them it owns."""

    spec: Message
    blobs: list[StoredBlob]
    owned: list[bool]


@dataclass(frozen=True)
class SolverState:
    iter: int
    learned_net: str | None
    history: list[StoredBlob]
    current_step: int
