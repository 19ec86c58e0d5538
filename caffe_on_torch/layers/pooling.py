"""Pooling and its pyramids, with Caffe's output sizes and divisors."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Layer, register_layer
from caffe_on_torch.layers.windows import per_axis
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.stored import Shape


class Windows(NamedTuple):
    """Where the pooling windows lie on a map. Pairs are (height, width)."""

    kernel: Shape
    stride: Shape
    pad: Shape
    ceil: bool = True

    def counts(self, size: Shape) -> Shape:
        """How many windows Caffe places along each axis (pooling_layer.cpp)."""
        counts = []
        for n, kernel, stride, pad in zip(size, self.kernel, self.stride, self.pad, strict=True):
            slack = 2 * pad - kernel + (stride - 1 if self.ceil else 0)
            # Only with padding does Caffe drop a last window that starts past the input.
            counts.append((n + (min(slack, pad - 1) if any(self.pad) else slack)) // stride + 1)
        return tuple(counts)

    def empty(self, size: Shape) -> Shape:
        """1 for each axis whose last window lies wholly outside the input, else 0."""
        axes = zip(size, self.counts(size), self.stride, self.pad, strict=True)
        return tuple(int((count - 1) * stride >= n + pad) for n, count, stride, pad in axes)


def pool(x: Tensor, windows: Windows, method: str, with_mask: bool = False) -> tuple[Tensor, ...]:
    """MAX or AVE pooling. The mask holds each maximum's h * W + w."""
    kernel, stride, pad, ceil = windows
    source = x
    # torch refuses a pad over half the kernel, so such a pad is made here.
    padded = 2 * pad[0] > kernel[0] or 2 * pad[1] > kernel[1]
    if padded:
        sides = [pad[1], pad[1], pad[0], pad[0]]
        source, pad = F.pad(x, sides, value=-torch.inf if method == "MAX" else 0), (0, 0)
    tops: tuple[Tensor, ...]
    if (
        method == "AVE"
        and ceil
        and torch.compiler.is_compiling()
        and not torch.compiler.is_exporting()
    ):
        # The compiler's backward pass gives a window that overhangs the wrong divisor.
        ones = source.new_ones(1, 1, *source.shape[2:])
        sums, counts = (F.avg_pool2d(z, kernel, stride, pad, ceil, True, 1) for z in (source, ones))
        tops = (sums * (F.avg_pool2d(ones, kernel, stride, pad, ceil) / counts),)
    elif method == "AVE":
        tops = (F.avg_pool2d(source, kernel, stride, pad, ceil, count_include_pad=True),)
    elif with_mask:
        y, at = F.max_pool2d(source, kernel, stride, pad, ceil_mode=ceil, return_indices=True)
        if padded:
            row, column = at // source.shape[3], at % source.shape[3]
            at = (row - windows.pad[0]) * x.shape[3] + column - windows.pad[1]
        tops = (y, at.to(y.dtype))
    else:
        tops = (F.max_pool2d(source, kernel, stride, pad, ceil_mode=ceil),)
    if padded or stride[0] > kernel[0] or stride[1] > kernel[1]:
        # Here torch may place one window more or fewer. An empty one gives 0, at index -1.
        height, width = windows.counts(x.shape[2:])
        sides = [0, width - tops[0].shape[3], 0, height - tops[0].shape[2]]
        tops = tuple(F.pad(top, sides, value=-index) for index, top in enumerate(tops))
    return tops


def pool_stochastically(x: Tensor, windows: Windows, training: bool) -> Tensor:
    """Draw each window's output in proportion to its values; in TEST, take the expectation."""
    kernel, stride = windows.kernel, windows.stride
    height, width = windows.counts(x.shape[2:])
    right = (width - 1) * stride[1] + kernel[1] - x.shape[3]
    below = (height - 1) * stride[0] + kernel[0] - x.shape[2]
    x = F.pad(x, [0, right, 0, below])
    values = x.unfold(2, kernel[0], stride[0]).unfold(3, kernel[1], stride[1]).flatten(4)
    if not training:
        total = values.sum(4)
        return torch.where(total > 0, values.square().sum(4) / total.where(total > 0, 1), 0)
    running = values.detach().cumsum(4)
    total = running[..., -1:]
    chosen = (running >= torch.rand_like(total) * total).byte().argmax(4, keepdim=True)
    return values.gather(4, chosen).squeeze(4)


def _map_size(bottom: Shape) -> Shape:
    if len(bottom) != 4:
        raise DefinitionError(f"the bottom has shape {list(bottom)}; Pooling needs N, C, H, W.")
    return tuple(bottom[2:])


@register_layer("Pooling")
class Pooling(Layer):
    """MAX, AVE or STOCHASTIC over 2-D windows. MAX may have the mask as a second top."""

    num_tops = range(1, 3)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.pooling_param
        self.method = schema.enum_name(param, "pool")
        self.is_global: bool = param.global_pooling
        self.with_mask = self.top_count == 2
        self.windows = Windows(
            per_axis(param, "kernel_size", 2, int(self.is_global)),
            per_axis(param, "stride", 2, 1),
            per_axis(param, "pad", 2, 0),
            schema.enum_name(param, "round_mode") == "CEIL" and param.ceil_mode,
        )
        kernel, stride, pad, _ = self.windows
        if self.is_global and (kernel, stride, pad) != ((1, 1), (1, 1), (0, 0)):
            raise DefinitionError(
                "global_pooling takes no kernel size, stride or pad. Remove them."
            )
        if pad[0] >= kernel[0] or pad[1] >= kernel[1]:
            raise DefinitionError(
                f"pad, {list(pad)}, must be less than the kernel, {list(kernel)}."
            )
        if self.method == "STOCHASTIC" and any(pad):
            raise DefinitionError("STOCHASTIC pooling takes no pad. Remove it.")
        if self.with_mask and self.method != "MAX":
            raise DefinitionError(f"only MAX pooling has a second top, not {self.method}.")

    def _windows(self, bottom: Shape) -> Windows:
        return Windows(_map_size(bottom), (1, 1), (0, 0)) if self.is_global else self.windows

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        counts = self._windows(bottom).counts(_map_size(bottom))
        if min(counts) < 1:
            raise DefinitionError(
                f"the bottom, {list(bottom)}, is too small for a kernel of "
                f"{list(self.windows.kernel)}. Use a larger input, or global_pooling."
            )
        return [(*bottom[:2], *counts)] * self.top_count

    def differences(self, *bottoms: Shape) -> Iterator[str]:
        if any(self._windows(bottoms[0]).empty(bottoms[0][2:])):
            yield "the last window lies outside the input. It gives 0; Caffe gives -3e38 or NaN."

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        if self.is_global and self.method == "AVE":
            return F.adaptive_avg_pool2d(x, 1)
        if self.method == "STOCHASTIC":
            return pool_stochastically(x, self._windows(x.shape), self.training)
        tops = pool(x, self._windows(x.shape), self.method, self.with_mask)
        return tops if self.with_mask else tops[0]


@register_layer("SPP")
class SPP(Layer):
    """Spatial pyramid pooling: into 1, 2 x 2, 4 x 4... bins, all flattened and joined."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.spp_param
        self.height, self.method = param.pyramid_height, schema.enum_name(param, "pool")
        if not self.height:
            raise DefinitionError("pyramid_height is missing or 0. Give the number of levels.")

    def _levels(self, bottom: Shape) -> Iterator[Windows]:
        """Equal windows over a padded map (spp_layer.cpp), unlike torch's adaptive pooling."""
        size = _map_size(bottom)
        for level in range(self.height):
            bins = 2**level
            kernel = tuple((n + bins - 1) // bins for n in size)
            pad = tuple((k * bins - n + 1) // 2 for k, n in zip(kernel, size, strict=True))
            if pad[0] >= kernel[0] or pad[1] >= kernel[1]:
                raise DefinitionError(
                    f"the bottom, {list(bottom)}, is too small for {bins} x {bins} bins. "
                    f"Use a larger input, or a pyramid_height of {level}."
                )
            if self.method == "STOCHASTIC" and any(pad):
                raise DefinitionError(
                    f"STOCHASTIC pooling takes no pad, so the sides of the bottom, {list(bottom)}, "
                    f"must be multiples of {bins}."
                )
            yield Windows(kernel, kernel, pad)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        bins = sum(math.prod(windows.counts(bottom[2:])) for windows in self._levels(bottom))
        return [(*bottom[:2], 1, 1) if self.height == 1 else (bottom[0], bottom[1] * bins)]

    def forward(self, x: Tensor) -> Tensor:
        levels = [
            pool_stochastically(x, windows, self.training)
            if self.method == "STOCHASTIC"
            else pool(x, windows, self.method)[0]
            for windows in self._levels(x.shape)
        ]
        return levels[0] if self.height == 1 else torch.cat([y.flatten(1) for y in levels], 1)
