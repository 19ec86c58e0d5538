"""Non-maximum suppression, in NumPy: it is many small steps that each depend on the last."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = NDArray[Any]

# Boxes are settled this many at a time, so that the work can stop once enough are kept.
_BLOCK = 192


def on_host(tensor: Tensor) -> Array:
    """The values, in float32 or wider."""
    return tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32)).numpy()


def library(values: object) -> Any:
    """NumPy or torch, for arithmetic that runs on arrays and is exported on tensors."""
    return np if isinstance(values, np.ndarray) else torch


def round_half_away(values: Array) -> Array:
    """C's `round`. NumPy's sends halves to the even side."""
    trunc = library(values).trunc
    whole = trunc(values)
    return whole + trunc((values - whole) * 2)


def _overlaps(first: Array, second: Array, pixel: int) -> Array:
    """Intersection over union, of each column of `first` with each of `second`."""
    a, b = first[:, :, None], second[:, None]
    width, height = (
        (np.minimum(a[i + 2], b[i + 2]) - np.maximum(a[i], b[i]) + pixel).clip(0) for i in (0, 1)
    )
    shared = width * height
    areas = [(box[2] - box[0] + pixel) * (box[3] - box[1] + pixel) for box in (a, b)]
    with np.errstate(all="ignore"):
        # Where empty boxes meet, 0 / 0 must count as no overlap.
        return np.fmax(shared / (areas[0] + areas[1] - shared), 0)


def suppress(
    boxes: Array, thresholds: Array, limit: int, labels: Array | None = None, pixel: int = 0
) -> Array:
    """The indices of the first `limit` boxes that overlap no earlier kept box of their label.

    `boxes` are rows of corners, best first, and `pixel` is added to every side. Once k boxes are
    kept, the most overlap allowed is thresholds[k], or the last of them.
    """
    corners = np.ascontiguousarray(boxes.T)
    kept = np.empty(0, np.intp)

    def overlaps(first: Array, second: Array) -> Array:
        shares = _overlaps(corners[:, first], corners[:, second], pixel)
        return shares if labels is None else shares * (labels[first, None] == labels[second])

    for start in range(0, len(boxes), _BLOCK):
        if len(kept) >= limit:
            break
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        with_kept = overlaps(kept, block).max(0, initial=0)
        hopeful = with_kept <= thresholds.take(len(kept), mode="clip")
        block, with_kept = block[hopeful], with_kept[hopeful]
        within = np.triu(overlaps(block, block), 1)
        # Each round settles at least the first undecided box, and a few rounds usually settle all.
        keep, before = np.ones(len(block), bool), None
        while before is None or (keep != before).any():
            allowed = thresholds.take(len(kept) + keep.cumsum() - keep, mode="clip")
            worst = np.maximum(with_kept, within[keep].max(0, initial=0))
            before, keep = keep, worst <= allowed
        kept = np.concatenate([kept, block[keep]])
    return kept[:limit]
