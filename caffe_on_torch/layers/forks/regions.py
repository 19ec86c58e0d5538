"""The R-CNN family's layers on regions of interest: rows of image, x1, y1, x2, y2."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DataError, DefinitionError
from caffe_on_torch.layers.base import Layer, register_layer
from caffe_on_torch.layers.data import positive
from caffe_on_torch.layers.forks.boxes import Array, library, on_host, round_half_away
from caffe_on_torch.layers.forks.checks import check_channels, four_axes
from caffe_on_torch.proto.stored import Shape


def _count_regions(rois: Shape) -> int:
    if not rois or math.prod(rois[1:]) != 5:
        raise DefinitionError(
            f"the regions have shape {list(rois)}. Give a row of image, x1, y1, x2, y2 for each."
        )
    return rois[0]


class _RegionPooling(Layer):
    """Cuts each region into bins, and pools the pixels of each."""

    num_bottoms = 2
    label_bottoms = (1,)
    needs_host = True
    bins: Shape

    def edges(self, low: Array, high: Array, bins: int) -> tuple[Array, Array]:
        """Along one axis, by region and bin: the first pixel, and the one after the last."""
        raise NotImplementedError

    def _pool(self, table: Tensor, shape: Shape, rois: Tensor, by_bin: bool, mode: str) -> Tensor:
        """`table` has a row of channels for each image, then each bin if `by_bin`, then pixel."""
        images, _, height, width = shape
        image, x1, y1, x2, y2 = on_host(rois).reshape(-1, 5, 1).swapaxes(0, 1)
        if not ((image >= 0) & (image < images) & np.isfinite(x1 + y1 + x2 + y2)).all():
            raise DataError(
                f"a region is not finite, or is not in one of the {images} images. "
                "Each row must be image, x1, y1, x2, y2."
            )
        top, bottom = np.clip(self.edges(y1, y2, self.bins[0]), 0, height).astype(int)[..., None]
        left, right = np.clip(self.edges(x1, x2, self.bins[1]), 0, width).astype(int)[:, :, None]
        plane = image.astype(int)[..., None]
        if by_bin:
            plane = plane * math.prod(self.bins) + np.arange(math.prod(self.bins)).reshape(
                self.bins
            )
        first, rows, columns = (
            array.ravel()
            for array in np.broadcast_arrays(
                (plane * height + top) * width + left,
                (bottom - top).clip(0),
                (right - left).clip(0),
            )
        )
        pixels = _runs(_runs(first, rows, width), columns.repeat(rows), 1)
        starts = (rows * columns).cumsum() - rows * columns
        indices, offsets = (torch.from_numpy(x).to(table.device) for x in (pixels, starts))
        # A bag without pixels gives 0, and the first of equal maxima gets the gradient.
        pooled = F.embedding_bag(indices, table, offsets, mode=mode)
        return pooled.reshape(len(image), *self.bins, table.shape[1]).permute(0, 3, 1, 2)


def _runs(starts: Array, lengths: Array, step: int) -> Array:
    """start, start + step... for each start and length, all joined."""
    before = lengths.cumsum() - lengths
    return (starts - before * step).repeat(lengths) + np.arange(lengths.sum()) * step


@register_layer("ROIPooling")
class ROIPooling(_RegionPooling):
    """The maximum in each of a region's pooled_h x pooled_w bins."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.roi_pooling_param
        self.bins = (positive(param, "pooled_h"), positive(param, "pooled_w"))
        self.scale = param.spatial_scale

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [(_count_regions(bottoms[1]), four_axes(bottoms[0])[1], *self.bins)]

    def edges(self, low: Array, high: Array, bins: int) -> tuple[Array, Array]:
        low, high = round_half_away(low * self.scale), round_half_away(high * self.scale)
        cuts = library(low).arange(bins + 1, dtype=low.dtype) * ((high - low + 1).clip(1) / bins)
        return low + library(low).floor(cuts[:, :-1]), low + library(low).ceil(cuts[:, 1:])

    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        table = x.permute(0, 2, 3, 1).flatten(0, 2).contiguous()
        return self._pool(table, x.shape, rois, by_bin=False, mode="max")


@register_layer("PSROIPooling")
class PSROIPooling(_RegionPooling):
    """The mean in each of a region's bins, where each bin has channels of its own."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.psroi_pooling_param
        self.bins = (positive(param, "group_size"),) * 2
        self.scale, self.channels = positive(param, "spatial_scale"), positive(param, "output_dim")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        check_channels(four_axes(bottoms[0]), self.channels * math.prod(self.bins))
        return [(_count_regions(bottoms[1]), self.channels, *self.bins)]

    def edges(self, low: Array, high: Array, bins: int) -> tuple[Array, Array]:
        low, high = round_half_away(low) * self.scale, (round_half_away(high) + 1) * self.scale
        cuts = (
            library(low).arange(bins + 1, dtype=low.dtype) * ((high - low).clip(0.1) / bins) + low
        )
        return library(low).floor(cuts[:, :-1]), library(low).ceil(cuts[:, 1:])

    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        table = x.unflatten(1, (self.channels, -1)).movedim(1, -1).flatten(0, 3).contiguous()
        return self._pool(table, x.shape, rois, by_bin=True, mode="mean")


@register_layer("BoxAnnotatorOHEM")
class BoxAnnotatorOHEM(Layer):
    """Keeps the labels and box weights of each image's regions of highest loss."""

    num_bottoms = 4
    num_tops = 2
    label_bottoms = (0, 1, 2, 3)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.box_annotator_ohem_param
        self.per_image, self.ignored = positive(param, "roi_per_img"), param.ignore_label

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        rois, losses, labels, weights = bottoms
        count = _count_regions(rois)
        if (math.prod(losses), math.prod(labels), *weights[:1]) != (count,) * 3:
            raise DefinitionError(
                f"the bottoms have shapes {[list(shape) for shape in bottoms]}. Each region needs "
                "one loss, one label and one row of weights."
            )
        return [labels, weights]

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, Tensor]:
        rois, losses, labels, weights = (bottom.detach() for bottom in bottoms)
        by_loss = losses.flatten().argsort(descending=True, stable=True)
        images, by_image = rois.reshape(-1, 5)[by_loss, 0].long().sort(stable=True)
        ranks = torch.arange(len(images), device=images.device) - torch.searchsorted(images, images)
        hard = ranks.scatter(0, by_loss[by_image], ranks) < self.per_image
        return (
            labels.where(hard.reshape(labels.shape), self.ignored),
            weights.where(hard.reshape(-1, *[1] * (weights.ndim - 1)), 0),
        )
