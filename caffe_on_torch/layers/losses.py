"""What all losses share, the losses on class labels, and Accuracy."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, canonical_axis, register_layer
from caffe_on_torch.layers.gradients import with_gradient_of
from caffe_on_torch.layers.indices import in_range
from caffe_on_torch.proto import binary, schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape

# Caffe takes the log of no probability below FLT_MIN.
_LARGEST_LOSS = -math.log(torch.finfo(torch.float32).tiny)
# The same limit in InfogainLoss and MultinomialLogisticLoss.
_LEAST_PROBABILITY = 1e-20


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
    layer: Layer, scores: Tensor, labels: Tensor, axis: int, ignored: int | None
) -> tuple[Tensor, Tensor | None]:
    """Labels as indices along `axis` of the scores, and which of them count (None for all)."""
    shape = list(scores.shape)
    classes, shape[axis] = shape[axis], 1
    indices = labels.detach().reshape(shape).long()
    valid = None if ignored is None else indices != ignored
    if valid is not None:
        indices = indices * valid
    indices = in_range(
        layer,
        indices,
        classes,
        lambda label: (
            f"label {label} is outside 0 to {classes - 1}, the classes of its scores. "
            "Correct the data or num_output, or name it as the ignore_label."
        ),
    )
    return indices, valid


class Loss(Layer):
    """A scalar from predictions and their targets."""

    num_bottoms: ClassVar[int | range] = 2
    label_bottoms: tuple[int, ...] = (1,)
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
        fixed = self.spec.loss_param.pre_fixed_normalizer
        divisors = {"BATCH_SIZE": batch_size, "NONE": 1, "PRE_FIXED": fixed}
        return terms.sum() / max(divisors.get(self.normalization, terms.numel()), 1)


def mean_over_batch(terms: Tensor) -> Tensor:
    """For the losses that ignore loss_param: the sum, over the size of the first axis."""
    return terms.sum() / max(terms.shape[0], 1)


def as_rows(x: Tensor) -> Tensor:
    """One row for each item of the batch."""
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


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

    def terms(self, scores: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's loss, and the logs of all probabilities."""
        log_probabilities = scores.log_softmax(self.axis)
        terms = -log_probabilities.gather(self.axis, indices)
        # The cap changes the value only: a hopeless item keeps its whole gradient.
        return with_gradient_of(terms, terms.clamp(max=_LARGEST_LOSS)), log_probabilities

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor | tuple[Tensor, ...]:
        indices, valid = class_indices(self, scores, labels, self.axis, self.ignored)
        terms, log_probabilities = self.terms(scores, indices)
        loss = self.normalise(terms, valid, math.prod(scores.shape[: self.axis]))
        return (loss, log_probabilities.exp()) if self.top_count == 2 else loss


@register_layer("InfogainLoss")
class InfogainLoss(Loss):
    """The sum of -H[label] * log softmax(x). The matrix H is a third bottom, or in `source`."""

    num_bottoms = range(2, 4)
    num_tops = range(1, 3)
    label_bottoms = (1, 2)
    matrix: Tensor

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        param = self.spec.infogain_loss_param
        self.axis = param.axis
        if len(bottoms) == 2:
            if not param.source:
                raise DefinitionError("there is no matrix H. Give `source`, or a third bottom.")
            matrix = torch.tensor(binary.read_blob(param.source).data)
            self.register_buffer("matrix", matrix, persistent=False)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        classes = check_labels(bottoms[0], bottoms[1], self.axis)
        matrix = bottoms[2] if len(bottoms) == 3 else self.matrix.shape
        if math.prod(matrix) != classes**2:
            raise DefinitionError(
                f"the matrix H has shape {list(matrix)}, but {classes} classes need "
                f"{classes} x {classes} values."
            )
        return [(), bottoms[0]][: self.top_count]

    def forward(
        self, scores: Tensor, labels: Tensor, matrix: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        classes = scores.shape[self.axis]
        matrix = (self.matrix if matrix is None else matrix.detach()).reshape(classes, classes)
        indices, valid = class_indices(self, scores, labels, self.axis, self.ignored)
        logs = scores.log_softmax(self.axis)
        capped = with_gradient_of(logs, logs.clamp(min=math.log(_LEAST_PROBABILITY)))
        gains = F.embedding(indices.squeeze(self.axis), matrix).movedim(-1, self.axis)
        terms = -(capped * gains).sum(self.axis, keepdim=True)
        loss = self.normalise(terms, valid, math.prod(scores.shape[: self.axis]))
        return (loss, logs.exp()) if self.top_count == 2 else loss


class _OneLabelAnItem(Loss):
    """All the values of an item are its classes."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        canonical_axis(0, bottoms[0])
        check_labels((bottoms[0][0], math.prod(bottoms[0][1:])), bottoms[1], 1)
        return [()]


@register_layer("MultinomialLogisticLoss")
class MultinomialLogisticLoss(_OneLabelAnItem):
    """The mean of -log x[label], where x holds probabilities."""

    caffe_buffers = Buffers(backward_reads=("bottom",))

    def forward(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        rows = as_rows(probabilities)
        chosen = rows.gather(1, class_indices(self, rows, labels, 1, None)[0])
        floored = with_gradient_of(chosen, chosen.clamp(min=_LEAST_PROBABILITY))
        return mean_over_batch(-floored.log())


@register_layer("HingeLoss")
class HingeLoss(_OneLabelAnItem):
    """One against all: max(0, 1 - t x), or its square, with t = 1 at the label and else -1."""

    caffe_buffers = Buffers(writes_diff="in forward")

    def setup(self, *bottoms: Shape) -> None:
        self.squared = schema.enum_name(self.spec.hinge_loss_param, "norm") == "L2"

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        rows = as_rows(scores)
        signs = torch.ones_like(rows).scatter(1, class_indices(self, rows, labels, 1, None)[0], -1)
        margins = (rows * signs + 1).relu()
        return mean_over_batch(margins * margins if self.squared else margins)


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
        indices, valid = class_indices(self, scores, labels, self.axis, self.ignored)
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
