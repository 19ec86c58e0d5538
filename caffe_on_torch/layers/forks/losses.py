"""SmoothL1Loss in its several forms, the forks' SoftmaxWithLoss, and CenterLoss."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import canonical_axis, register_layer
from caffe_on_torch.layers.data import positive
from caffe_on_torch.layers.forks.variants import variant_of
from caffe_on_torch.layers.gradients import with_gradient_of
from caffe_on_torch.layers.losses import (
    Loss,
    SoftmaxWithLoss,
    check_labels,
    class_indices,
    mean_over_batch,
)
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape


class _SmoothL1(Loss):
    label_bottoms = (2, 3)
    sigma = 1.0

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        canonical_axis(0, bottoms[0])
        # Caffe compares four axes, so trailing ones do not count.
        padded = [(*shape, *[1] * (4 - len(shape))) for shape in bottoms]
        if len(set(padded)) > 1:
            raise DefinitionError(
                f"the bottoms have shapes {[list(shape) for shape in bottoms]}. They must be equal."
            )
        return [(), (padded[0][0], 1, *padded[0][2:])][: self.top_count]

    def terms(self, x: Tensor, *others: Tensor) -> Tensor:
        target, *weights = (other.reshape(x.shape) for other in others)
        gap = x - target
        if len(weights) == 1:
            # The forks leave a lone weight out of the gradient. It is nearly always 0 or 1.
            gap = with_gradient_of(gap, gap * weights[0])
        elif weights:
            gap = gap * weights[0].detach()
        terms = F.smooth_l1_loss(gap, torch.zeros_like(gap), reduction="none", beta=self.sigma**-2)
        return terms * weights[1].detach() if len(weights) == 2 else terms


@register_layer("SmoothL1Loss")
class SmoothL1Loss(_SmoothL1):
    """Quadratic near 0 and linear beyond, summed for each item. Further bottoms are weights."""

    num_bottoms = range(2, 5)

    def setup(self, *bottoms: Shape) -> None:
        self.sigma = positive(self.spec.smooth_l1_loss_param, "sigma")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if not _is_fast_rcnns(self.spec) and math.prod(bottoms[0][2:]) > 1:
            raise DefinitionError(
                "in SSD and Fast R-CNN this loss is divided by N, but in R-FCN by N * H * W, and "
                f"nothing here says which is meant for the shape {list(bottoms[0])}. Add "
                "`loss_param { normalization: BATCH_SIZE }` for the first, or FULL for the second."
            )
        return super().top_shapes(*bottoms)

    def forward(self, *bottoms: Tensor) -> Tensor:
        return mean_over_batch(self.terms(*bottoms))


def _is_fast_rcnns(spec: Message) -> bool:
    return len(spec.bottom) == 4 or spec.HasField("smooth_l1_loss_param")


def _is_rfcns(spec: Message) -> bool:
    return not _is_fast_rcnns(spec) and (spec.HasField("loss_param") or len(spec.top) == 2)


@register_layer("SmoothL1LossOHEM")
@variant_of("SmoothL1Loss", _is_rfcns)
class SmoothL1LossOHEM(_SmoothL1):
    """SmoothL1Loss, normalised as loss_param says. A second top has each position's loss."""

    num_bottoms = range(2, 4)
    num_tops = range(1, 3)

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        terms = self.terms(*bottoms)
        terms = terms.reshape(*terms.shape, *[1] * (4 - terms.ndim)).sum(1, keepdim=True)
        return (self.normalise(terms, None, len(terms)), terms.detach())[: self.top_count]


@register_layer("SoftmaxWithLossOHEM")
@variant_of("SoftmaxWithLoss", lambda x: len(x.top) == 3 or x.loss_param.weight_by_label_freqs)
class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """SoftmaxWithLoss with each position's loss as a third top, and SegNet's class weights."""

    num_tops: ClassVar[range] = range(1, 4)
    class_weights: Tensor | None

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        param = self.spec.loss_param
        weights = torch.tensor(param.class_weighting) if param.weight_by_label_freqs else None
        self.register_buffer("class_weights", weights, persistent=False)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        classes = check_labels(bottoms[0], bottoms[1], self.axis)
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise DefinitionError(
                f"there are {len(self.class_weights)} values of class_weighting for {classes} "
                "classes. Give one for each."
            )
        return [(), *bottoms][: self.top_count]

    def forward(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        indices, valid = class_indices(self, scores, labels, self.axis, self.ignored)
        terms, log_probabilities = self.terms(scores, indices)
        if self.class_weights is not None:
            terms = terms * self.class_weights[indices]
        tops = [self.normalise(terms, valid, math.prod(scores.shape[: self.axis]))]
        if self.top_count > 1:
            each = terms if valid is None else terms.where(valid, 0)
            tops += [log_probabilities.exp(), each.detach().reshape(labels.shape)]
        return tuple(tops[: self.top_count])


@register_layer("CenterLoss")
class CenterLoss(Loss):
    """Half the mean squared distance of features from the learned centre of their class."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.center_loss_param
        width = math.prod(bottoms[0][canonical_axis(param.axis, bottoms[0]) :])
        self.centres = self.add_blob((positive(param, "num_output"), width), param.center_filler)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        features, labels = bottoms
        if math.prod(features) != math.prod(labels) * self.centres.shape[1]:
            raise DefinitionError(
                f"the features have shape {list(features)} and the labels {list(labels)}. Give "
                f"one label for every {self.centres.shape[1]} features."
            )
        return [()]

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        rows = features.reshape(-1, self.centres.shape[1])
        scores = rows.new_empty(()).expand(len(rows), len(self.centres))  # only its shape is used
        indices = class_indices(self, scores, labels, 1, None)[0].flatten()
        gaps = rows - self.centres.detach()[indices]
        loss = mean_over_batch(gaps * gaps) / 2
        return _MoveCentres.apply(loss, self.centres, gaps.detach(), indices)


class _MoveCentres(torch.autograd.Function):
    """Passes the loss on. The centres' diff is the paper's own step, whatever the loss weight."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, centres: Tensor, gaps: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(centres, gaps, indices)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[Tensor | None, ...]:
        centres, gaps, indices = ctx.saved_tensors
        counts = gaps.new_ones(len(centres)).index_add_(0, indices, gaps.new_ones(len(gaps)))
        step = torch.zeros_like(centres).index_add_(0, indices, gaps / -counts[indices, None])
        return diffs[0], step, None, None
