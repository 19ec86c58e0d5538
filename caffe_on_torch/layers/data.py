"""Layers that bring data into a net from the caller, or make it up."""

import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from caffe_on_torch.blob import check_shape
from caffe_on_torch.data.parallel import parallel_map
from caffe_on_torch.data.prefetch import Prefetcher
from caffe_on_torch.data.recycling import Recycler
from caffe_on_torch.data.transformer import host_dtype, upload
from caffe_on_torch.devices import add_anchor
from caffe_on_torch.errors import DataError, DefinitionError, located
from caffe_on_torch.layers.base import Layer, at_least, register_layer
from caffe_on_torch.layers.fillers import constant, fill
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape
from caffe_on_torch.rng import RandomStream

log = logging.getLogger(__name__)

_VALUES_FROM_ONE_SEED = 2**18


class Source(Layer):
    """A layer without bottoms. Its `setup` sets `shapes`, those of its first tops."""

    num_bottoms = 0
    shapes: list[Shape]
    _anchor: Tensor

    def __init__(self, spec: Message, stream: RandomStream) -> None:
        super().__init__(spec, stream)
        add_anchor(self)
        self._memory = Recycler()

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.shapes[: self.top_count]

    def as_top(self, array: NDArray[Any]) -> Tensor:
        """An array on the layer's device and in its dtype, copied only if it has to be."""
        anchor: Any = self._buffers["_anchor"]
        dtype = host_dtype(anchor) or array.dtype.newbyteorder("=")
        if array.dtype != dtype or not array.flags.carray:
            given, array = array, self._memory.empty(array.shape, dtype)
            array[...] = given
        return upload(array, anchor.device).to(anchor.dtype)


class PrefetchingSource(Source):
    """Its `setup` also sets `batches`."""

    batches: Prefetcher[Any]

    def run_state(self) -> dict[str, Any]:
        return {"position": self.batches.position}

    def set_run_state(self, state: dict[str, Any]) -> None:
        self.batches.seek(state["position"])


def positive(param: Message, field: str) -> int:
    value = getattr(param, field)
    if not 0 < value < 2**31:
        raise DefinitionError(f"{field} is {value}; it must be positive.")
    return value


def _one_for_each(values: Any, tops: int, what: str) -> list[Any]:
    if len(values) not in (1, tops):
        raise DefinitionError(
            f"there are {len(values)} {what} for {tops} tops. Give one, or one for each."
        )
    return list(values) * (tops // len(values))


@register_layer("Input")
class Input(Layer):
    """Names the blobs that the caller supplies."""

    num_bottoms = 0
    num_tops = at_least(1)
    is_input = True

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shapes = [tuple(shape.dim) for shape in self.spec.input_param.shape] or [()]
        return _one_for_each(shapes, self.top_count, "shapes")


@register_layer("DummyData")
class DummyData(Source):
    """Tops from fillers. Constant ones are filled once, so what is written to them stays."""

    num_tops = at_least(1)

    def setup(self, *bottoms: Shape) -> None:
        param, tops = self.spec.dummy_data_param, self.top_count
        legacy = {name: getattr(param, name) for name in ("num", "channels", "height", "width")}
        if not any(legacy.values()):
            shapes = _one_for_each([shape.dim for shape in param.shape], tops, "shapes")
        elif param.shape:
            raise DefinitionError(f"both `shape` and the old {list(legacy)} are given. Keep one.")
        else:
            sizes = (_one_for_each(v, tops, f"values of {name}") for name, v in legacy.items())
            shapes = list(zip(*sizes, strict=True))
        self.shapes = [check_shape(tuple(shape)) for shape in shapes]
        self.fillers = _one_for_each(param.data_filler or [constant(0)], tops, "data_fillers")
        for index, (shape, filler) in enumerate(zip(self.shapes, self.fillers, strict=True)):
            # Random fillers run here only to be checked: Caffe draws nothing until a forward pass.
            values = torch.from_numpy(fill(shape, filler, RandomStream(0)))
            if filler.type == "constant":
                self.register_buffer(f"top{index}", values, persistent=False)

    def constant_top(self, index: int) -> Tensor | None:
        """The tensor that every pass gives as this top, if its filler is constant."""
        return self._buffers.get(f"top{index}")

    def forward(self) -> list[Tensor]:
        return [self._top(index) for index in range(self.top_count)]

    def _top(self, index: int) -> Tensor:
        shape, filler = self.shapes[index], self.fillers[index]
        if (top := self.constant_top(index)) is not None:
            return top
        if filler.type != "gaussian" or filler.sparse != -1 or not all(shape):
            return self.as_top(fill(shape, filler, self.stream))
        # Gaussian values need not be Caffe's, and torch's sampler is the fastest.
        if not (self._anchor.is_cpu or self.stream.seeded):
            return self._anchor.new_empty(shape).normal_(filler.mean, filler.std)
        values = self._memory.empty(shape, np.float32)
        parts = np.array_split(values.reshape(-1), values.size // _VALUES_FROM_ONE_SEED + 1)

        def draw(job: tuple[NDArray[Any], int]) -> None:
            generator = torch.Generator().manual_seed(job[1])
            torch.from_numpy(job[0]).normal_(filler.mean, filler.std, generator=generator)

        parallel_map(draw, list(zip(parts, self.stream.words(len(parts)).tolist(), strict=True)))
        return self.as_top(values)


@register_layer("MemoryData")
class MemoryData(Source):
    """Batches from the arrays given to `set_arrays`, in order, wrapping round at the end."""

    num_tops = 2
    # Caffe's labels are [N] until the first pass, and [N, 1, 1, 1] from then on.
    shapes_vary = True

    def setup(self, *bottoms: Shape) -> None:
        fields = ("batch_size", "channels", "height", "width")
        shape = tuple(positive(self.spec.memory_data_param, field) for field in fields)
        self.shapes = [shape, shape[:1]]
        self.arrays: tuple[NDArray[Any], ...] = ()
        self.position = 0

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Start again on N images and N labels. Arrays are not copied, so later edits show."""
        data, labels = np.asarray(data), np.asarray(labels)
        batch_size, *image = self.shapes[0]
        with located(self.place):
            if not {data.dtype.kind, labels.dtype.kind} <= set("biuf"):
                raise DataError(f"the arrays hold {data.dtype} and {labels.dtype}. Give numbers.")
            if list(data.shape[1:]) != image or not len(data) or len(data) % batch_size:
                raise DataError(
                    f"the data has shape {list(data.shape)}. Give N images of shape {image}, "
                    f"where N is a multiple of the batch size, {batch_size}."
                )
            if labels.shape[:1] != data.shape[:1] or labels.size != len(data):
                raise DataError(
                    f"the labels have shape {list(labels.shape)}. Give one for each of the "
                    f"{len(data)} images."
                )
        if self.spec.HasField("transform_param"):
            log.warning(f"{self.place}: as in Caffe, transform_param does not apply to arrays.")
        self.arrays, self.position = (data, labels.reshape(-1, 1, 1, 1)), 0

    def run_state(self) -> dict[str, Any]:
        return {"position": self.position}

    def set_run_state(self, state: dict[str, Any]) -> None:
        fits = self.arrays and state["position"] in range(0, len(self.arrays[0]), self.shapes[0][0])
        self.position = state["position"] if fits else 0

    def forward(self) -> list[Tensor]:
        if not self.arrays:
            raise DataError(
                "there is no data yet. Call this layer's set_arrays(data, labels), or in pycaffe "
                "the net's set_input_arrays."
            )
        rows = slice(self.position, self.position + self.shapes[0][0])
        self.position = rows.stop % len(self.arrays[0])
        return [self.as_top(array[rows]) for array in self.arrays]
