"""Kernel sizes, strides and pads, which Convolution and Pooling spell in the same ways."""

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.limits import LARGEST_WINDOW
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape


def per_axis(param: Message, field: str, axes: int, default: int) -> Shape:
    """One value of `field` for each spatial axis: from it, or from its _h and _w forms."""
    value = getattr(param, field)
    given = [value] * param.HasField(field) if isinstance(value, int) else list(value)
    stem = field.removesuffix("_size")
    pair = [f"{stem}_h", f"{stem}_w"]
    if hasattr(param, pair[0]) and any(map(param.HasField, pair)):
        if given or axes != 2:
            raise DefinitionError(
                f"{pair[0]} and {pair[1]} are for two spatial axes, and exclude {field}. "
                f"Give only {field}."
            )
        given = [getattr(param, name) for name in pair]
    if len(given) not in (0, 1, axes):
        raise DefinitionError(
            f"there are {len(given)} values of {field} for {axes} spatial axes. "
            "Give one, or one for each."
        )
    values = tuple(given if len(given) == axes else (given or [default]) * axes)
    if (field != "pad" and 0 in values) or max(values, default=0) > LARGEST_WINDOW:
        raise DefinitionError(
            f"{field} is {list(values)}. Give a positive size for every axis, up to "
            f"{LARGEST_WINDOW}."
        )
    return values
