"""Layers that multiply by learned weights, add them or look them up."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, canonical_axis, register_layer
from caffe_on_torch.layers.fillers import constant
from caffe_on_torch.layers.gradients import with_own_gradient
from caffe_on_torch.layers.indices import in_range
from caffe_on_torch.proto.stored import Shape

_LAST_PASS_ONLY = (
    "this gradient, so iter_size and shared weights see only the last pass. Here it accumulates."
)


@register_layer("InnerProduct")
class InnerProduct(Layer):
    """y = x W' + b, with all axes from `axis` on flattened into one."""

    caffe_buffers = Buffers(backward_reads=("bottom",))

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.inner_product_param
        if not param.num_output:
            raise DefinitionError("num_output is missing or 0. Give the number of outputs.")
        self.axis, self.transpose, self.num_output = param.axis, param.transpose, param.num_output
        self.num_input = math.prod(bottoms[0][canonical_axis(self.axis, bottoms[0]) :])
        shape = (self.num_output, self.num_input)
        self.weight = self.add_blob(shape[::-1] if self.transpose else shape, param.weight_filler)
        self.bias = self.add_blob(shape[:1], param.bias_filler) if param.bias_term else None

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        axis = canonical_axis(self.axis, bottom)
        if math.prod(bottom[axis:]) != self.num_input:
            raise DefinitionError(
                f"the bottom has shape {list(bottom)}, {math.prod(bottom[axis:])} values an item, "
                f"but the weights, {list(self.weight.shape)}, need {self.num_input}. "
                "Use the input size that the net was defined with."
            )
        return [(*bottom[:axis], self.num_output)]

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return x.flatten(self.axis), self.weight.T if self.transpose else self.weight, self.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(*self.operands(x))


@register_layer("Embed")
class Embed(Layer):
    """y = W[x] + b: an InnerProduct of one-hot vectors, which are given by their index."""

    label_bottoms = (0,)
    caffe_buffers = Buffers(backward_reads=("bottom",))

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.embed_param
        self.input_dim, self.num_output = shape = (param.input_dim, param.num_output)
        if not all(shape):
            raise DefinitionError(
                f"input_dim is {self.input_dim} and num_output {self.num_output}. Give the number "
                "of indices, and the length of each one's vector."
            )
        self.weight = self.add_blob(shape, param.weight_filler)
        self.bias = self.add_blob(shape[1:], param.bias_filler) if param.bias_term else None

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [(*bottoms[0], self.num_output)]

    def forward(self, x: Tensor) -> Tensor:
        indices = x.reshape(-1).long()
        indices = in_range(
            self,
            indices,
            self.input_dim,
            lambda index: (
                f"index {index} is outside 0 to {self.input_dim - 1}. "
                "Correct the data or input_dim."
            ),
        )
        y = self.weight.index_select(0, indices).reshape(*x.shape, self.num_output)
        return y if self.bias is None else y + self.bias


@register_layer("Parameter")
class Parameter(Layer):
    """The top is a learned blob, which starts as zeros."""

    num_bottoms = 0
    caffe_buffers = Buffers(shares_diff="in forward")

    def setup(self, *bottoms: Shape) -> None:
        self.weight = self.add_blob(tuple(self.spec.parameter_param.shape.dim))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [tuple(self.weight.shape)]

    def gradient_differences(self, *bottoms: Shape) -> Iterator[str]:
        yield f"Caffe overwrites {_LAST_PASS_ONLY}"

    def forward(self) -> Tensor:
        return with_own_gradient(self.weight)


def operand_shape(bottom: Shape, axis: int, num_axes: int) -> Shape:
    """The shape of a blob that spans `num_axes` axes of `bottom`; -1 for all from `axis`."""
    start = canonical_axis(axis, bottom)
    if not -1 <= num_axes <= len(bottom) - start:
        raise DefinitionError(
            f"num_axes is {num_axes}, but the bottom, {list(bottom)}, has "
            f"{len(bottom) - start} axes from axis {axis}."
        )
    return bottom[start:] if num_axes == -1 else bottom[start : start + num_axes]


def check_operand(bottom: Shape, operand: Shape, axis: int) -> None:
    if operand and operand != bottom[canonical_axis(axis, bottom) :][: len(operand)]:
        raise DefinitionError(
            f"an operand of shape {list(operand)} does not match the bottom, {list(bottom)}, "
            f"from axis {axis}. The sizes must be equal; a size of 1 does not stretch."
        )


def align(operand: Tensor, x: Tensor, axis: int) -> Tensor:
    """Caffe lines an operand up with `axis`; torch broadcasts from the last axis."""
    eager_learning = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if eager_learning and operand.numel() == x.numel():
        operand = with_own_gradient(operand)
    if operand.ndim == 0:
        return operand
    return operand.reshape(*operand.shape, *[1] * (x.ndim - axis % x.ndim - operand.ndim))


class _Broadcasting(Layer):
    """Its blobs, and any second bottom, line up with the first bottom from `axis`."""

    num_bottoms = range(1, 3)
    caffe_buffers = Buffers(works_in_place=True)
    axis: int

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        for operand in (*bottoms[1:], *(tuple(blob.shape) for blob in self.blobs)):
            check_operand(bottoms[0], operand, self.axis)
        return [bottoms[0]]


@register_layer("Bias")
class Bias(_Broadcasting):
    """y = x + b, where b is learned or is the second bottom."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.bias_param
        self.axis = param.axis
        if len(bottoms) == 1:
            shape = operand_shape(bottoms[0], self.axis, param.num_axes)
            self.bias = self.add_blob(shape, param.filler)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return x + align(self.bias if bias is None else bias, x, self.axis)


@register_layer("Scale")
class Scale(_Broadcasting):
    """y = a * x + b, where a is learned or is the second bottom."""

    caffe_buffers = Buffers(
        works_in_place=True,
        backward_reads=("bottom",),
        copies_bottom=True,
        writes_diff="in backward",
    )

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.scale_param
        self.axis = param.axis
        learned = len(bottoms) == 1
        shape = operand_shape(bottoms[0], self.axis, param.num_axes) if learned else bottoms[1]
        filler = param.filler if param.HasField("filler") else constant(1)
        self.weight = self.add_blob(shape, filler) if learned else None
        self.bias = self.add_blob(shape, param.bias_filler) if param.bias_term else None

    def gradient_differences(self, *bottoms: Shape) -> Iterator[str]:
        if self.weight is not None and (self.weight.numel() > 1 or math.prod(bottoms[0]) == 1):
            before = bottoms[0][: canonical_axis(self.axis, bottoms[0])]
            if math.prod(before) == 1:
                yield f"at batch size 1 Caffe overwrites {_LAST_PASS_ONLY}"

    def forward(self, x: Tensor, factor: Tensor | None = None) -> Tensor:
        factor = self.weight if factor is None else factor
        assert factor is not None
        if self.bias is None:
            return x * align(factor, x, self.axis)
        return torch.addcmul(align(self.bias, x, self.axis), x, align(factor, x, self.axis))
