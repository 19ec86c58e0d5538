"""Initial values of blobs. Arithmetic is in float32, so that seeded values are Caffe's bits."""

import math
from collections.abc import Callable

import numpy as np

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.limits import check_room
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Floats, Shape
from caffe_on_torch.registry import Registry
from caffe_on_torch.rng import RandomStream

FILLERS: Registry[Callable[[Shape, Message, RandomStream], Floats]] = Registry("filler type")


def constant(value: float) -> Message:
    return schema.FillerParameter(value=value)


def fill(shape: Shape, filler: Message | None, stream: RandomStream) -> Floats:
    """Values for a blob, from a FillerParameter; zeros without one."""
    filler = constant(0) if filler is None else filler
    make = FILLERS.find(filler.type)
    check_room(math.prod(shape))
    if filler.sparse != -1 and filler.type != "gaussian":
        raise DefinitionError(f"`sparse` is for the gaussian filler, not {filler.type}.")
    return make(shape, filler, stream).reshape(shape) if all(shape) else np.zeros(shape, np.float32)


@FILLERS.register("constant")
def _constant(shape: Shape, filler: Message, stream: RandomStream) -> Floats:
    # Zeros cost nothing until they are touched, and loading weights often comes next.
    if filler.value == 0 and not np.signbit(filler.value):
        return np.zeros(shape, np.float32)
    return np.full(shape, filler.value, np.float32)


@FILLERS.register("uniform")
def _uniform(shape: Shape, filler: Message, stream: RandomStream) -> Floats:
    if not 0 <= filler.max - filler.min < np.finfo(np.float32).max.item():
        raise DefinitionError(
            f"the filler's min is {filler.min:g} and its max {filler.max:g}. "
            "Give a finite range with min <= max."
        )
    return stream.uniform(math.prod(shape), filler.min, filler.max)


@FILLERS.register("gaussian")
def _gaussian(shape: Shape, filler: Message, stream: RandomStream) -> Floats:
    if not filler.std > 0:
        raise DefinitionError(f"the filler's std is {filler.std:g}; it must be positive.")
    values = stream.gaussian(math.prod(shape), filler.mean, filler.std)
    if filler.sparse != -1:
        if not 0 <= filler.sparse <= _rows(shape):
            raise DefinitionError(
                f"`sparse` is {filler.sparse}; it must be from 0 to {_rows(shape)}, "
                "the size of the blob's first axis."
            )
        values *= stream.bernoulli(len(values), filler.sparse / _rows(shape))
    return values


@FILLERS.register("xavier")
def _xavier(shape: Shape, filler: Message, stream: RandomStream) -> Floats:
    bound = float(np.sqrt(np.float32(3) / _fan(shape, filler)))
    return stream.uniform(math.prod(shape), -bound, bound)


@FILLERS.register("msra")
def _msra(shape: Shape, filler: Message, stream: RandomStream) -> Floats:
    return stream.gaussian(math.prod(shape), 0, math.sqrt(2 / _fan(shape, filler)))


@FILLERS.register("positive_unitball")
def _positive_unitball(shape: Shape, filler: Message, stream: RandomStream) -> Floats:
    rows = stream.uniform(math.prod(shape), 0, 1).reshape(_rows(shape), -1)
    # cumsum adds in Caffe's order; sum adds in pairs.
    return rows / rows.cumsum(axis=1)[:, -1:]


@FILLERS.register("bilinear")
def _bilinear(shape: Shape, filler: Message, stream: RandomStream) -> Floats:
    if len(shape) != 4 or shape[2] != shape[3]:
        raise DefinitionError(f"the bilinear filler needs square 2-D kernels, not {list(shape)}.")
    size = shape[3]
    factor = (size + 1) // 2
    ramp = 1 - abs(np.arange(size, dtype=np.float32) / factor - np.float32((size - 1) / 2 / factor))
    return np.full(shape, np.outer(ramp, ramp), np.float32)


def _rows(shape: Shape) -> int:
    return shape[0] if shape else 1


def _fan(shape: Shape, filler: Message) -> np.float32:
    """From the stored shape alone, whatever the layer's groups or transposition."""
    count = math.prod(shape)
    fan_in, fan_out = count // _rows(shape), count // _rows(shape[1:])
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return np.float32(fans[schema.enum_name(filler, "variance_norm")])
