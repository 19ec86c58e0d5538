"""Layers that combine values: Eltwise."""

from functools import reduce

import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, at_least, register_layer
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.stored import Shape


@register_layer("Eltwise")
class Eltwise(Layer):
    """The weighted sum, product or maximum of bottoms of one shape."""

    num_bottoms = at_least(2)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.eltwise_param
        self.operation = schema.enum_name(param, "operation")
        self.coefficients = list(param.coeff) or [1.0] * len(bottoms)
        if len(self.coefficients) != len(bottoms):
            raise DefinitionError(
                f"there are {len(param.coeff)} coeffs for {len(bottoms)} bottoms. "
                "Give none, or one for each."
            )
        if self.operation == "PROD":
            if param.coeff:
                raise DefinitionError("coeff is for SUM, not PROD. Remove it.")
            self.caffe_buffers = Buffers(works_in_place=True, backward_reads=("bottom",))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if len(set(bottoms)) > 1:
            raise DefinitionError(
                f"the bottoms have shapes {[list(b) for b in bottoms]}; they must be equal."
            )
        return [bottoms[0]]

    def forward(self, first: Tensor, second: Tensor, *rest: Tensor) -> Tensor:
        if self.operation == "PROD":
            return reduce(torch.mul, rest, first * second)
        if self.operation == "MAX":
            # One bottom takes the whole gradient, where torch.maximum would split a tie.
            y = torch.where(first > second, first, second)
            return reduce(lambda y, x: torch.where(x > y, x, y), rest, y)
        y = first if self.coefficients[0] == 1 else first * self.coefficients[0]
        for x, coefficient in zip((second, *rest), self.coefficients[1:], strict=True):
            y = torch.add(y, x, alpha=coefficient)
        return y
