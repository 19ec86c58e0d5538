"""Layers that pick values or items: ArgMax, Filter and BatchReindex."""

import math

import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Layer, at_least, canonical_axis, register_layer
from caffe_on_torch.layers.indices import in_range
from caffe_on_torch.proto.stored import Shape


def _largest(x: Tensor, count: int, axis: int) -> tuple[Tensor, Tensor]:
    """Values and indices. Of equal values, Caffe puts the last first."""
    length = x.shape[axis]
    if count == 1:
        values, indices = x.flip(axis).max(axis, keepdim=True)
        return values, length - 1 - indices
    if x.is_cpu and not torch.compiler.is_compiling():
        # Far faster than sorting, but it leaves ties in any order.
        values, indices = x.topk(min(count + 1, length), axis)
        if (values.diff(dim=axis) < 0).all():
            return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)
    ascending = x.sort(dim=axis, stable=True)
    values, indices = (each.narrow(axis, length - count, count).flip(axis) for each in ascending)
    return values, indices


@register_layer("ArgMax")
class ArgMax(Layer):
    """The indices, values or both of the top_k largest, in each item or along `axis`."""

    label_bottoms = (0,)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.argmax_param
        self.top_k, self.with_values = param.top_k, param.out_max_val
        self.axis: int | None = param.axis if param.HasField("axis") else None

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        axis = canonical_axis(self.axis or 0, bottom)
        if self.axis is None:
            candidates = math.prod(bottom[1:])
            top = (bottom[0], 1 + self.with_values, self.top_k, *[1] * (len(bottom) - 3))
        else:
            candidates, top = bottom[axis], (*bottom[:axis], self.top_k, *bottom[axis + 1 :])
        if not 1 <= self.top_k <= candidates:
            raise DefinitionError(
                f"top_k is {self.top_k}; with a bottom of shape {list(bottom)} it must be from 1 "
                f"to {candidates}."
            )
        return [top]

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)  # a half cannot hold every index
        if self.axis is not None:
            values, indices = _largest(x.detach(), self.top_k, self.axis)
            return values if self.with_values else indices.to(dtype)
        rows = x.detach().reshape(x.shape[0], 1, math.prod(x.shape[1:]))
        values, indices = _largest(rows, self.top_k, 2)
        y = torch.cat([indices.to(dtype), values], 1) if self.with_values else indices.to(dtype)
        return y.reshape(*y.shape, *[1] * (x.ndim - 3))


@register_layer("Filter")
class Filter(Layer):
    """Keeps the items of each bottom for which the last bottom is not 0."""

    num_bottoms = at_least(2)
    num_tops = at_least(1)
    shapes_vary = True

    def setup(self, *bottoms: Shape) -> None:
        self.label_bottoms = (len(bottoms) - 1,)
        if self.top_count != len(bottoms) - 1:
            raise DefinitionError(
                f"there are {self.top_count} tops for {len(bottoms)} bottoms. Give one top for "
                "each bottom but the last, which is the selector."
            )

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        *filtered, selector = bottoms
        if any(bottom[:1] != (math.prod(selector),) for bottom in bottoms):
            raise DefinitionError(
                f"the bottoms have shapes {[list(b) for b in bottoms]}. They need one batch size, "
                "and the last, the selector, one value an item."
            )
        return filtered

    def forward(self, *bottoms: Tensor) -> Tensor | tuple[Tensor, ...]:
        kept = bottoms[-1].reshape(-1).nonzero()[:, 0]
        tops = tuple(x.index_select(0, kept) for x in bottoms[:-1])
        return tops[0] if len(tops) == 1 else tops


@register_layer("BatchReindex")
class BatchReindex(Layer):
    """The items of the first bottom that the second one lists, in that order."""

    num_bottoms = 2
    label_bottoms = (1,)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        items, indices = bottoms
        if not items or len(indices) != 1:
            raise DefinitionError(
                f"the bottoms have shapes {[list(b) for b in bottoms]}. The first needs a batch "
                "axis, and the second, the indices, exactly one axis."
            )
        return [(*indices, *items[1:])]

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        count = x.shape[0]
        indices = in_range(
            self,
            indices.long(),
            count,
            lambda index: (
                f"index {index} is outside 0 to {count - 1}, the items of the first bottom."
            ),
        )
        return x.index_select(0, indices)
