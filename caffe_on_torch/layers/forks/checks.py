"""Checks that several fork layers make."""

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.proto.stored import Shape


def four_axes(bottom: Shape) -> Shape:
    if len(bottom) != 4:
        raise DefinitionError(f"a bottom has shape {list(bottom)}; this layer needs N, C, H, W.")
    return bottom


def check_channels(bottom: Shape, channels: int) -> None:
    if bottom[1:2] != (channels,):
        raise DefinitionError(
            f"the bottom has shape {list(bottom)}; this layer needs a batch axis and "
            f"then {channels} channels."
        )
