"""Convolution by Winograd's method along the height, which halves the multiplications.

A kernel of k rows gives m rows of the top from t = m + k - 1 rows of the bottom. Fixed matrices
take those rows, and the kernel's, to t mixtures. Each pair of mixtures is convolved along the
width alone, and a third matrix gives the m rows. Along both axes it would save more arithmetic,
but lose that again in moving memory, and round more.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caffe_on_torch.layers.convolution import Convolution

# Where the polynomials are evaluated, besides infinity. With more, the error passes 1e-5.
_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
# Measured costs, in multiplications: of mixing one value of a map, and of one more call.
_PER_VALUE, _PER_CALL = 170, 7_000_000
# And of one value of the mixed kernels: when they are made at each pass, and when only read.
PER_WEIGHT_MADE, PER_WEIGHT_READ = 270, 25


def rows_at_a_time(layer: Convolution, x: Tensor, per_weight: int) -> int | None:
    """The m that saves most, if any saves enough."""
    (size, across), (batch, channels, height, width) = layer.kernel, x.shape
    height += 2 * layer.pad[0] - size + 1
    if {*layer.stride, *layer.dilation} != {1} or size not in (3, 5) or height < 4:
        return None
    row_of_weights = layer.num_output * channels // layer.group * across
    costs: dict[int | None, float] = {None: 0.95 * size * height * batch * width * row_of_weights}
    for rows in range(4, len(_POINTS) + 3 - size):
        places = batch * width * -(-height // rows)
        each = row_of_weights * (places + per_weight) + _PER_CALL
        mixing = _PER_VALUE * places * rows * (channels + layer.num_output)
        costs[rows] = (rows + size - 1) * each + mixing
    return min(costs, key=costs.__getitem__)


@functools.cache
def _matrices(rows: int, size: int) -> list[list[list[float]]]:
    """For the bottom, the kernel and the top."""
    count = rows + size - 1

    def evaluation(terms: int) -> Any:
        finite = np.vander(_POINTS[: count - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    matrices = (np.linalg.inv(evaluation(count)).T, evaluation(size), evaluation(rows).T)
    return [matrix.tolist() for matrix in matrices]


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pad: int,
    rows: int,
    along_width: Callable[[Tensor, Tensor, Tensor | None], Tensor],
) -> Tensor:
    """`pad` is along the height. `along_width` convolves with kernels of one row."""
    (batch, channels, height, width), (outputs, _, size, across) = x.shape, weight.shape
    height += 2 * pad - size + 1
    count, bands = rows + size - 1, -(-height // rows)
    # Not from `x`, so that a tape takes them as constants.
    like: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
    for_x, for_weight, for_y = (torch.tensor(m, **like) for m in _matrices(rows, size))
    xs = for_x @ _Bands.apply(x.permute(0, 2, 3, 1), count, rows, pad, bands).view(count, -1)
    kernels = for_weight @ weight.permute(2, 0, 3, 1).reshape(size, -1)
    pairs = zip(
        xs.view(count, batch, bands, width, channels).permute(0, 1, 4, 2, 3).unbind(),
        kernels.view(count, outputs, 1, across, -1).permute(0, 1, 4, 2, 3).unbind(),
        strict=True,
    )
    # The mixture at the point 1 goes whole into every row, so it can carry the bias.
    ys = [along_width(*pair, bias if index == 1 else None) for index, pair in enumerate(pairs)]
    stacked = torch.stack([y.permute(0, 2, 3, 1).reshape(batch * bands, -1) for y in ys], 1)
    y = torch.bmm(for_y.expand(len(stacked), -1, -1), stacked)
    return y.view(batch, bands * rows, -1, outputs)[:, :height].contiguous().permute(0, 3, 1, 2)


def _places(
    height: int, count: int, step: int, pad: int, bands: int
) -> Iterator[tuple[slice, ...]]:
    """For each row of a band: the bands in which it is on the map, and where it is there."""
    for offset in range(-pad, count - pad):
        first = max(0, -(offset // step))
        end = max(first, min(bands, -((offset - height) // step)))
        start = first * step + offset
        yield slice(first, end), slice(start, start + (end - first) * step, step)


class _Bands(torch.autograd.Function):
    """From N, H, W, C to count, N, bands, W, C: `pad` and `unfold` in one pass each way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int, step: int, pad: int, bands: int) -> Tensor:
        ctx.shape, ctx.places = x.shape, list(_places(x.shape[1], count, step, pad, bands))
        y = x.new_empty(count, len(x), bands, *x.shape[2:])
        for index, (inside, where) in enumerate(ctx.places):
            y[index, :, inside] = x[:, where]
            for outside in slice(0, inside.start), slice(inside.stop, bands):
                if outside.start < outside.stop:
                    y[index, :, outside] = 0
        return y

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[Tensor | None, ...]:
        dx = diffs[0].new_zeros(ctx.shape)
        for diff, (inside, where) in zip(diffs[0], ctx.places, strict=True):
            dx[:, where].add_(diff[:, inside])
        return dx, None, None, None, None
