"""From scores and offsets to a list of boxes: SSD's DetectionOutput, and Proposal."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Layer, register_layer
from caffe_on_torch.layers.forks.boxes import Array, library, on_host, round_half_away, suppress
from caffe_on_torch.layers.forks.checks import four_axes
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.stored import Shape


def _best_first(scores: Array) -> Array:
    return np.argsort(-scores, kind="stable")


def _as_top(values: Array, like: Tensor) -> Tensor:
    # Never in half precision, which cannot hold every label or pixel.
    dtype = torch.promote_types(like.dtype, torch.float32)
    return torch.from_numpy(values).to(like.device, dtype)


def _moved(boxes: Array, deltas: Array, pixel: int = 0) -> Array:
    """Boxes with their centres shifted by a share of their size, and sizes scaled by exp."""
    sizes = boxes[..., 2:] - boxes[..., :2] + pixel
    centres = boxes[..., :2] + sizes / 2 + deltas[..., :2] * sizes
    halves = sizes * library(deltas).exp(deltas[..., 2:]) / 2
    return library(deltas).concatenate([centres - halves, centres + halves], -1)


@register_layer("DetectionOutput")
class DetectionOutput(Layer):
    """A row for each detection: image, label, score, xmin, ymin, xmax, ymax."""

    # A fourth bottom is the image, which SSD only draws on.
    num_bottoms = range(3, 5)
    label_bottoms = (0, 1, 2, 3)
    shapes_vary = True

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.detection_output_param
        self.classes, self.background = param.num_classes, param.background_label_id
        self.code_type = schema.enum_name(param, "code_type")
        self.boxes_per_prior = 1 if param.share_location else self.classes
        self.uses_variance, self.clip = not param.variance_encoded_in_target, param.clip
        self.keep_top_k = param.keep_top_k
        given = param.HasField("confidence_threshold")
        self.least_score = param.confidence_threshold if given else -math.inf
        nms = schema.NonMaximumSuppressionParameter(top_k=-1)
        for name in filter(param.HasField, ("nms_threshold", "top_k")):
            setattr(nms, name, getattr(param, name))
        nms.MergeFrom(param.nms_param)
        self.top_k, self.threshold, self.eta = nms.top_k, nms.nms_threshold, nms.eta
        if not self.classes:
            raise DefinitionError("num_classes is missing or 0. Give it, background included.")
        if not (self.threshold >= 0 and 0 < self.eta <= 1):
            raise DefinitionError(
                f"nms_threshold is {self.threshold:g} and eta {self.eta:g}. The first must not be "
                "negative, and the second must be in (0, 1]."
            )
        if len(bottoms) == 4 and len(bottoms[3]) != 4:
            raise DefinitionError(
                "a fourth bottom must be the image. RefineDet's is not supported."
            )

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        loc, conf, priors = bottoms[:3]
        if len(priors) < 3 or priors[1] != 2 or math.prod(priors[2:]) % 4:
            raise DefinitionError(f"the priors have shape {list(priors)}; PriorBox gives 1, 2, 4P.")
        count = math.prod(priors[2:]) // 4
        wanted = [count * self.boxes_per_prior * 4, count * self.classes]
        if not loc or loc[:1] != conf[:1] or [math.prod(x[1:]) for x in (loc, conf)] != wanted:
            raise DefinitionError(
                f"{count} priors and {self.classes} classes need {wanted[0]} offsets and "
                f"{wanted[1]} scores for each image, but the bottoms have shapes {list(loc)} and "
                f"{list(conf)}. Check num_classes and the PriorBox layers."
            )
        return [(1, 1, 1, 7)]

    def differences(self, *bottoms: Shape) -> Iterator[str]:
        param = self.spec.detection_output_param
        if param.visualize or param.save_output_param.output_directory:
            yield "no files are written and no images shown. The detections are in the top."

    def forward(self, loc: Tensor, conf: Tensor, priors: Tensor, *image: Tensor) -> Tensor:
        anchors, variances = on_host(priors[0]).reshape(2, -1, 4)
        deltas = on_host(loc).reshape(len(loc), len(anchors), self.boxes_per_prior, 4)
        scores = on_host(conf).reshape(len(loc), len(anchors), self.classes)
        rows = [np.empty((0, 7), scores.dtype)]
        for index in range(len(loc)):
            label, prior, score = self._candidates(scores[index].T)
            if not len(score):
                continue
            offsets = deltas[index, prior, label % self.boxes_per_prior]
            with np.errstate(all="ignore"):
                boxes = self.decode(anchors[prior], variances[prior], offsets)
                kept = self._survivors(boxes, label)
            kept = kept[np.argsort(label[kept], kind="stable")]
            columns = [np.full(len(kept), index), label[kept], score[kept], boxes[kept]]
            rows.append(np.column_stack(columns))
        found = np.concatenate(rows)
        if not len(found):
            found = np.full((len(loc), 7), -1.0)
            found[:, 0] = range(len(loc))
        return _as_top(found[None, None], conf)

    def _candidates(self, scores: Array) -> tuple[Array, Array, Array]:
        """From scores by class and prior: the label, prior and score of the best, best first."""
        scores = np.ascontiguousarray(scores)
        passed = scores > self.least_score
        if 0 <= self.background < self.classes:
            passed[self.background] = False
        if self.top_k >= 0:
            for label in np.flatnonzero(np.count_nonzero(passed, axis=1) > self.top_k):
                priors = np.flatnonzero(passed[label])
                passed[label] = False
                passed[label, priors[_first(scores[label, priors], self.top_k)]] = True
        chosen = np.flatnonzero(passed)
        chosen = chosen[_best_first(scores.take(chosen))]
        return (*np.divmod(chosen, scores.shape[1]), scores.take(chosen))

    def decode(self, anchors: Array, variances: Array, offsets: Array) -> Array:
        if self.uses_variance:
            offsets = offsets * variances
        if self.code_type == "CORNER_SIZE":
            offsets = offsets * (anchors[..., [2, 3, 2, 3]] - anchors[..., [0, 1, 0, 1]])
        boxes = _moved(anchors, offsets) if self.code_type == "CENTER_SIZE" else anchors + offsets
        return boxes.clip(0, 1) if self.clip else boxes

    def _survivors(self, boxes: Array, labels: Array) -> Array:
        """The indices of the boxes that stay, best first."""
        limit = self.keep_top_k if self.keep_top_k >= 0 else len(boxes)
        thresholds = [np.float32(self.threshold)]
        while self.eta < 1 and thresholds[-1] > 0.5 and len(thresholds) < len(boxes):
            thresholds.append(thresholds[-1] * np.float32(self.eta))
        if self.keep_top_k >= 0 and len(thresholds) == 1:
            # All classes at once, which stops long before most candidates are looked at.
            return suppress(boxes, np.array(thresholds), limit, labels)
        stays = np.zeros(len(boxes), bool)
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            stays[members[suppress(boxes[members], np.array(thresholds), limit)]] = True
        return np.flatnonzero(stays)[:limit]


def _first(scores: Array, count: int) -> Array:
    """The indices of the `count` highest scores, best first; the earlier wins a tie."""
    if not 0 < count < len(scores):
        return _best_first(scores)[:count]
    near = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return near[_best_first(scores[near])[:count]]


@register_layer("Proposal")
class Proposal(Layer):
    """Faster R-CNN's regions, as rows of 0, x1, y1, x2, y2. A second top has their scores."""

    num_bottoms = 3
    num_tops = range(1, 3)
    label_bottoms = (0, 1, 2)
    shapes_vary = True

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.proposal_param
        if not (param.ratio and param.scale and min([*param.ratio, *param.scale]) > 0):
            raise DefinitionError("give at least one `ratio` and one `scale`, all positive.")
        ratios, scales = np.float32(param.ratio), np.float32(param.scale)
        widths = round_half_away(np.sqrt(param.base_size**2 / np.asarray(ratios)))
        sizes = np.column_stack([widths, round_half_away(widths * ratios)])
        halves = ((sizes[:, None] * np.reshape(scales, (-1, 1)) - 1) / 2).reshape(-1, 2)
        self.anchors = (param.base_size - 1) / 2 + np.concatenate([-halves, halves], 1)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        scores, deltas, info = bottoms
        size, count = four_axes(scores)[2:], len(self.anchors)
        wanted = [(1, 2 * count, *size), (1, 4 * count, *size)]
        if [scores, deltas] != wanted or math.prod(info) < 3:
            raise DefinitionError(
                f"the bottoms have shapes {[list(shape) for shape in bottoms]}. {count} anchors "
                f"need scores {list(wanted[0])} and offsets {list(wanted[1])} of one image, and "
                "then its height, width and scale."
            )
        return [(1, 5), (1,)][: self.top_count]

    def forward(self, scores: Tensor, deltas: Tensor, info: Tensor) -> tuple[Tensor, ...]:
        param = self.spec.proposal_param
        # Cells row by row, and in each its anchors.
        score = on_host(scores[0, len(self.anchors) :].permute(1, 2, 0)).ravel()
        offsets = on_host(deltas[0].permute(1, 2, 0)).reshape(-1, 4)
        y, x = np.indices(scores.shape[2:], offsets.dtype).reshape(2, -1, 1) * param.feat_stride
        anchors = (np.stack([x, y, x, y], -1) + self.anchors).reshape(-1, 4)
        with np.errstate(all="ignore"):
            boxes, score = self.decode(anchors, offsets, score, on_host(info).ravel())
            best = _first(score, param.pre_nms_topn)
            threshold = np.array([param.nms_thresh], np.float32)
            best = best[suppress(boxes[best], threshold, param.post_nms_topn, pixel=1)]
        tops = [np.pad(boxes[best], [(0, 0), (1, 0)]), score[best]]
        return tuple(_as_top(top, scores) for top in tops[: self.top_count])

    def decode(
        self, anchors: Array, offsets: Array, score: Array, info: Array
    ) -> tuple[Array, ...]:
        """The boxes, cut to the image, and their scores, which are 0 for those too small."""
        boxes = library(info).minimum(_moved(anchors, offsets, 1), info[[1, 0, 1, 0]] - 1).clip(0)
        least = self.spec.proposal_param.min_size * info[[min(len(info) - 1, 3), 2]]
        return boxes, score * (boxes[:, 2:] - boxes[:, :2] + 1 >= least).all(1)
