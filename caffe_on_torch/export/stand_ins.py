"""What is traced in place of a layer's `forward`, for the few layers where that will not do.

Some are one standard operator, which other runtimes know by name. The detectors share their
arithmetic with the layers, and choose among boxes with masks where the layers loop on the host.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from caffe_on_torch.export import primitives
from caffe_on_torch.export.symbols import NotExportable, Size, record, weight
from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.activations import Dropout
from caffe_on_torch.layers.forks.detection import DetectionOutput, Proposal
from caffe_on_torch.layers.forks.normalisation import BN, MovingBN, NVCaffeBatchNorm
from caffe_on_torch.layers.forks.regions import PSROIPooling, ROIPooling
from caffe_on_torch.layers.normalisation import LRN, BatchNorm
from caffe_on_torch.layers.pooling import Pooling
from caffe_on_torch.layers.recurrent import LSTM, RNN
from caffe_on_torch.layers.shaping import Flatten

_ALL = 2**31 - 1
# Each takes the layer, whose blobs are symbols, and the bottoms.
STAND_INS: dict[type[Layer], Callable[..., Any]] = {}


def _for(*kinds: type[Layer]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        STAND_INS.update(dict.fromkeys(kinds, function))
        return function

    return add


def _call(primitive: Callable[..., Any], *args: Any) -> Any:
    return record(primitive.__name__, primitive, *args)


def _best_first(scores: Any, count: int) -> Any:
    results = _call(primitives.best_first, scores, count)
    for result in results:
        # A smaller image than the examples may have fewer than `count` candidates.
        result.ragged |= isinstance(scores.shape[-1], Size)
    return results


@_for(Flatten)
def _flatten(layer: Any, x: Any) -> Any:
    merges = layer.axis % x.ndim <= layer.end_axis % x.ndim
    return x.flatten(layer.axis, layer.end_axis) if merges else layer.forward(x)


@_for(LRN)
def _lrn(layer: Any, x: Any) -> Any:
    if layer.across_channels and layer.alpha > 0 and layer.beta > 0:  # all that runtimes accept
        return F.local_response_norm(x, layer.size, layer.alpha, layer.beta, layer.k)
    return layer.forward(x)


@_for(Dropout)
def _dropout(layer: Any, x: Any) -> Any:
    return F.dropout(x, layer.ratio, layer.training)


@_for(Pooling)
def _pooling(layer: Any, x: Any) -> Any:
    if layer.is_global and layer.method == "MAX" and not layer.with_mask:
        return F.adaptive_max_pool2d(x, 1)
    return layer.forward(x)


def _vector(name: str, blob: Any) -> Any:
    """A blob as torch's normalisation keeps it."""
    if blob is None:
        return None
    tensor = blob.examples[0]
    if isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
        return weight(name, nn.Parameter(tensor.flatten(), tensor.requires_grad))
    return weight(name, tensor if tensor.ndim == 1 else tensor.flatten())


def _normalise(x: Any, blobs: list[Any], training: Any, keep: float, eps: float) -> Any:
    names = ("running_mean", "running_var", "weight", "bias")
    mean, variance, scale, bias = map(_vector, names, blobs)
    if training is True:  # unlike F.batch_norm, this takes a batch of one value
        return torch.batch_norm(x, scale, bias, None, None, True, 0, eps, False)
    args = (x, mean, variance, scale, bias, training, round(1 - keep, 6), eps)
    return record("F.batch_norm", F.batch_norm, *args)


@_for(BatchNorm)
def _batch_norm(layer: Any, x: Any) -> Any:
    training = layer.training if layer.use_global_stats is None else not layer.use_global_stats
    return _normalise(x, [*layer.statistics(), None, None], training, layer.decay, layer.eps)


@_for(MovingBN, NVCaffeBatchNorm)
def _moving_norm(layer: Any, x: Any) -> Any:
    blobs = [layer.mean, layer.variance, layer.weight, layer.bias]
    keep = layer.momentum if isinstance(layer, MovingBN) else layer.fraction
    return _normalise(x, blobs, False if layer.frozen else layer.training, keep, layer.eps)


@_for(BN)
def _segnet_norm(layer: Any, x: Any) -> Any:
    if layer.frozen:
        return layer.forward(x)
    if layer.top_count > 1:
        raise NotExportable("its further tops are for computing statistics. Remove them.")
    return _normalise(x, [None, None, layer.weight, layer.bias], True, 1, layer.eps)


@_for(RNN, LSTM)
def _recurrent(layer: Any, x: Any, *others: Any) -> Any:
    states = len(layer.state_names)
    layer._carried_for = lambda streams: x.new_zeros(states, streams, layer.num_output)
    return layer.forward(x, *others)


@_for(DetectionOutput)
def _detection_output(layer: Any, loc: Any, conf: Any, priors: Any, *image: Any) -> Any:
    if layer.eta < 1 and layer.threshold > 0.5:
        raise NotExportable("`eta` lowers the threshold as boxes are kept. Set it to 1.")
    batch, kinds = loc.shape[0], layer.boxes_per_prior
    top_k, limit = (_ALL if count < 0 else count for count in (layer.top_k, layer.keep_top_k))
    anchors, variances = priors[0].reshape(2, -1, 1, 4).unbind()
    boxes = layer.decode(anchors, variances, loc.reshape(batch, -1, kinds, 4)).flatten(1, 2)

    # From here on the axes are image, class, and candidate.
    scores = conf.reshape(batch, -1, layer.classes).transpose(1, 2)
    scores, prior = _best_first(scores, top_k)
    labels = weight("labels", torch.arange(layer.classes)[:, None])
    places = (prior if kinds == 1 else prior * kinds + labels).flatten(1)
    boxes = boxes.gather(1, places[..., None].expand(-1, -1, 4)).reshape(*scores.shape, 4)
    hopeful = (scores > layer.least_score) & (labels != layer.background)
    kept = _call(primitives.survivors, boxes, hopeful, layer.threshold, limit).flatten(1)
    if limit != _ALL:
        _, best = _best_first(scores.flatten(1).where(kept, -torch.inf), limit)
        kept = kept & (torch.zeros_like(places).scatter(1, best, 1) > 0)

    images = torch.arange(batch, dtype=scores.dtype, device=scores.device)[:, None]
    columns = [x.expand_as(scores) for x in (images[..., None], labels.to(scores.dtype), scores)]
    rows = torch.cat([torch.stack(columns, -1), boxes], -1).flatten(0, 2)
    # With no detection at all, there is a row of -1 for each image.
    rows = torch.cat([rows, F.pad(images, [0, 6], value=-1)])
    kept = torch.cat([kept.flatten(), (~kept.any()).expand(batch)])
    return rows[kept][None, None]


@_for(Proposal)
def _proposal(layer: Any, scores: Any, deltas: Any, info: Any) -> Any:
    param, (height, width) = layer.spec.proposal_param, scores.shape[2:]
    y, x = (torch.arange(n, dtype=scores.dtype, device=scores.device) for n in (height, width))
    cells = torch.stack([x.expand(height, width), y[:, None].expand(height, width)] * 2, -1)
    anchors = weight("anchors", torch.tensor(layer.anchors, dtype=scores.dtype))
    boxes, score = layer.decode(
        (cells[:, :, None] * param.feat_stride + anchors).reshape(-1, 4),
        deltas[0].permute(1, 2, 0).reshape(-1, 4),
        scores[0, len(anchors) :].permute(1, 2, 0).flatten(),
        info.flatten(),
    )
    score, best = _best_first(score, param.pre_nms_topn)
    boxes = boxes.index_select(0, best)
    whole_pixels = torch.cat([boxes[:, :2], boxes[:, 2:] + 1], 1)
    options = (param.nms_thresh, param.post_nms_topn)
    kept = _call(primitives.survivors, whole_pixels, score > -torch.inf, *options)
    return (F.pad(boxes, [1, 0])[kept], score[kept])[: layer.top_count]


def _bins(layer: Any, x: Any, rois: Any) -> list[Any]:
    """Each region's image; then by region and bin, the top, bottom, left and right."""
    image, x1, y1, x2, y2 = rois.detach().reshape(-1, 5, 1).unbind(1)
    rows, columns = layer.edges(y1, y2, layer.bins[0]), layer.edges(x1, x2, layer.bins[1])
    edges = zip((*rows, *columns), (2, 2, 3, 3), strict=True)
    return [image.trunc(), *(edge.clamp(0, x.shape[axis]) for edge, axis in edges)]


@_for(ROIPooling)
def _roi_pooling(layer: Any, x: Any, rois: Any) -> Any:
    image, top, bottom, left, right = _bins(layer, x, rois)
    top, bottom, left, right = top[..., None], bottom[..., None], left[:, None], right[:, None]
    filled = (bottom > top) & (right > left)
    columns = [x.where(filled, 0) for x in (image[..., None], left, top, right - 1, bottom - 1)]
    best = _call(primitives.max_in_boxes, x, torch.stack(columns, -1).reshape(-1, 5))
    best = best.reshape(-1, *layer.bins, x.shape[1]).where(filled[..., None], 0)
    return best.permute(0, 3, 1, 2)


@_for(PSROIPooling)
def _ps_roi_pooling(layer: Any, x: Any, rois: Any) -> Any:
    image, top, bottom, left, right = _bins(layer, x, rois)
    batch, _, height, width = x.shape

    def shares(first: Any, last: Any, count: Any) -> Any:
        """By region and bin, the weight of each pixel along an axis."""
        at = torch.arange(count, dtype=x.dtype, device=x.device)
        inside = (last[..., None] > at) & (first[..., None] <= at)
        return inside.to(x.dtype) / (last - first).clamp(min=1)[..., None]

    # The images stand one above the other.
    rows = shares(top + image * height, bottom + image * height, batch * height)
    planes = x.unflatten(1, (layer.channels, *layer.bins)).movedim(0, 3).flatten(3, 4)
    across = torch.einsum("rih,cijhw->rcijw", rows, planes)
    return (across * shares(left, right, width)[:, None, None]).sum(4)
