"""Layers that treat each value on its own, and Softmax."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, canonical_axis, register_layer
from caffe_on_torch.proto.stored import Shape


@register_layer("ReLU")
class ReLU(Layer):
    """y = max(x, 0) + negative_slope * min(x, 0)."""

    def setup(self, *bottoms: Shape) -> None:
        self.slope = self.spec.relu_param.negative_slope
        self.caffe_buffers = Buffers(
            works_in_place=True, backward_reads=("sign of bottom",), keeps_sign=self.slope >= 0
        )

    def forward(self, x: Tensor, in_place: bool = False) -> Tensor:
        return F.leaky_relu(x, self.slope, in_place) if self.slope else F.relu(x, in_place)


@register_layer("Dropout")
class Dropout(Layer):
    """In TRAIN, zeroes values at random and scales the rest up; in TEST, does nothing."""

    caffe_buffers = Buffers(works_in_place=True, keeps_sign=True)

    def setup(self, *bottoms: Shape) -> None:
        self.ratio = self.spec.dropout_param.dropout_ratio
        if not 0 <= self.ratio < 1:
            raise DefinitionError(f"dropout_ratio is {self.ratio:g}; it must be in [0, 1).")

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        if not x.is_cpu or torch.compiler.is_compiling():
            return F.dropout(x, self.ratio)
        keep = 1 - self.ratio
        if self.stream.seeded:
            kept = self.stream.bernoulli(x.numel(), keep).view(np.uint8)
            mask = torch.from_numpy(kept).reshape(x.shape).to(x.dtype)
        else:
            # Several times faster than the Bernoulli sampler behind F.dropout.
            mask = torch.rand_like(x, dtype=torch.float32).lt_(keep).to(x.dtype)
        return x * mask.mul_(1 / keep)


@register_layer("Softmax")
class Softmax(Layer):
    """y = exp(x) / sum of exp(x) along `axis`."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("top",))

    def setup(self, *bottoms: Shape) -> None:
        self.axis = self.spec.softmax_param.axis

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        canonical_axis(self.axis, bottoms[0])
        return [bottoms[0]]

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.axis)
