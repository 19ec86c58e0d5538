"""SSD's Normalize, and batch normalisation with a scale and shift in the same layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, canonical_axis, register_layer
from caffe_on_torch.layers.fillers import constant
from caffe_on_torch.layers.forks.checks import check_channels
from caffe_on_torch.layers.forks.variants import has_any, variant_of
from caffe_on_torch.layers.gradients import with_gradient_of
from caffe_on_torch.layers.normalisation import safe_layout
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _filler(param: Message, field: str, value: float) -> Message:
    return getattr(param, field) if param.HasField(field) else constant(value)


@register_layer("NormalizeBBox")
@register_layer("Normalize")
class Normalize(Layer):
    """y = scale * x / its length, over an image or over the channels at each position."""

    caffe_buffers = Buffers(works_in_place=True)

    def setup(self, *bottoms: Shape) -> None:
        renamed = self.spec.HasField("normalize_bbox_param")
        param = self.spec.normalize_bbox_param if renamed else self.spec.norm_param
        self.across_spatial, self.eps = param.across_spatial, param.eps
        canonical_axis(1, bottoms[0])
        shape = () if param.channel_shared else bottoms[0][1:2]
        self.weight = self.add_blob(shape, _filler(param, "scale_filler", 1))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        canonical_axis(1, bottoms[0])
        if self.weight.ndim:
            check_channels(bottoms[0], len(self.weight))
        return [bottoms[0]]

    def _unit(self, x: Tensor) -> Tensor:
        axes = list(range(1, x.ndim if self.across_spatial else 2))
        return x * ((x * x).sum(axes, keepdim=True) + self.eps).rsqrt()

    def forward(self, x: Tensor) -> Tensor:
        scale = _by_channel(self.weight, x)
        if not (x.requires_grad and self.weight.ndim):
            return self._unit(x) * scale
        # SSD scales the gradient after the normalisation's, not before (normalize_layer.cpp).
        unit = self._unit(with_gradient_of(x * scale.detach(), x))
        return unit.detach() * scale + (unit - unit.detach())


class ScaledNorm(Layer):
    """y = weight * (x - mean) / sqrt(variance + eps) + bias, for each channel."""

    caffe_buffers = Buffers(works_in_place=True)
    eps: float
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    frozen = False

    def setup(self, *bottoms: Shape) -> None:
        self.channels = bottoms[0][canonical_axis(1, bottoms[0])]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        check_channels(bottoms[0], self.channels)
        return [bottoms[0]]

    def _fix_blobs(self, count: int, fixed: range) -> None:
        """Keep the solver off some of the `count` blobs, whatever the prototxt says."""
        while len(self.spec.param) < count:
            self.spec.param.add()
        for index in fixed:
            self.spec.param[index].lr_mult = self.spec.param[index].decay_mult = 0

    @property
    def uses_batch(self) -> bool:
        return self.training and not self.frozen

    def affine(self) -> tuple[Tensor, Tensor]:
        """With stored statistics, y = factor * x + shift. Gives both, by channel."""
        factor = (self.variance + self.eps).rsqrt()
        factor = factor if self.weight is None else factor * self.weight
        shift = -self.mean * factor
        return factor.flatten(), (shift if self.bias is None else shift + self.bias).flatten()

    def _record(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        """Take in a batch's statistics. Returns any further tops."""
        raise NotImplementedError

    def _blend(self, mean: Tensor, variance: Tensor, keep: Tensor | float) -> None:
        for stored, batch in ((self.mean, mean), (self.variance, variance)):
            stored.mul_(keep).add_(batch.reshape(stored.shape) * (1 - keep))

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        if not self.uses_batch:
            factor, shift = (_by_channel(values, x).to(x.dtype) for values in self.affine())
            return torch.addcmul(shift, x, factor)
        weight, bias = (None if b is None else b.flatten() for b in (self.weight, self.bias))
        mean, variance = self.blobs[0].new_zeros(2, self.channels)
        if (count := math.prod(x.shape) // self.channels) > 1:
            # With momentum 1 these become the batch's mean and unbiased variance.
            y = torch.batch_norm(
                safe_layout(x), weight, bias, mean, variance, True, 1, self.eps, True
            )
        else:
            y = torch.batch_norm(x - x, weight, bias, mean, variance, False, 0, self.eps, True)
            mean = x.detach().flatten()
        others = self._record(mean, variance * (1 - 1 / count))
        return (y, *others) if others else y


def _is_pspnets(spec: Message) -> bool:
    blobs = max(len(spec.param), len(spec.blobs))
    fields = ("slope_filler", "bias_filler", "momentum", "eps", "frozen", "engine")
    return blobs > 2 or has_any(spec.bn_param, *fields)


def _is_segnets(spec: Message) -> bool:
    fields = ("scale_filler", "shift_filler", "bn_mode")
    return len(spec.top) > 1 or len(spec.blobs) == 2 or has_any(spec.bn_param, *fields)


@register_layer("BN")
class BN(ScaledNorm):
    """Batch normalisation with a scale and shift: SegNet's, or PSPNet's and TSN's.

    This class is SegNet's. It stores no statistics: LEARN uses the batch's in both phases.
    """

    num_tops = range(1, 4)
    eps = 1e-9

    def setup(self, *bottoms: Shape) -> None:
        if _is_segnets(self.spec) == _is_pspnets(self.spec):
            raise DefinitionError(
                "BN is one layer in SegNet and another in PSPNet and TSN, and its fields do not "
                "say which this is. If its weights have two blobs, give bn_param only SegNet's "
                "fields, with `bn_mode: LEARN` or INFERENCE. If four, give it only the others', "
                "with `frozen: false` or true."
            )
        super().setup(*bottoms)
        param = self.spec.bn_param
        self.frozen = schema.enum_name(param, "bn_mode") == "INFERENCE"
        if self.frozen and self.top_count > 1:
            raise DefinitionError("only `bn_mode: LEARN` has the mean and variance as tops.")
        self.weight = self.add_blob((1, self.channels, 1, 1), param.scale_filler)
        self.bias = self.add_blob((1, self.channels, 1, 1), param.shift_filler)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return super().top_shapes(*bottoms) + [(1, self.channels, 1, 1)] * (self.top_count - 1)

    @property
    def uses_batch(self) -> bool:
        return not self.frozen

    def affine(self) -> tuple[Tensor, Tensor]:
        scale, shift = self.blobs
        return scale.flatten(), shift.flatten()

    def _record(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        return tuple(top.reshape(1, -1, 1, 1) for top in (mean, variance)[: self.top_count - 1])


@variant_of("BN", lambda spec: _is_pspnets(spec) and not _is_segnets(spec))
class MovingBN(ScaledNorm):
    """The BN of PSPNet and TSN. Its blobs are slope, bias, and moving mean and variance."""

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        param, shape = self.spec.bn_param, (1, self.channels, 1, 1)
        self.eps, self.momentum, self.frozen = param.eps, param.momentum, param.frozen
        self.weight = self.add_blob(shape, param.slope_filler)
        self.bias = self.add_blob(shape, param.bias_filler)
        self.mean = self.add_blob(shape, learned=False)
        self.variance = self.add_blob(shape, constant(self.frozen), learned=False)
        self._fix_blobs(4, range(0 if self.frozen else 2, 4))

    def prepare_to_load(self, shapes: Sequence[Shape]) -> None:
        """TSN's blobs have two axes and PSPNet's four. Snapshots keep the form that was loaded."""
        for shape in (1, self.channels), (1, self.channels, 1, 1):
            if list(shapes) == [shape] * 4:
                self._borrowed_shapes.update(dict.fromkeys(self._blob_names, shape))

    def _record(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        self._blend(mean, variance, self.momentum)
        return ()


_NVCAFFE_FILLERS = ("scale_filler", "bias_filler")


@variant_of("BatchNorm", lambda x: has_any(x.batch_norm_param, "scale_bias", *_NVCAFFE_FILLERS))
class NVCaffeBatchNorm(ScaledNorm):
    """Its blobs are the moving mean and variance, a 1, and perhaps a scale and a bias."""

    passes: Tensor

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        param, shape = self.spec.batch_norm_param, (self.channels,)
        self.eps, self.frozen = max(param.eps, 1e-5), param.use_global_stats
        self.fraction = param.moving_average_fraction
        self.mean = self.add_blob(shape, learned=False)
        self.variance = self.add_blob(shape, learned=False)
        self.one = self.add_blob((1,), constant(1), learned=False)
        scaled = param.scale_bias or has_any(param, *_NVCAFFE_FILLERS)
        self.weight = self.add_blob(shape, _filler(param, "scale_filler", 1)) if scaled else None
        self.bias = self.add_blob(shape, param.bias_filler) if scaled else None
        self._fix_blobs(3, range(3))
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64), persistent=False)

    def _record(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        # The first two batches replace what is stored.
        self._blend(mean, variance, (self.passes >= 2).to(self.mean.dtype) * self.fraction)
        self.passes.add_(1)
        return ()

    def run_state(self) -> dict[str, Any]:
        return {"passes": int(self.passes)}

    def set_run_state(self, state: dict[str, Any]) -> None:
        self.passes.fill_(state["passes"])
