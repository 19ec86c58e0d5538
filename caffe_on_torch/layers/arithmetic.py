"""Arithmetic without weights: on each value, across bottoms, or along axes."""

import math
from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import (
    Buffers,
    Layer,
    Reads,
    at_least,
    canonical_axis,
    register_layer,
)
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message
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


@register_layer("AbsVal")
class AbsVal(Layer):
    """y = abs(x)."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("bottom",))

    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


def _affine(x: Tensor, scale: float, shift: float) -> Tensor:
    if scale != 1:
        x = x * scale
    return x + shift if shift else x


def _log_of_base(param: Message) -> float:
    if param.base != -1 and not 0 < param.base < math.inf:
        raise DefinitionError(f"base is {param.base:g}; it must be positive, or -1 for e.")
    return 1 if param.base == -1 else math.log(param.base)


@register_layer("Power")
class Power(Layer):
    """y = (shift + scale * x) ^ power."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.power_param
        self.power, self.scale, self.shift = param.power, param.scale, param.shift
        varies = bool(self.scale and self.power)
        reads: Reads = ("bottom",) if self.power == 2 else ("bottom", "top")
        self.caffe_buffers = Buffers(
            works_in_place=True,
            spoils_diff_in_place=varies,
            backward_reads=reads if varies and self.power != 1 else (),
        )

    def gradient_differences(self, *bottoms: Shape) -> Iterator[str]:
        if self.scale and self.power > 1 and self.power != 2:
            yield "where shift + scale * x is 0, the gradient is 0. Caffe's is NaN."

    def forward(self, x: Tensor) -> Tensor:
        base = _affine(x, self.scale, self.shift) if self.scale else torch.full_like(x, self.shift)
        return base if self.power == 1 else base.pow(self.power)


@register_layer("Exp")
class Exp(Layer):
    """y = base ^ (shift + scale * x)."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("top",))

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.exp_param
        log_base = _log_of_base(param)
        self.scale, self.shift = param.scale * log_base, param.shift * log_base

    def forward(self, x: Tensor) -> Tensor:
        return _affine(x, self.scale, self.shift).exp()


@register_layer("Log")
class Log(Layer):
    """y = the logarithm to `base` of shift + scale * x."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("bottom",))

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.log_param
        if param.base == 1:
            raise DefinitionError("base is 1, which has no logarithms. Give another, or -1 for e.")
        self.scale, self.shift, self.factor = param.scale, param.shift, 1 / _log_of_base(param)

    def forward(self, x: Tensor) -> Tensor:
        return _affine(_affine(x, self.scale, self.shift).log(), self.factor, 0)


@register_layer("Reduction")
class Reduction(Layer):
    """coeff times the SUM, ASUM, SUMSQ or MEAN over all axes from `axis` on."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.reduction_param
        self.axis, self.coefficient = param.axis, param.coeff
        self.operation = schema.enum_name(param, "operation")
        if self.operation in ("ASUM", "SUMSQ"):
            self.caffe_buffers = Buffers(backward_reads=("bottom",))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [bottoms[0][: canonical_axis(self.axis, bottoms[0])]]

    def forward(self, x: Tensor) -> Tensor:
        axes = list(range(self.axis % x.ndim, x.ndim))
        if self.operation == "ASUM":
            x = x.abs()
        elif self.operation == "SUMSQ":
            x = x.square()
        return _affine(
            x.mean(axes) if self.operation == "MEAN" else x.sum(axes), self.coefficient, 0
        )
