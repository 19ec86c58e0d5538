"""Layers that treat each value on its own, and Softmax."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, canonical_axis, register_layer
from caffe_on_torch.layers.fillers import constant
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


@register_layer("PReLU")
class PReLU(Layer):
    """y = max(x, 0) + a * min(x, 0), with a learned slope a for each channel, or for all."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("bottom",), copies_bottom=True)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.prelu_param
        # A shared slope has no axes in Caffe; torch's shape, (1,), would change a snapshot's bytes.
        shape = () if param.channel_shared else bottoms[0][1:2]
        filler = param.filler if param.HasField("filler") else constant(0.25)
        self.weight = self.add_blob(shape, filler)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (bottom,) = bottoms
        if len(bottom) < 2 or self.weight.shape not in ((), bottom[1:2]):
            raise DefinitionError(
                f"the bottom has shape {list(bottom)}; this layer needs a batch axis and then "
                f"channels to match its slopes, {list(self.weight.shape)}."
            )
        return [bottom]

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self.weight.reshape(-1))


@register_layer("ELU")
class ELU(Layer):
    """y = x where x > 0, and alpha * (exp(x) - 1) elsewhere."""

    def setup(self, *bottoms: Shape) -> None:
        self.alpha = self.spec.elu_param.alpha
        self.caffe_buffers = Buffers(
            works_in_place=True,
            backward_reads=("sign of bottom", "top"),
            keeps_sign=self.alpha >= 0,
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)


@register_layer("Sigmoid")
class Sigmoid(Layer):
    """y = 1 / (1 + exp(-x))."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("top",))

    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()


@register_layer("TanH")
class TanH(Layer):
    """y = tanh(x)."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("top",), keeps_sign=True)

    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()


@register_layer("BNLL")
class BNLL(Layer):
    """y = log(1 + exp(x))."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("bottom",))

    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x)


@register_layer("Swish")
class Swish(Layer):
    """y = x * sigmoid(beta * x), where beta is not learned."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("top",), keeps_sign=True)

    def setup(self, *bottoms: Shape) -> None:
        self.beta = self.spec.swish_param.beta

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x) if self.beta == 1 else x * (x * self.beta).sigmoid()


@register_layer("Clip")
class Clip(Layer):
    """Limits x to [min, max]. The gradient passes at the limits too."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("bottom",))

    def setup(self, *bottoms: Shape) -> None:
        self.min, self.max = self.spec.clip_param.min, self.spec.clip_param.max
        if not self.spec.HasField("clip_param") or not self.min <= self.max:
            raise DefinitionError(
                f"min is {self.min:g} and max {self.max:g}. Give a clip_param with min <= max."
            )

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(self.min, self.max)


@register_layer("Threshold")
class Threshold(Layer):
    """y = 1 where x > threshold, and 0 elsewhere."""

    label_bottoms = (0,)
    caffe_buffers = Buffers(works_in_place=True)

    def setup(self, *bottoms: Shape) -> None:
        self.threshold = self.spec.threshold_param.threshold

    def forward(self, x: Tensor) -> Tensor:
        # Several times faster than making booleans and converting them.
        return x.detach().clone().gt_(self.threshold)


@register_layer("Dropout")
class Dropout(Layer):
    """In TRAIN, zeroes values at random and scales the rest up; in TEST, does nothing."""

    caffe_buffers = Buffers(works_in_place=True, keeps_sign=True)

    def setup(self, *bottoms: Shape) -> None:
        self.ratio = self.spec.dropout_param.dropout_ratio
        if not 0 <= self.ratio < 1:
            raise DefinitionError(f"dropout_ratio is {self.ratio:g}; it must be in [0, 1).")

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(x) if self.training else x

    def drop(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_compiling():
            return F.dropout(x, self.ratio)
        keep = 1 - self.ratio
        if self.stream.seeded:
            kept = self.stream.bernoulli(x.numel(), keep).view(np.uint8)
            mask = torch.from_numpy(kept).reshape(x.shape).to(x.dtype)
        else:
            mask = _quick_mask(x, keep)
        return x * mask.mul_(1 / keep)


def _quick_mask(x: Tensor, keep: float) -> Tensor:
    """Ones and zeros laid out like `x`. torch's seed decides them, but its samplers are slow."""
    bits = np.random.SFC64(int(torch.randint(2**62, (), device="cpu")))
    words = bits.random_raw(x.numel() // 2 + 1).view(np.uint32)[: x.numel()]
    kept = torch.from_numpy((words <= int(keep * (2**32 - 1))).view(np.uint8))
    mask = torch.empty_like(x)
    return mask.copy_(kept.as_strided(mask.shape, mask.stride()))


@register_layer("Softmax")
class Softmax(Layer):
    """y = exp(x) / sum of exp(x) along `axis`."""

    caffe_buffers = Buffers(works_in_place=True, backward_reads=("top",), writes_diff="in backward")

    def setup(self, *bottoms: Shape) -> None:
        self.axis = self.spec.softmax_param.axis

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        canonical_axis(self.axis, bottoms[0])
        return [bottoms[0]]

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.axis)
