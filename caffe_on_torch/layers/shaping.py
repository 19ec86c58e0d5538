"""Layers that move values without changing them."""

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
            self.caffe_buffers = Split.caffe_buffers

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
