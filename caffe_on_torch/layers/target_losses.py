"""Losses that compare two bottoms value by value."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import register_layer
from caffe_on_torch.layers.gradients import with_gradient_of
from caffe_on_torch.layers.losses import Loss, as_rows, mean_over_batch
from caffe_on_torch.proto.stored import Shape


class _Paired(Loss):
    """The first two bottoms need only the same counts; nothing is broadcast."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        first, second = bottoms[:2]
        if not first or first[:1] != second[:1] or math.prod(first) != math.prod(second):
            raise DefinitionError(
                f"the bottoms have shapes {list(first)} and {list(second)}. They need the same "
                "batch size, and the same number of values an item."
            )
        return [()]


@register_layer("EuclideanLoss")
class EuclideanLoss(_Paired):
    """Half the squared distance between the bottoms, averaged over the batch."""

    label_bottoms = ()

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        total = F.mse_loss(first, second.reshape(first.shape), reduction="sum")
        return total / (2 * max(first.shape[0], 1))


@register_layer("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(_Paired):
    """The cross-entropy of sigmoid(x) with targets in [0, 1], by default over the batch size."""

    default_normalization = "BATCH_SIZE"

    def forward(self, scores: Tensor, targets: Tensor) -> Tensor:
        targets = targets.detach().reshape(scores.shape)
        terms = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        valid = None if self.ignored is None else targets.trunc() != self.ignored
        return self.normalise(terms, valid, scores.shape[0])


@register_layer("ContrastiveLoss")
class ContrastiveLoss(_Paired):
    """Pulls pairs labelled 1 together, and pushes those labelled 0 a margin apart."""

    num_bottoms = 3
    label_bottoms = (2,)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.contrastive_loss_param
        self.margin, self.legacy = param.margin, param.legacy_version

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if bottoms[0][:1] != (math.prod(bottoms[2]),):
            raise DefinitionError(
                f"the third bottom has shape {list(bottoms[2])}, but must hold one label for each "
                f"item of the first, {list(bottoms[0])}."
            )
        return super().top_shapes(*bottoms)

    def forward(self, first: Tensor, second: Tensor, similar: Tensor) -> Tensor:
        difference = as_rows(first) - as_rows(second)
        squared = (difference * difference).sum(1)
        if self.legacy:
            apart = (self.margin - squared).relu()
        else:
            distance = squared.detach().sqrt()
            short = (self.margin - distance).relu()
            # The 1e-4 keeps the gradient of an equal pair finite (contrastive_loss_layer.cpp).
            apart = with_gradient_of(squared * -short / (distance + 1e-4), short * short)
        return mean_over_batch(torch.where(similar.reshape(-1).trunc() != 0, squared, apart)) / 2
