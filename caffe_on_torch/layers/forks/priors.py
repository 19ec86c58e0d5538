"""PriorBox: the boxes that an SSD detector starts from."""

import math

import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Layer, register_layer
from caffe_on_torch.layers.forks.checks import four_axes
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape

# FaceBoxes tiles its small squares more densely: for each size, their shifts along an axis.
_DENSE_SHIFTS = {32: (-16, -8, 0, 8), 64: (-16, 0)}


@register_layer("PriorBox")
class PriorBox(Layer):
    """Boxes around each cell of a map, as shares of the image, and then their variances."""

    num_bottoms = range(1, 3)
    label_bottoms = (0, 1)
    corners: Tensor
    offsets: Tensor
    variances: Tensor

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.prior_box_param
        self.clip: bool = param.clip
        self.image_size = _pair(param, "img_size", "img_w", "img_h")
        self.step = _pair(param, "step", "step_w", "step_h")
        if not self.image_size and len(bottoms) == 1:
            raise DefinitionError("give the image as a second bottom, or its size as img_size.")
        variances = list(param.variance) or [0.1]
        if len(variances) not in (1, 4) or min(variances) <= 0:
            raise DefinitionError(f"variance is {variances}. Give one or four positive values.")
        if len(param.offset_w) != len(param.offset_h):
            raise DefinitionError("offset_h and offset_w need the same number of values.")
        offsets = list(zip(param.offset_w, param.offset_h, strict=True)) or [(param.offset,) * 2]
        boxes = _boxes(param)
        for name, values in (
            # In pixels from the centre, and the centre's place in its cell, for each prior.
            ("corners", [box for box in boxes for _ in offsets]),
            ("offsets", [offset * 2 for _ in boxes for offset in offsets]),
            ("variances", variances),
        ):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if not all(min(four_axes(bottom)[2:]) for bottom in bottoms):
            raise DefinitionError("the map or the image is empty. Give it a height and a width.")
        return [(1, 2, math.prod(bottoms[0][2:]) * self.corners.numel())]

    def forward(self, features: Tensor, image: Tensor | None = None) -> Tensor:
        height, width = features.shape[2:]
        size = self.image_size if image is None else self.image_size or image.shape[:1:-1]
        step = self.step or (size[0] / width, size[1] / height)
        like, planes = self.corners, []
        for axis, cells in enumerate((width, height)):
            cell = torch.arange(cells, dtype=like.dtype, device=like.device)[:, None, None]
            centres = (cell + self.offsets[:, axis::2]) * step[axis]
            sides = (centres + self.corners[:, axis::2]) / size[axis]
            planes.append((sides.clamp(0, 1) if self.clip else sides).unsqueeze(axis))
        # Each axis has its own two of a box's four columns, and zeros in the others.
        across, down = (
            torch.stack([sides, torch.zeros_like(sides)][:: 1 - 2 * axis], -1).flatten(-2)
            for axis, sides in enumerate(planes)
        )
        boxes = across + down
        return torch.stack([boxes, self.variances.expand_as(boxes)]).reshape(1, 2, -1)


def _pair(param: Message, both: str, across: str, down: str) -> tuple[float, ...]:
    """A width and a height that are given as one field or as two; empty if they are not."""
    given = [name for name in (both, across, down) if param.HasField(name)]
    values = tuple(getattr(param, name) for name in given)
    if given not in ([], [both], [across, down]) or not all(value > 0 for value in values):
        raise DefinitionError(f"give a positive {both}, or else both {down} and {across}.")
    return values * 2 if given == [both] else values


def _boxes(param: Message) -> list[tuple[float, ...]]:
    """The corners of one cell's priors, in pixels from its centre."""
    if param.width or param.height:
        if len(param.width) != len(param.height) or param.min_size or param.aspect_ratio:
            raise DefinitionError("give as many widths as heights, and then no sizes or ratios.")
        return list(map(_centred, param.width, param.height))
    sizes = [*param.min_size, *param.max_size, *param.aspect_ratio]
    if not param.min_size or not all(0 < size < math.inf for size in sizes):
        raise DefinitionError("give at least one min_size; sizes and ratios must be positive.")
    if param.max_size and len(param.max_size) != len(param.min_size):
        raise DefinitionError("give a max_size for each min_size, or none.")
    ratios = [1.0]
    for ratio in param.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if param.flip else [ratio]
    boxes: list[tuple[float, ...]] = []
    # SSD keeps sizes in integers (prior_box_layer.cpp), and its models were trained so.
    for index, size in enumerate(map(int, param.min_size)):
        dense = param.faceboxes and len(param.min_size) == 3
        shifts = _DENSE_SHIFTS.get(size, (0,)) if dense else (0,)
        half = (size - param.faceboxes) / 2
        boxes += [(x - half, y - half, x + half, y + half) for y in shifts for x in shifts]
        if param.max_size:
            side = math.sqrt(size * int(param.max_size[index]))
            boxes.append(_centred(side, side))
        boxes += [_centred(size * math.sqrt(r), size / math.sqrt(r)) for r in ratios[1:]]
    return boxes


def _centred(width: float, height: float) -> tuple[float, ...]:
    return (-width / 2, -height / 2, width / 2, height / 2)
