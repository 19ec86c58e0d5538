"""Convolution, its transpose and Im2col, over any number of spatial axes."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, at_least, canonical_axis, register_layer
from caffe_on_torch.layers.windows import per_axis
from caffe_on_torch.precision import cudnn_may_round, true_float32
from caffe_on_torch.proto.stored import Shape


class _Sliding(Layer):
    """Axes before `axis` are batch, and a kernel slides over those after it."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.convolution_param
        self.axis = canonical_axis(param.axis, bottoms[0])
        axes = len(bottoms[0]) - self.axis - 1
        self.kernel = per_axis(param, "kernel_size", axes, 0)
        self.stride = per_axis(param, "stride", axes, 1)
        self.pad = per_axis(param, "pad", axes, 0)
        self.dilation = per_axis(param, "dilation", axes, 1)
        self.extent = _extent(self.kernel, self.dilation)

    def _output_size(self, size: int, extent: int, stride: int, pad: int) -> int:
        return int((size + 2 * pad - extent) / stride) + 1

    def _top_shape(self, bottom: Shape, channels: int) -> Shape:
        sizes = bottom[self.axis + 1 :]
        spatial = list(map(self._output_size, sizes, self.extent, self.stride, self.pad))
        if min(spatial, default=1) < 1:
            raise DefinitionError(
                f"the bottom, {list(bottom)}, is too small for a kernel that spans "
                f"{list(self.extent)} with pad {list(self.pad)}. Use a larger input, or change pad."
            )
        return (*bottom[: self.axis], channels, *spatial)

    def _lengthened(self, x: Tensor) -> Tensor:
        # Caffe's output size rounds toward zero, so an input that is a little too small gives
        # one output, as if it went on with zeros (conv_layer.cpp).
        sizes = zip(x.shape[x.ndim - len(self.pad) :], self.pad, self.extent, strict=True)
        short = [extent - size - 2 * pad for size, pad, extent in sizes]
        if not torch.compiler.is_exporting() and any(missing > 0 for missing in short):
            return _pad(x, [(0, max(missing, 0)) for missing in short])
        return x


@register_layer("Im2col")
class Im2col(_Sliding):
    """Lays the values under each position of a kernel out along the channel axis."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        if len(bottom) != self.axis + 1 + len(self.kernel):
            raise DefinitionError(
                f"the bottom has shape {list(bottom)}, but the kernel needs "
                f"{len(self.kernel)} axes after axis {self.axis}."
            )
        return [self._top_shape(bottom, bottom[self.axis] * math.prod(self.kernel))]

    def forward(self, x: Tensor) -> Tensor:
        if self.axis == 1 and len(self.kernel) == 2:  # torch's kernel has a faster backward pass
            columns = F.unfold(
                self._lengthened(x), self.kernel, self.dilation, self.pad, self.stride
            )
            return columns.reshape(self._top_shape(x.shape, columns.shape[1]))
        x = _pad(self._lengthened(x), [(pad, pad) for pad in self.pad])
        for done, (extent, stride, step) in enumerate(
            zip(self.extent, self.stride, self.dilation, strict=True)
        ):
            axis = self.axis + 1 + done
            x = x.unfold(axis, extent, stride)[..., ::step].movedim(-1, self.axis + 1)
            x = x.flatten(self.axis, self.axis + 1)
        return x


class _Filtering(_Sliding):
    """Each bottom gives one top, through the same weights."""

    num_bottoms = num_tops = at_least(1)
    caffe_buffers = Buffers(backward_reads=("bottom",))
    transposed: ClassVar[bool] = False

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        param = self.spec.convolution_param
        self.channels = bottoms[0][self.axis]
        self.num_output, self.group = param.num_output, param.group
        if not self.num_output:
            raise DefinitionError("num_output is missing or 0. Give the number of filters.")
        if not self.group or self.channels % self.group or self.num_output % self.group:
            raise DefinitionError(
                f"group is {self.group}, but must divide both the bottom's {self.channels} "
                f"channels and num_output, {self.num_output}."
            )
        rows, columns = self.num_output, self.channels
        if self.transposed:
            rows, columns = columns, rows
        self.weight = self.add_blob(
            (rows, columns // self.group, *self.kernel), param.weight_filler
        )
        self.bias = (
            self.add_blob((self.num_output,), param.bias_filler) if param.bias_term else None
        )

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        bottom = bottoms[0]
        if len(bottoms) != self.top_count or len(set(bottoms)) > 1:
            raise DefinitionError(
                f"the bottoms have shapes {[list(b) for b in bottoms]}. They must be equal, "
                "with one top for each."
            )
        if len(bottom) != self.axis + 1 + len(self.kernel) or bottom[self.axis] != self.channels:
            raise DefinitionError(
                f"the bottom has shape {list(bottom)}, but the weights, {list(self.weight.shape)}, "
                f"need {self.channels} channels on axis {self.axis} and {len(self.kernel)} "
                "axes after it."
            )
        return [self._top_shape(bottom, self.num_output)] * len(bottoms)

    def forward(self, *bottoms: Tensor) -> Tensor | tuple[Tensor, ...]:
        tops = tuple(self.convolve(x, self.weight, self.bias) for x in bottoms)
        return tops[0] if len(tops) == 1 else tops

    def trips_onednn(self, x: Tensor) -> bool:
        """Whether oneDNN has a bug for this geometry in channels_last."""
        width, stride, pad = x.shape[3], self.stride[1], self.pad[1]
        # A crash, when windows step over the whole row.
        misses_the_map = pad > 0 and width < stride
        # Wrong values, when a single channel gives a single column.
        slack = width + 2 * pad - self.extent[1]
        is_one_column = self.channels == 1 and stride > max(slack, 1)
        # With AVX2, the weights' gradient overruns a buffer.
        samples_few_channels = self.kernel == (1, 1) != self.stride and self.channels < 8
        return misses_the_map or is_one_column or samples_few_channels

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        batch = x.shape[: self.axis]
        if self.axis != 1:
            x = x.reshape(math.prod(batch), *x.shape[self.axis :])
        geometry = (self.stride, self.pad, self.dilation, self.group)
        if self.transposed:
            y = _deconvolve(x, weight, bias, *geometry)
        else:
            is_eager = not (torch.compiler.is_compiling() or torch._C._is_tracing())
            if is_eager and x.is_cpu and x.ndim == 4 and self.trips_onednn(x):
                # torch takes the layout of either operand.
                x, weight = (z.clone(memory_format=torch.contiguous_format) for z in (x, weight))
            y = _convolve(self._lengthened(x), weight, bias, *geometry)
        return y if self.axis == 1 else y.reshape(*batch, *y.shape[1:])


@register_layer("Convolution")
class Convolution(_Filtering):
    """Learned filters over any number of spatial axes. Each bottom gives one top."""


@register_layer("Deconvolution")
class Deconvolution(_Filtering):
    """The transpose of a Convolution with the same options, which enlarges maps."""

    transposed = True

    def _output_size(self, size: int, extent: int, stride: int, pad: int) -> int:
        return stride * (size - 1) + extent - 2 * pad


def _extent(kernel: Shape, dilation: Shape) -> Shape:
    return tuple(step * (size - 1) + 1 for size, step in zip(kernel, dilation, strict=True))


def _pad(x: Tensor, pads: list[tuple[int, int]]) -> Tensor:
    return F.pad(x, [amount for pair in reversed(pads) for amount in pair])


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    pad: Shape,
    dilation: Shape,
    group: int,
) -> Tensor:
    """torch has kernels for one to three spatial axes; other counts are reduced to those."""
    if not stride:
        return _convolve(x[..., None], weight[..., None], bias, (1,), (0,), (1,), group)[..., 0]
    if len(stride) > 3:
        x = _pad(x, [(pad[0], pad[0])] + [(0, 0)] * (len(pad) - 1))
        (extent,) = _extent(weight.shape[2:3], dilation[:1])
        # Fold the first spatial axis into the batch, and its kernel axis into the channels.
        windows = x.unfold(2, extent, stride[0])[..., :: dilation[0]].movedim(-1, 2).movedim(3, 1)
        folded = windows.flatten(2, 3).flatten(0, 1)
        y = _convolve(folded, weight.flatten(1, 2), bias, stride[1:], pad[1:], dilation[1:], group)
        return y.unflatten(0, windows.shape[:2]).movedim(1, 2)
    if _would_round(x):
        options = (stride, pad, dilation, False, (0,) * len(pad), group)
        return _Float32Convolution.apply(x, weight, bias, options)
    return (F.conv1d, F.conv2d, F.conv3d)[len(stride) - 1](
        x, weight, bias, stride, pad, dilation, group
    )


def _deconvolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    pad: Shape,
    dilation: Shape,
    group: int,
) -> Tensor:
    if not 1 <= len(stride) <= 3:
        # The same as a convolution, with mirrored kernels, of the input spread out by zeros.
        sizes = [step * (size - 1) + 1 for size, step in zip(x.shape[2:], stride, strict=True)]
        spread = x.new_zeros(*x.shape[:2], *sizes)
        spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
        extent = _extent(weight.shape[2:], dilation)
        spread = _pad(spread, [(e - 1 - p,) * 2 for e, p in zip(extent, pad, strict=True)])
        weight = weight.unflatten(0, (group, -1)).transpose(1, 2).flatten(0, 1)
        weight = weight.flip(list(range(2, weight.ndim)))
        return _convolve(spread, weight, bias, (1,) * len(pad), (0,) * len(pad), dilation, group)
    if _would_round(x):
        options = (stride, pad, dilation, True, (0,) * len(pad), group)
        return _Float32Convolution.apply(x, weight, bias, options)
    return (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(stride) - 1](
        x, weight, bias, stride, pad, 0, group, dilation
    )


def _would_round(x: Tensor) -> bool:
    if not x.is_cuda or torch.compiler.is_compiling():
        return False
    return x.dtype == torch.float32 and cudnn_may_round() and not torch.is_autocast_enabled()


class _Float32Convolution(torch.autograd.Function):
    """Keeps TF32 out of the backward pass too, which runs later, in the caller's own code."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor:
        with true_float32():
            return torch.convolution(x, weight, bias, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, weight, _, ctx.options = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        with true_float32():
            gradients = torch.ops.aten.convolution_backward(
                dy[0], x, weight, dy[0].shape[1:2], *ctx.options, ctx.needs_input_grad[:3]
            )
        return (*gradients, None)
