"""Caffe's Blob."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.memory import Memory, WeightMemory, flush_views, make_contiguous, memories_of
from caffe_on_torch.proto import binary
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Floats, Shape, StoredBlob

if TYPE_CHECKING:
    from caffe_on_torch.layers import Layer

_LEGACY_AXES = ("num", "channels", "height", "width")


def check_shape(shape: Shape) -> Shape:
    """Caffe's limits on any blob."""
    if len(shape) > 32 or min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) >= 2**31:
        raise DefinitionError(
            f"a blob cannot have shape {list(shape)}: the limits are 32 axes, "
            "no negative size, and fewer than 2^31 values."
        )
    return tuple(shape)


def to_array(tensor: Tensor) -> Floats:
    return tensor.detach().to("cpu", torch.float32).numpy()


class Blob:
    """A value of a net, `data`, and the gradient of the loss with respect to it, `diff`.

    Both are tensors, zeros at first. Change them by assignment, or through `data_view` and
    `diff_view`.
    """

    def __init__(self, data: Tensor | Sequence[int] = ()) -> None:
        """From its values, or from a shape."""
        self._shape: Shape = ()
        self._memories = [Memory(), Memory()]
        if isinstance(data, Tensor):
            self.data = data
        else:
            self.reshape(*data)

    def memory(self, diff: bool = False) -> Memory | WeightMemory:
        return self._memories[diff]

    @property
    def data(self) -> Tensor:
        """Assigning a tensor also sets the shape."""
        return self.memory().read(self.shape)

    @data.setter
    def data(self, data: Tensor) -> None:
        if data.shape != self.shape:
            self._set_shape(tuple(data.shape))
        self.memory().write(data.detach() if data.requires_grad else data)

    @property
    def diff(self) -> Tensor:
        return self.memory(diff=True).read(self.shape)

    @diff.setter
    def diff(self, diff: Tensor) -> None:
        self._require_shape(tuple(diff.shape), "diff")
        self.memory(diff=True).write(diff.detach() if diff.requires_grad else diff)

    def data_view(self) -> Floats:
        """A writable float32 array that later passes read and fill."""
        return self.memory().view(self.shape)

    def diff_view(self) -> Floats:
        return self.memory(diff=True).view(self.shape)

    @property
    def shape(self) -> Shape:
        return self._shape

    def _set_shape(self, shape: Shape) -> None:
        self._shape = shape
        if self.count() > self._memories[1].capacity:
            self._memories[1] = Memory()

    def reshape(self, *shape: int) -> None:
        """Keeps the values in their order, unless more are needed: then all are zeros."""
        self._set_shape(check_shape(tuple(map(operator.index, shape))))
        if self.count() > self._memories[0].capacity:
            self._memories[0] = Memory()

    def count(self, start: int = 0, end: int | None = None) -> int:
        """The number of values in the axes from `start` up to `end`."""
        end = len(self.shape) if end is None else end
        if not 0 <= start <= end <= len(self.shape):
            raise DefinitionError(f"a blob of shape {list(self.shape)} has no axes {start}:{end}.")
        return math.prod(self.shape[start:end])

    def legacy_shape(self) -> Shape:
        """Num, channels, height and width. Missing axes count as 1."""
        if len(self.shape) > 4:
            raise DefinitionError(f"a blob of shape {list(self.shape)} has over 4 axes. Use shape.")
        return (*self.shape, 1, 1, 1, 1)[:4]

    def shape_string(self) -> str:
        return f"{''.join(f'{size} ' for size in self.shape)}({self.count()})"

    def offset(self, *index: int) -> int:
        """The place of a value in the flat order. Missing indices count as 0."""
        axes = max(len(self.shape), 4)
        shape, offset = (*self.shape, 1, 1, 1, 1)[:axes], 0
        if len(index) > axes or not all(0 <= i < n for i, n in zip(index, shape, strict=False)):
            raise DefinitionError(f"{list(index)} is outside a blob of shape {list(self.shape)}.")
        for size, position in zip(shape, (*index, *[0] * axes), strict=False):
            offset = offset * size + position
        return offset

    def data_at(self, *index: int) -> float:
        return self._at(self.data, index)

    def diff_at(self, *index: int) -> float:
        return self._at(self.diff, index)

    def _at(self, tensor: Tensor, index: Shape) -> float:
        return tensor.take(torch.tensor(self.offset(*index), device=tensor.device)).item()

    def asum_data(self) -> float:
        return self.data.abs().sum().item()

    def asum_diff(self) -> float:
        return self.diff.abs().sum().item()

    def sumsq_data(self) -> float:
        return self.data.square().sum().item()

    def sumsq_diff(self) -> float:
        return self.diff.square().sum().item()

    def scale_data(self, factor: float) -> None:
        self.data = self.data * factor

    def scale_diff(self, factor: float) -> None:
        self.diff = self.diff * factor

    def update(self) -> None:
        """Subtract the diff from the data."""
        data = self.data
        self.data = data - self.diff.to(data)

    def copy_from(self, source: "Blob", diff: bool = False, reshape: bool = False) -> None:
        """Copy the data, or else the diff. Only with `reshape` may the shapes differ."""
        if reshape:
            self.reshape(*source.shape)
        self._require_shape(source.shape, "source")
        self.memory(diff).write(source.memory(diff).read(source.shape).clone())

    def share_data(self, other: "Blob") -> None:
        """From now on, use the data of a blob that has as many values."""
        self._share(other, diff=False)

    def share_diff(self, other: "Blob") -> None:
        self._share(other, diff=True)

    def _share(self, other: "Blob", diff: bool) -> None:
        self._require_peer(other)
        other.memory(diff).read(other.shape)  # gives it a capacity, which `reshape` looks at
        self._memories[diff] = other._memories[diff]

    def alias(self, other: "Blob", shape: Shape) -> None:
        """Become `other`'s data in another shape, as the top of a Split or a Flatten does."""
        if shape != self._shape:
            self._set_shape(shape)
        self._memories[0] = other._memories[0]

    def _require_shape(self, shape: Shape, what: str) -> None:
        if shape != self.shape:
            raise DefinitionError(
                f"the {what} has shape {list(shape)}, the blob {list(self.shape)}. Reshape first."
            )

    def _require_peer(self, other: "Blob") -> None:
        if other.count() != self.count() or type(other) is not type(self):
            raise DefinitionError(
                f"blobs of shapes {list(self.shape)} and {list(other.shape)} cannot share: they "
                "need equal counts, and both or neither must be a layer's weights."
            )

    def to_proto(self, with_diff: bool = False) -> Message:
        diff = to_array(self.diff) if with_diff else None
        return binary.blob_message(StoredBlob(to_array(self.data), diff))

    def from_proto(self, proto: Message, reshape: bool = True) -> None:
        """Take the data of a BlobProto, and its diff if it has one."""
        stored = binary.stored_blob(proto)
        if reshape:
            self.reshape(*stored.data.shape)
        elif not self.shape_equals(proto):
            self._require_shape(stored.data.shape, "BlobProto")
        self.data = torch.tensor(stored.data).view(self.shape)
        if stored.diff is not None:
            self.diff = torch.tensor(stored.diff).view(self.shape)

    def shape_equals(self, proto: Message) -> bool:
        """An old BlobProto has four axes, so the blob's shape is padded on the left."""
        if any(map(proto.HasField, _LEGACY_AXES)):
            padded = (1,) * (4 - len(self.shape)) + self.shape
            return padded == tuple(getattr(proto, axis) for axis in _LEGACY_AXES)
        return self.shape == tuple(proto.shape.dim)

    def __repr__(self) -> str:
        return f"Blob({list(self.shape)})"


class WeightBlob(Blob):
    """Blob number `index` of a layer: its data is the layer's tensor, its diff the `grad`."""

    def __init__(self, layer: "Layer", index: int) -> None:
        self.layer, self.index = layer, index

    @property
    def weight(self) -> Tensor:
        return self.layer.storage(self.index)

    def memory(self, diff: bool = False) -> WeightMemory:
        return memories_of(self.weight)[diff]

    @property
    def shape(self) -> Shape:
        return tuple(self.layer.blobs[self.index].shape)

    def _set_shape(self, shape: Shape) -> None:
        flush_views()
        weight, count = self.weight, math.prod(shape)
        make_contiguous(weight)
        values = weight.data.view(-1)[:count] if count <= weight.numel() else None
        self.memory().share()
        weight.grad = None
        weight.data = weight.new_zeros(shape) if values is None else values.view(shape)

    def reshape(self, *shape: int) -> None:
        if shape != self.shape:
            self._set_shape(check_shape(tuple(map(operator.index, shape))))

    def _share(self, other: Blob, diff: bool) -> None:
        self._require_peer(other)
        assert isinstance(other, WeightBlob)
        flush_views()
        mine = self.weight
        # A later change of layout would part them.
        make_contiguous(mine)
        make_contiguous(other.weight)
        self.memory(diff).share()
        other.memory(diff).share()
        if diff:
            mine.grad = other.diff.view(mine.shape)
        else:
            mine.data = other.weight.data.view(mine.shape)
