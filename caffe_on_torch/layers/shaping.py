"""Layers that move values without changing them."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, at_least, canonical_axis, register_layer
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape


@register_layer("Split")
class Split(Layer):
    """Every top is the bottom; their gradients add up."""

    num_tops = at_least(1)
    caffe_buffers = Buffers(aliases=True, works_in_place=True, keeps_sign=True)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        return x if self.top_count == 1 else (x,) * self.top_count


_SAME_BUFFERS = replace(Split.caffe_buffers, shares_diff="in forward")


def axis_or_legacy(param: Message, legacy: str) -> int:
    """`axis`, or the older field that it replaced."""
    if not param.HasField(legacy):
        return param.axis
    if param.HasField("axis"):
        raise DefinitionError(f"both axis and the old {legacy} are given. Keep axis.")
    return getattr(param, legacy)


@register_layer("Concat")
class Concat(Layer):
    """Joins the bottoms along `axis`."""

    num_bottoms = at_least(1)

    def setup(self, *bottoms: Shape) -> None:
        self.axis = axis_or_legacy(self.spec.concat_param, "concat_dim")
        if len(bottoms) == 1:
            self.caffe_buffers = _SAME_BUFFERS

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, bottoms[0])
        if len({(len(b), b[:axis], b[axis + 1 :]) for b in bottoms}) > 1:
            raise DefinitionError(
                f"the bottoms have shapes {[list(b) for b in bottoms]}; they must be equal "
                f"except on axis {axis}."
            )
        return [(*bottoms[0][:axis], sum(b[axis] for b in bottoms), *bottoms[0][axis + 1 :])]

    def forward(self, *bottoms: Tensor) -> Tensor:
        return bottoms[0] if len(bottoms) == 1 else torch.cat(bottoms, self.axis)


@register_layer("Slice")
class Slice(Layer):
    """Cuts the bottom along `axis`: at each slice_point, or into equal parts."""

    num_tops = at_least(1)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.slice_param
        self.axis, self.points = axis_or_legacy(param, "slice_dim"), list(param.slice_point)
        if len(self.points) not in (0, self.top_count - 1):
            raise DefinitionError(
                f"there are {len(self.points)} slice_points for {self.top_count} tops. "
                "Give none, or one fewer than the tops."
            )
        if self.top_count == 1:
            self.caffe_buffers = _SAME_BUFFERS

    def _sizes(self, length: int) -> list[int]:
        if not self.points:
            return [length // self.top_count] * self.top_count
        return [end - start for start, end in pairwise([0, *self.points, length])]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        axis = canonical_axis(self.axis, bottom)
        sizes = self._sizes(bottom[axis])
        if sum(sizes) != bottom[axis]:
            raise DefinitionError(
                f"axis {axis} of the bottom, {list(bottom)}, does not divide into "
                f"{self.top_count} equal parts. Give slice_points."
            )
        if self.points and (min(sizes[:-1]) < 1 or sizes[-1] < 0):
            raise DefinitionError(
                f"the slice_points are {self.points}. They are positions on axis {axis} of the "
                f"bottom, {list(bottom)}, so they must increase, from 1 to at most {bottom[axis]}."
            )
        return [(*bottom[:axis], size, *bottom[axis + 1 :]) for size in sizes]

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        return x if self.top_count == 1 else x.split(self._sizes(x.shape[self.axis]), self.axis)


@register_layer("Flatten")
class Flatten(Layer):
    """Merges the axes from `axis` to `end_axis`, inclusive, into one."""

    caffe_buffers = replace(Split.caffe_buffers, shares_diff="in backward")

    def setup(self, *bottoms: Shape) -> None:
        self.axis, self.end_axis = self.spec.flatten_param.axis, self.spec.flatten_param.end_axis

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        start, end = canonical_axis(self.axis, bottom), canonical_axis(self.end_axis, bottom) + 1
        # With end_axis just before axis, Caffe merges no axes, into a new one of size 1.
        if end < start:
            raise DefinitionError(
                f"end_axis {self.end_axis} comes before axis {self.axis} in a bottom of shape "
                f"{list(bottom)}. Swap them."
            )
        return [(*bottom[:start], math.prod(bottom[start:end]), *bottom[end:])]

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.top_shapes(x.shape)[0])


@register_layer("Reshape")
class Reshape(Layer):
    """Replaces `num_axes` axes from `axis` on. A dim of 0 is copied, and one of -1 inferred."""

    caffe_buffers = _SAME_BUFFERS

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.reshape_param
        self.dims, self.axis, self.num_axes = tuple(param.shape.dim), param.axis, param.num_axes
        if self.dims.count(-1) > 1 or min(self.dims, default=0) < -1:
            raise DefinitionError(
                f"the shape is {list(self.dims)}. Only one dim may be -1, and none less."
            )

    def _target(self, bottom: Shape) -> Shape:
        """The top's shape, with any -1 still in it."""
        start = self.axis if self.axis >= 0 else len(bottom) + 1 + self.axis
        end = len(bottom) if self.num_axes == -1 else start + self.num_axes
        if not 0 <= start <= end <= len(bottom):
            raise DefinitionError(
                f"axis {self.axis} and num_axes {self.num_axes} are out of range for a bottom "
                f"of shape {list(bottom)}."
            )
        if 0 in self.dims[len(bottom) - start :]:
            raise DefinitionError(
                f"the shape {list(self.dims)} has a 0 where the bottom, {list(bottom)}, has no "
                "axis to copy. Give that size."
            )
        dims = (dim or bottom[axis] for axis, dim in enumerate(self.dims, start))
        return (*bottom[:start], *dims, *bottom[end:])

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        target, count = self._target(bottoms[0]), math.prod(bottoms[0])
        known = abs(math.prod(target))
        top = tuple(count // known if dim == -1 and known else dim for dim in target)
        if -1 in top or math.prod(top) != count:
            raise DefinitionError(
                f"the bottom, {list(bottoms[0])}, has {count} values, which do not fill the shape "
                f"{list(target)}. For a size that follows the input, give a dim of 0 or -1."
            )
        return [top]

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self._target(x.shape))


@register_layer("Crop")
class Crop(Layer):
    """Cuts the first bottom to the second's sizes, from `axis` on, starting at each offset."""

    num_bottoms = 2

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.crop_param
        self.axis = canonical_axis(param.axis, bottoms[0])
        axes, offsets = len(bottoms[0]) - self.axis, list(param.offset) or [0]
        if len(offsets) not in (1, axes):
            raise DefinitionError(
                f"there are {len(offsets)} offsets for the {axes} axes from axis {self.axis}. "
                "Give none, one, or one for each."
            )
        self.offsets = offsets * (axes // len(offsets))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        whole, wanted = (bottom[self.axis :] for bottom in bottoms)
        if not len(whole) == len(wanted) == len(self.offsets) or any(
            offset + size > length
            for offset, size, length in zip(self.offsets, wanted, whole, strict=True)
        ):
            raise DefinitionError(
                f"from axis {self.axis}, the second bottom, {list(bottoms[1])}, does not fit in "
                f"the first, {list(bottoms[0])}, at offsets {self.offsets}. Check their order."
            )
        return [(*bottoms[0][: self.axis], *wanted)]

    def forward(self, x: Tensor, reference: Tensor) -> Tensor:
        for axis, offset in enumerate(self.offsets, self.axis):
            x = x.narrow(axis, offset, reference.shape[axis])
        return x


@register_layer("Tile")
class Tile(Layer):
    """Repeats the whole of `axis`, `tiles` times."""

    def setup(self, *bottoms: Shape) -> None:
        self.axis, self.tiles = self.spec.tile_param.axis, self.spec.tile_param.tiles
        if self.tiles < 1:
            raise DefinitionError(f"tiles is {self.tiles}. Give a positive number of copies.")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        axis = canonical_axis(self.axis, bottom)
        return [(*bottom[:axis], bottom[axis] * self.tiles, *bottom[axis + 1 :])]

    def forward(self, x: Tensor) -> Tensor:
        if self.tiles <= 16:  # for a few copies, cat's backward pass is faster than repeat's
            return torch.cat([x] * self.tiles, self.axis)
        return x.repeat([self.tiles if i == self.axis % x.ndim else 1 for i in range(x.ndim)])


@register_layer("Silence")
class Silence(Layer):
    """Reads its bottoms, so that they are not outputs of the net."""

    num_bottoms = at_least(1)
    num_tops = 0

    def forward(self, *bottoms: Tensor) -> tuple[()]:
        return ()
