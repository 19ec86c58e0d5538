"""The small layers of MobileNet and SENet: depthwise convolutions, ReLU6 and Axpy."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, canonical_axis, register_layer
from caffe_on_torch.layers.convolution import Convolution
from caffe_on_torch.proto.stored import Shape


@register_layer("DepthwiseConvolution")
class DepthwiseConvolution(Convolution):
    """Convolution under another name; `group` makes it depthwise."""


@register_layer("ConvolutionDepthwise")
class ConvolutionDepthwise(Convolution):
    """One filter for each channel, whatever num_output and group say."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.convolution_param
        param.num_output = param.group = bottoms[0][canonical_axis(param.axis, bottoms[0])]
        super().setup(*bottoms)


# The types that compute exactly what Convolution does.
CONVOLUTIONS = (Convolution, DepthwiseConvolution, ConvolutionDepthwise)


@register_layer("ReLU6")
class ReLU6(Layer):
    """ReLU, and then at most 6."""

    caffe_buffers = Buffers(works_in_place=True)

    def setup(self, *bottoms: Shape) -> None:
        self.slope = self.spec.relu6_param.negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return F.hardtanh(F.leaky_relu(x, self.slope), -math.inf, 6) if self.slope else F.relu6(x)


@register_layer("Axpy")
class Axpy(Layer):
    """y = a * x + b, where a has one value for each image and channel."""

    num_bottoms = 3

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        a, x, b = bottoms
        if x != b or len(x) < 2 or a[:2] != x[:2] or math.prod(a[2:]) != 1:
            raise DefinitionError(
                f"the bottoms have shapes {[list(shape) for shape in bottoms]}. The last two "
                "must be equal, and the first must be their N, C."
            )
        return [x]

    def forward(self, a: Tensor, x: Tensor, b: Tensor) -> Tensor:
        return torch.addcmul(b, x, a.reshape(*x.shape[:2], *[1] * (x.ndim - 2)))
