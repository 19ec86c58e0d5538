"""What weight files and solver states hold, whatever their format."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.span import Span

Shape: TypeAlias = tuple[int, ...]
Floats: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True)
class StoredBlob:
    """A blob's values. Arrays that were read from a file may be read-only views of it."""

    data: Floats
    diff: Floats | None = None
    legacy: bool = False  # shaped by num, channels, height and width
    # Where the values are, if a file that is still open has them. `data` then has only the shape.
    unread: Span | None = None

    @classmethod
    def in_file(cls, span: Span, shape: Shape, legacy: bool = False) -> "StoredBlob":
        return cls(np.broadcast_to(np.float32(np.nan), shape), None, legacy, span)

    def read(self) -> "StoredBlob":
        """The blob with its values in memory."""
        if self.unread is None:
            return self
        data = np.empty(self.data.shape, "<f4")
        self.unread.read_into(data)
        return StoredBlob(data, None, self.legacy)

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
