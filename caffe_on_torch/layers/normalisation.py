"""LRN, BatchNorm and MVN."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, register_layer
from caffe_on_torch.layers.gradients import with_gradient_of
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.stored import Shape


@register_layer("LRN")
class LRN(Layer):
    """y = x * (k + alpha * mean of the neighbours' squares) ^ -beta."""

    caffe_buffers = Buffers(backward_reads=("bottom", "top"), writes_diff="in backward")

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.lrn_param
        self.size, self.alpha, self.beta = param.local_size, param.alpha, param.beta
        self.across_channels = schema.enum_name(param, "norm_region") == "ACROSS_CHANNELS"
        # Within a channel Caffe ignores k (lrn_layer.cpp), and trained models depend on that.
        self.k = param.k if self.across_channels else 1.0
        if self.size % 2 == 0:
            raise DefinitionError(f"local_size is {self.size}; it must be odd.")
        if abs(self.beta) > 1e30:
            raise DefinitionError(f"beta is {self.beta:g}, which overflows. It is usually 0.75.")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if len(bottoms[0]) != 4:
            raise DefinitionError(f"the bottom has shape {list(bottoms[0])}; LRN needs N, C, H, W.")
        return [bottoms[0]]

    def forward(self, x: Tensor) -> Tensor:
        half = self.size // 2
        if self.across_channels:
            squares = x.square().flatten(2)[:, None]
            mean = F.avg_pool2d(squares, (self.size, 1), 1, (half, 0)).reshape(x.shape)
        else:
            mean = F.avg_pool2d(x.square(), self.size, 1, half)
        return x * (self.k + self.alpha * mean).pow(-self.beta)


def safe_layout(x: Tensor) -> Tensor:
    """`x` in a layout for which the backward pass of torch.batch_norm is right on the CPU.

    An axis of size 1 can have any stride, and torch then takes a channels_last bottom or diff for
    a contiguous one. It makes no such mistake when the bottom is plainly channels_last.
    """
    at_risk = x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if at_risk and x.ndim in (4, 5) and 1 in x.shape:
        return x.to(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)
    return x


@register_layer("BatchNorm")
class BatchNorm(Layer):
    """y = (x - mean) / sqrt(variance + eps) over axis 1, with no learned scale or shift.

    The blobs are decaying sums, not averages: of the means, of the variances, and of 1.
    """

    caffe_buffers = Buffers(works_in_place=True, writes_diff="in backward")

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.batch_norm_param
        self.eps, self.decay = param.eps, param.moving_average_fraction
        given = param.HasField("use_global_stats")
        self.use_global_stats: bool | None = param.use_global_stats if given else None
        self.channels = bottoms[0][1] if len(bottoms[0]) > 1 else 1
        self.mean_sum = self.add_blob((self.channels,), learned=False)
        self.variance_sum = self.add_blob((self.channels,), learned=False)
        self.total_weight = self.add_blob((1,), learned=False)
        if any(spec.lr_mult for spec in self.spec.param):
            raise DefinitionError(
                "BatchNorm's blobs are statistics and cannot be learned. Remove its `param` "
                "blocks; a Scale layer after it learns a scale and shift."
            )
        while len(self.spec.param) < 3:
            self.spec.param.add(lr_mult=0)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if bottoms[0][1:2] != (self.channels,):
            raise DefinitionError(
                f"the bottom has shape {list(bottoms[0])}; this layer needs a batch axis and "
                f"then {self.channels} channels."
            )
        return [bottoms[0]]

    @property
    def uses_batch(self) -> bool:
        return self.training if self.use_global_stats is None else not self.use_global_stats

    def statistics(self) -> tuple[Tensor, Tensor]:
        """The stored mean and variance; zeros before any training."""
        factor = self.total_weight.reciprocal().nan_to_num(torch.nan, 0, 0)
        return self.mean_sum * factor, self.variance_sum * factor

    def affine(self) -> tuple[Tensor, Tensor]:
        """With stored statistics, y = factor * x + shift. Gives both, by channel."""
        mean, variance = self.statistics()
        factor = torch.rsqrt(variance + self.eps)
        return factor, -mean * factor

    def forward(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """`weight` and `bias` let a following Scale layer run in the same kernel."""
        x = safe_layout(x)
        if not self.uses_batch:
            return torch.batch_norm(x, weight, bias, *self.statistics(), False, 0, self.eps, True)
        if not math.prod(x.shape):
            return x.clone()  # an empty batch, as Filter can give, has no statistics
        mean, variance = self.mean_sum.new_zeros(2, self.channels)
        if math.prod(x.shape) > self.channels:
            # With momentum 1 these become the batch's mean and unbiased variance.
            y = torch.batch_norm(x, weight, bias, mean, variance, True, 1, self.eps, True)
        else:
            # A lone value is its own mean, and has no unbiased variance.
            y = torch.batch_norm(x - x, weight, bias, mean, variance, False, 0, self.eps, True)
            mean = x.detach().flatten().to(mean.dtype)
        sums = self.blobs
        torch._foreach_mul_(sums, self.decay)
        torch._foreach_add_(sums[:2], [mean, variance])
        sums[2].add_(1)
        return y


@register_layer("MVN")
class MVN(Layer):
    """y = (x - mean) / (std + eps) over each channel of an item, or over the whole item."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.mvn_param
        self.eps, self.normalize_variance = param.eps, param.normalize_variance
        self.first_axis = 1 if param.across_channels else 2
        self.caffe_buffers = Buffers(
            works_in_place=True,
            spoils_diff_in_place=self.normalize_variance,
            backward_reads=("top",) if self.normalize_variance else (),
            writes_diff="in backward",
        )

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [(*bottoms[0], *[1] * (4 - len(bottoms[0])))]

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(self.top_shapes(x.shape)[0])
        axes = list(range(self.first_axis, x.ndim))
        centred = x - x.mean(axes, keepdim=True)
        if not self.normalize_variance:
            return centred
        variance = (centred * centred).mean(axes, keepdim=True)
        divisor = variance.detach().sqrt() + self.eps
        # Caffe differentiates as if eps were under the root (mvn_layer.cpp). That keeps the
        # gradient of a constant map finite.
        return centred * with_gradient_of(variance / (2 * divisor), divisor).reciprocal()
