"""Where a blob's values live, and how NumPy views of them stay true.

Values stay in whatever layout and on whatever device made them, until a view is asked for. From
then on, the CPU works in the view's buffer. A GPU cannot, so as in Caffe (syncedmem.cpp), each
request for a view fetches the values, and they count as edited until the next pass.
"""

import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from caffe_on_torch.proto.stored import Floats, Shape


def _suits_numpy(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


def _zeros(count: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(count, dtype=torch.float32, device="cpu")


def _front(tensor: Tensor, shape: Shape) -> Tensor:
    """The first values, in Caffe's order."""
    if tensor.shape == shape:
        return tensor
    return tensor.reshape(-1)[: math.prod(shape)].view(shape)


class Memory:
    """The data or the diff of a blob between layers. It may hold more values than are in use."""

    def __init__(self) -> None:
        # The values are in `_tensor` if there is one, else in `_host`, else they are zeros.
        self._tensor: Tensor | None = None
        self._host: Tensor | None = None

    @property
    def is_viewed(self) -> bool:
        return self._host is not None

    @property
    def capacity(self) -> int:
        held = self._tensor if self._host is None else self._host
        return 0 if held is None else held.numel()

    def read(self, shape: Shape) -> Tensor:
        """The values, as a tensor that no edit through a view can change."""
        count = math.prod(shape)
        self._reserve(count)
        if self._tensor is not None and count <= self._tensor.numel():
            return _front(self._tensor, shape)
        return self._on_host(shape).clone()

    def write(self, tensor: Tensor) -> None:
        """Take over a tensor, which is never written to."""
        self._tensor = tensor
        if self._host is not None:
            if tensor.numel() > len(self._host):
                self._host = None
            elif _suits_numpy(tensor):
                self._on_host(tensor.shape)

    def view(self, shape: Shape) -> Floats:
        self._reserve(math.prod(shape))
        return self._on_host(shape).numpy()

    def release(self) -> None:
        """Let go of values that are about to be replaced."""
        self._tensor = None

    def _reserve(self, count: int) -> None:
        """Grow, and keep the values: the one who asks may be an alias with an outdated shape."""
        if count > self.capacity:
            held = self._host if self._tensor is None else self._tensor
            self._tensor, self._host = _zeros(count), None
            if held is not None:
                _front(self._tensor, held.shape).copy_(held)

    def _on_host(self, shape: Shape) -> Tensor:
        if self._host is None:
            self._host = _zeros(self.capacity)
        if self._tensor is not None:
            _front(self._host, self._tensor.shape).copy_(self._tensor)
            self._tensor = None
        return _front(self._host, shape)


class WatchedWeight(nn.Parameter):
    """A frozen net's weight. A write through its `.data` counts as an edit, unlike a tensor's."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


class WeightMemory:
    """The values of a layer's own tensor. Writes go into that tensor, since others hold it."""

    openings = 0  # and closings, of all weights. While this stays, so do all stamps.

    def __init__(self, weight: Tensor) -> None:
        self._weight = weakref.ref(weight)
        self._host: Tensor | None = None
        self.is_shared = False  # with another tensor, whose edits this one does not count
        self._views: list[weakref.ref[Floats]] = []
        self._last_opened = 0
        # Tensors that must keep the weight's layout, such as a solver's history.
        self.followers: list[Tensor] = []

    @property
    def weight(self) -> Tensor:
        weight = self._weight()
        assert weight is not None
        return weight

    def _target(self) -> Tensor:
        return self.weight.detach()

    def read(self, shape: Shape) -> Tensor:
        flush_views()
        return _front(self._target(), shape)

    def write(self, tensor: Tensor) -> None:
        flush_views()
        target = self._target()
        target.copy_(tensor.reshape(target.shape))

    def view(self, shape: Shape) -> Floats:
        if _suits_numpy(self.weight):
            make_contiguous(self.weight)
            array = self._shown().view(shape).numpy()
            # Arrays made from this one keep it alive.
            self._views = [view for view in self._views if view() is not None]
            self._views.append(weakref.ref(array, _count_opening))
            self._open()
            return array
        target = self._target()
        if target.data_ptr() not in _edited:
            _edited[target.data_ptr()] = target, self._fetch(target)
        return _edited[target.data_ptr()][1].view(shape).numpy()

    def share(self) -> None:
        self.is_shared = True
        self._open()

    def _open(self) -> None:
        self._last_opened = _count_opening()

    @property
    def stamp(self) -> int | None:
        """Changes when the values may have been edited unseen by torch. None while they may be."""
        is_open = self.is_shared or any(view() is not None for view in self._views)
        weight = self.weight
        is_open |= weight.is_shared()  # with other processes
        # torch fixes a storage's size once NumPy has had it.
        is_open |= isinstance(weight, WatchedWeight) and not weight.untyped_storage().resizable()
        return None if is_open else self._last_opened

    def _shown(self) -> Tensor:
        return self._target()

    def _fetch(self, tensor: Tensor | None) -> Tensor:
        shape = self.weight.shape
        if self._host is None or self._host.shape != shape:
            self._host = _zeros(shape.numel()).view(shape)
        return self._host.zero_() if tensor is None else self._host.copy_(tensor)


def _count_opening(_: object = None) -> int:
    WeightMemory.openings += 1
    return WeightMemory.openings


class GradientMemory(WeightMemory):
    """A weight's diff is its `grad`, which solvers and autograd replace as they please."""

    def _target(self) -> Tensor:
        weight = self.weight
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        return weight.grad

    def _shown(self) -> Tensor:
        weight, host = self.weight, self._host
        if host is None or weight.grad is None or weight.grad.data_ptr() != host.data_ptr():
            host = self._fetch(weight.grad)
            weight.grad = host.detach()  # a tensor of its own, which `to` may move
        return host

    def settle(self) -> None:
        if self._host is not None:
            self._shown()


# By tensor, so that the layers and nets that share a weight also share its views.
_memories = WeakIdKeyDictionary()
# By address on the device: the tensor there, and its copy that a view shows.
_edited: dict[int, tuple[Tensor, Tensor]] = {}


def memories_of(weight: Tensor) -> tuple[WeightMemory, GradientMemory]:
    if weight not in _memories:
        _memories[weight] = WeightMemory(weight), GradientMemory(weight)
    return _memories[weight]


def flush_views() -> None:
    """Send to the device what may have been edited through views of weights and their diffs."""
    while _edited:
        _, (target, host) = _edited.popitem()
        target.copy_(host)


def settle_views(weights: Iterable[Tensor]) -> None:
    """Bring these weights' new `grad`s into the buffers that views of their diffs show."""
    for weight in weights:
        if weight.is_cpu and (memories := _memories.get(weight)) and _suits_numpy(weight):
            memories[1].settle()


def make_contiguous(weight: Tensor) -> None:
    """Store a weight in Caffe's order, where it was laid out for speed."""
    if not weight.is_contiguous():
        for tensor in (weight, weight.grad, *memories_of(weight)[0].followers):
            if tensor is not None:
                tensor.data = tensor.data.contiguous()
