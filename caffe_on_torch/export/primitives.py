"""The steps of detectors that depend on values, in plain torch.

An ONNX export has one operator for each. A .py export carries a copy of those that it calls, so
they use nothing else from this package.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def repeat_while(
    goes_on: Callable[..., Tensor], step: Callable[..., tuple[Tensor, ...]], *state: Tensor
) -> tuple[Tensor, ...]:
    """A while loop that torch.export can follow too."""
    if torch.compiler.is_exporting():
        return torch.while_loop(goes_on, step, state)
    while goes_on(*state):
        state = step(*state)
    return state


def best_first(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` of the highest scores on the last axis, and their places. Earlier wins ties."""
    values, places = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :count], places[..., :count]


def survivors(boxes: Tensor, hopeful: Tensor, threshold: float, limit: int) -> Tensor:
    """Non-maximum suppression in each row of boxes, which are best first. Marks those kept."""
    low, high = boxes.detach()[..., :2].clone(), boxes.detach()[..., 2:].clone()
    areas = (high - low).prod(-1)

    def goes_on(waiting: Tensor, kept: Tensor, count: Tensor) -> Tensor:
        return waiting.any() & (count < limit)

    def keep_next(waiting: Tensor, kept: Tensor, count: Tensor) -> tuple[Tensor, ...]:
        best = waiting & (waiting.cumsum(-1) == 1)
        best_low, best_high = (x.where(best[..., None], 0).sum(-2, True) for x in (low, high))
        shared = (high.minimum(best_high) - low.maximum(best_low)).clamp(min=0).prod(-1)
        overlap = shared / (areas + (best_high - best_low).prod(-1) - shared)
        return waiting & ~best & ~(overlap > threshold), kept | best, count + 1

    hopeful = hopeful.contiguous()
    start = hopeful, torch.zeros_like(hopeful), hopeful.new_zeros((), dtype=torch.int64)
    return repeat_while(goes_on, keep_next, *start)[1]


def max_in_boxes(x: Tensor, boxes: Tensor) -> Tensor:
    """Each channel's maximum in each row of image, left, top, right, bottom; edges included."""
    image, left, top, right, bottom = (column.clone() for column in boxes.long().unbind(1))
    pixels, width = x.permute(0, 2, 3, 1), right - left + 1
    area = width * (bottom - top + 1)

    def goes_on(best: Tensor, place: Tensor) -> Tensor:
        return (place < area).any()

    def look_further(best: Tensor, place: Tensor) -> tuple[Tensor, ...]:
        found = pixels[image, top + place % area // width, left + place % width]
        return torch.where(found > best, found, best), place + 1

    return repeat_while(goes_on, look_further, pixels[image, top, left], area.new_ones(()))[0]


PRIMITIVES: dict[str, Callable[..., object]] = {
    function.__name__: function for function in (repeat_while, best_first, survivors, max_in_boxes)
}
