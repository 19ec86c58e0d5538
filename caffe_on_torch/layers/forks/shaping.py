"""Layers that only move values: Permute, ShuffleChannel, Reorg and CropCenter."""

from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Layer, register_layer
from caffe_on_torch.layers.data import positive
from caffe_on_torch.layers.forks.checks import four_axes
from caffe_on_torch.proto.stored import Shape


@register_layer("Permute")
class Permute(Layer):
    """Top axis i is bottom axis order[i]. Axes that are not listed follow."""

    def _order(self, axes: int) -> list[int]:
        return self.listed + [axis for axis in range(axes) if axis not in self.listed]

    def setup(self, *bottoms: Shape) -> None:
        self.listed: list[int] = list(self.spec.permute_param.order)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        if sorted(order := self._order(len(bottom))) != list(range(len(bottom))):
            raise DefinitionError(
                f"order is {self.listed}, for a bottom of shape {list(bottom)}. "
                "Name each axis at most once."
            )
        return [tuple(bottom[axis] for axis in order)]

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self._order(x.ndim))


@register_layer("ShuffleChannel")
class ShuffleChannel(Layer):
    """Interleaves the channels of `group` equal groups."""

    def setup(self, *bottoms: Shape) -> None:
        self.group = positive(self.spec.shuffle_channel_param, "group")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if len(bottoms[0]) < 2 or bottoms[0][1] % self.group:
            raise DefinitionError(
                f"group is {self.group}, but must divide the channels of {list(bottoms[0])}."
            )
        return [bottoms[0]]

    def forward(self, x: Tensor) -> Tensor:
        if x.is_contiguous():
            return x.unflatten(1, (self.group, -1)).transpose(1, 2).flatten(1, 2)
        # The same, keeping channels last.
        groups = x.movedim(1, -1).unflatten(-1, (self.group, -1))
        return groups.transpose(-1, -2).flatten(-2).movedim(-1, 1)


@register_layer("Reorg")
class Reorg(Layer):
    """Trades size for channels in Darknet's order, which is not that of space-to-depth."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.reorg_param
        self.stride, self.reverse = positive(param, "stride"), param.reverse

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (batch, channels, height, width), step = four_axes(bottoms[0]), self.stride
        if channels % step**2 or (not self.reverse and (height % step or width % step)):
            raise DefinitionError(
                f"the bottom has shape {list(bottoms[0])}. With stride {step}, its channels must "
                f"be a multiple of {step**2}, and unless `reverse` is set its sides of {step}."
            )
        if self.reverse:
            return [(batch, channels // step**2, height * step, width * step)]
        return [(batch, channels * step**2, height // step, width // step)]

    def forward(self, x: Tensor) -> Tensor:
        (batch, channels, height, width), step = x.shape, self.stride
        planes = channels // step**2
        if self.reverse:
            y = x.reshape(batch, step, step, planes, height, width).permute(0, 3, 4, 1, 5, 2)
        else:
            y = x.reshape(batch, planes, height, step, width, step).permute(0, 3, 5, 1, 2, 4)
        return y.reshape(self.top_shapes(x.shape)[0])


@register_layer("CropCenter")
class CropCenter(Layer):
    """Removes crop_size entries from both ends of each axis."""

    def setup(self, *bottoms: Shape) -> None:
        self.margins = list(self.spec.crop_center_param.crop_size)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        top = tuple(size - 2 * margin for size, margin in zip(bottom, self.margins, strict=False))
        if len(self.margins) != len(bottom) or min(top, default=1) < 1:
            raise DefinitionError(
                f"crop_size is {self.margins}, for a bottom of shape {list(bottom)}. "
                "Give one for each axis, less than half its size."
            )
        return [top]

    def forward(self, x: Tensor) -> Tensor:
        return x[tuple(slice(margin, -margin or None) for margin in self.margins)]
