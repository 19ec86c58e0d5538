"""Losses, and Accuracy."""

import math

import torch
from torch import Tensor

from caffe_on_torch.errors import DataError, DefinitionError
from caffe_on_torch.layers.base import Layer, canonical_axis, register_layer
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape

# Caffe takes the log of no probability below FLT_MIN.
_LARGEST_LOSS = -math.log(torch.finfo(torch.float32).tiny)


def ignored_label(param: Message) -> int | None:
    return param.ignore_label if param.HasField("ignore_label") else None


def check_labels(scores: Shape, labels: Shape, axis: int) -> int:
    """Check that there is one label for each position, and give the number of classes."""
    axis = canonical_axis(axis, scores)
    positions = math.prod(scores[:axis] + scores[axis + 1 :])
    if math.prod(labels) != positions:
        raise DefinitionError(
            f"scores of shape {list(scores)}, with classes on axis {axis}, need {positions} "
            f"labels, but the labels have shape {list(labels)}. Labels are class numbers."
        )
    return scores[axis]


def class_indices(
    scores: Tensor, labels: Tensor, axis: int, ignored: int | None
) -> tuple[Tensor, Tensor | None]:
    """Labels as indices along `axis` of the scores, and which of them count (None for all)."""
    shape = list(scores.shape)
    classes, shape[axis] = shape[axis], 1
    indices = labels.detach().reshape(shape).long()
    valid = None if ignored is None else indices != ignored
    if valid is not None:
        indices = indices * valid
    # Reading them from a GPU would stall it; there, the kernel that uses them stops the run.
    if indices.is_cpu and indices.numel() and not torch.compiler.is_compiling():
        for label in map(int, indices.aminmax()):
            if not 0 <= label < classes:
                raise DataError(
                    f"label {label} is outside 0 to {classes - 1}, the classes of its scores. "
                    "Correct the data or num_output, or name it as the ignore_label."
                )
    return indices, valid


class Loss(Layer):
    """A scalar from predictions and their targets."""

    num_bottoms = 2
    label_bottoms = (1,)
    is_loss = True
    default_normalization = "VALID"

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.loss_param
        self.ignored = ignored_label(param)
        if param.HasField("normalization"):
            self.normalization = schema.enum_name(param, "normalization")
        elif param.HasField("normalize"):
            self.normalization = "VALID" if param.normalize else "BATCH_SIZE"
        else:
            self.normalization = self.default_normalization

    def normalise(self, terms: Tensor, valid: Tensor | None, batch_size: int) -> Tensor:
        """The sum of the valid terms, over a divisor that is never less than 1."""
        if valid is not None:
            terms = terms.where(valid, 0)
            if self.normalization == "VALID":
                return terms.sum() / valid.sum().clamp(min=1)
        divisor = {"BATCH_SIZE": batch_size, "NONE": 1}.get(self.normalization, terms.numel())
        return terms.sum() / max(divisor, 1)


@register_layer("SoftmaxWithLoss")
class SoftmaxWithLoss(Loss):
    """The cross-entropy of a softmax. A second top, if named, holds the probabilities."""

    num_tops = range(1, 3)

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        self.axis = self.spec.softmax_param.axis

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        check_labels(bottoms[0], bottoms[1], self.axis)
        return [(), bottoms[0]][: self.top_count]

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        indices, valid = class_indices(scores, labels, self.axis, self.ignored)
        log_probabilities = scores.log_softmax(self.axis)
        terms = -log_probabilities.gather(self.axis, indices)
        # The cap changes the value only: a hopeless item keeps its whole gradient.
        terms = terms.detach().clamp(max=_LARGEST_LOSS) + (terms - terms.detach())
        loss = self.normalise(terms, valid, math.prod(scores.shape[: self.axis]))
        return (loss, log_probabilities.exp()) if self.top_count == 2 else loss


@register_layer("Accuracy")
class Accuracy(Layer):
    """The share of labels among the top_k scores; ties lose. A second top has it by class."""

    num_bottoms = 2
    num_tops = range(1, 3)
    label_bottoms = (0, 1)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.accuracy_param
        self.axis, self.top_k, self.ignored = param.axis, param.top_k, ignored_label(param)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        classes = check_labels(bottoms[0], bottoms[1], self.axis)
        if self.top_k > classes:
            raise DefinitionError(f"top_k is {self.top_k}, but there are only {classes} classes.")
        return [(), (classes,)][: self.top_count]

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        scores = scores.detach()
        classes = scores.shape[self.axis]
        indices, valid = class_indices(scores, labels, self.axis, self.ignored)
        # Counting the scores that are beaten makes a NaN a miss.
        beaten = (scores < scores.gather(self.axis, indices)).sum(self.axis, keepdim=True)
        dtype = torch.promote_types(scores.dtype, torch.float32)
        counted = torch.ones_like(beaten, dtype=dtype) if valid is None else valid.to(dtype)
        hits = counted * (beaten >= classes - self.top_k)
        accuracy = hits.sum() / counted.sum().clamp(min=1)
        if self.top_count == 1:
            return accuracy
        class_hits, class_counts = (
            hits.new_zeros(classes).index_add(0, indices.flatten(), values.flatten())
            for values in (hits, counted)
        )
        return accuracy, class_hits / class_counts.clamp(min=1)
