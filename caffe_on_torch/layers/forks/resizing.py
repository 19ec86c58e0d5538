"""Enlarging and shrinking maps: both kinds of Upsample, and Interp."""

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Layer, register_layer
from caffe_on_torch.layers.data import positive
from caffe_on_torch.layers.forks.checks import four_axes
from caffe_on_torch.layers.forks.variants import has_any, variant_of
from caffe_on_torch.layers.gradients import with_gradient_of
from caffe_on_torch.layers.indices import in_range
from caffe_on_torch.proto.stored import Shape


@register_layer("Upsample")
class Upsample(Layer):
    """Repeats each pixel `scale` times; with a pooling mask as second bottom, unpools."""

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.upsample_param
        if others := [field.name for field, _ in param.ListFields() if field.name != "scale"]:
            raise DefinitionError(
                f"{others[0]} is for SegNet's Upsample, which needs a pooling mask as its second "
                "bottom. With one bottom, give only `scale`."
            )
        self.scale = positive(param, "scale") if param.HasField("scale") else 1

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        batch, channels, height, width = four_axes(bottoms[0])
        return [(batch, channels, height * self.scale, width * self.scale)]

    def forward(self, x: Tensor) -> Tensor:
        # Plain "nearest" rounds some indices down, at a scale of 41 for one.
        return F.interpolate(x, scale_factor=self.scale, mode="nearest-exact")


@variant_of("Upsample", lambda spec: len(spec.bottom) == 2)
class Unpooling(Layer):
    """SegNet's Upsample: each value goes where MAX pooling found its own, among zeros."""

    num_bottoms = 2
    label_bottoms = (1,)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.upsample_param
        self.size: Shape = ()
        if has_any(param, "upsample_h", "upsample_w"):
            self.size = (positive(param, "upsample_h"), positive(param, "upsample_w"))
        scales = ("scale_h", "scale_w") if has_any(param, "scale_h", "scale_w") else ("scale",) * 2
        self.scale = [positive(param, name) for name in scales]
        self.trim = (param.pad_out_h, param.pad_out_w)

    def _top_size(self, bottom: Shape) -> Shape:
        axes = zip(bottom[2:], self.scale, self.trim, strict=True)
        return self.size or tuple(size * scale - trim for size, scale, trim in axes)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        values, mask = bottoms
        if four_axes(values) != mask:
            raise DefinitionError(
                f"the bottom has shape {list(values)} and its mask {list(mask)}. They must be "
                "equal. Make the earlier layers' upsample_h and upsample_w suit the input."
            )
        return [(*values[:2], *self._top_size(values))]

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        height, width = self._top_size(x.shape)
        values, places = x.flatten(2), mask.detach().flatten(2).long()
        places = in_range(
            self,
            places,
            height * width,
            lambda place: (
                f"the mask holds {place}, which is outside a top of {height} x {width}. "
                "Set upsample_h and upsample_w to the size of the pooling layer's bottom."
            ),
        )
        # Overlapping windows can name one place twice. The last value stays, and all get its diff.
        order = torch.arange(places.shape[2], device=x.device, dtype=torch.int32).expand_as(places)
        last = order.new_zeros(*x.shape[:2], height * width)
        last = last.scatter_reduce_(2, places, order, "amax")
        values = with_gradient_of(values, values.where(last.gather(2, places) == order, 0))
        top = values.new_zeros(last.shape).scatter_add(2, places, values)
        return top.unflatten(2, (height, width))


@register_layer("Interp")
class Interp(Layer):
    """Bilinear resizing, with the corner pixels aligned."""

    num_bottoms = range(1, 3)
    label_bottoms = (1,)

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.interp_param
        self.before, self.after = -param.pad_beg, -param.pad_end
        if min(self.before, self.after) < 0:
            raise DefinitionError("pad_beg and pad_end crop the bottom, so must be 0 or negative.")
        self.shrink, self.zoom = positive(param, "shrink_factor"), positive(param, "zoom_factor")
        factors = sum(map(param.HasField, ("shrink_factor", "zoom_factor")))
        sized = param.HasField("height") and param.HasField("width")
        self.size: Shape = (param.height, param.width) if sized and factors != 1 else ()
        self.copies_size = param.use_blob_size or not (factors or sized)
        if self.copies_size and len(bottoms) == 1:
            raise DefinitionError(
                "nothing gives the top's size. Give zoom_factor, shrink_factor, height and width, "
                "or a second bottom with use_blob_size."
            )

    def _top_size(self, *bottoms: Shape) -> Shape:
        if self.copies_size:
            return tuple(bottoms[1][2:])
        gaps = (size - self.before - self.after - 1 for size in bottoms[0][2:])
        return self.size or tuple(gap // self.shrink * self.zoom + 1 for gap in gaps)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        size = self._top_size(*map(four_axes, bottoms))
        if min(size) < 1 or min(bottoms[0][2:]) <= self.before + self.after:
            raise DefinitionError(
                f"the bottom, {list(bottoms[0])}, is cropped to nothing, or the top's size, "
                f"{list(size)}, is not positive. Check the pads, height and width."
            )
        return [(*bottoms[0][:2], *size)]

    def forward(self, *bottoms: Tensor) -> Tensor:
        size = self._top_size(*(bottom.shape for bottom in bottoms))
        kept = slice(self.before, -self.after or None)
        return F.interpolate(bottoms[0][..., kept, kept], size, mode="bilinear", align_corners=True)
