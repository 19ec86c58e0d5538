"""How positions in one NetSpec top correspond to those in another.

A map is (axis, a, b): from `axis` + 1 on, position x becomes a x + b. An axis of None suits any.
"""

from typing import Any, TypeAlias

import numpy as np

from caffe.net_spec import Function, Top, layers
from caffe_on_torch.errors import DefinitionError

Map: TypeAlias = tuple[int | None, Any, Any]

PASS_THROUGH_LAYERS = [
    *("AbsVal", "BatchNorm", "Bias", "BNLL", "Clip", "Dropout", "Eltwise", "ELU", "Exp", "Log"),
    *("LRN", "MVN", "Power", "PReLU", "ReLU", "Scale", "Sigmoid", "Split", "Swish", "TanH"),
    "Threshold",
]
_IDENTITY: Map = (None, 1, 0)


class UndefinedMapException(DefinitionError):
    """The layer does not keep positions."""


class AxisMismatchException(DefinitionError):
    """Two maps start at different axes."""


class _Unconnected(DefinitionError, RuntimeError):
    pass


class _CannotCrop(DefinitionError, AssertionError):
    pass


def conv_params(fn: Function) -> tuple[int, Any, Any, Any]:
    """The channel axis, stride, dilated kernel size and padding of a windowed layer."""
    options = fn.params.get("convolution_param", fn.params.get("pooling_param", fn.params))

    def sizes(name: str, default: int | None) -> Any:
        prefix = name.removesuffix("_size")
        pair = [options.get(f"{prefix}_{side}") for side in "hw"]
        value = options.get(name, default) if None in pair else pair
        if value is None:
            raise UndefinedMapException(f"the {fn.type_name} layer has no {name}.")
        return np.array(value, ndmin=1)

    kernel = sizes("dilation", 1) * (sizes("kernel_size", None) - 1) + 1
    return options.get("axis", 1), sizes("stride", 1), kernel, sizes("pad", 0)


def crop_params(fn: Function) -> tuple[int, Any]:
    """The first cropped axis, and the offsets."""
    options = fn.params.get("crop_param", fn.params)
    return options.get("axis", 2), np.array(options.get("offset", 0), ndmin=1)


def coord_map(fn: Function) -> Map:
    """The map from a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"a {fn.type_name} layer has no map of positions.")
    axis, stride, kernel, pad = conv_params(fn)
    # The centre of window i lies at stride * i + (kernel - 1) / 2 - pad.
    spreading = (axis, stride, (kernel - 1) / 2 - pad)
    return spreading if fn.type_name == "Deconvolution" else inverse(spreading)


def compose(base_map: Map, next_map: Map) -> Map:
    """The map that applies `next_map` and then `base_map`."""
    (axis, a, b), (next_axis, next_a, next_b) = base_map, next_map
    if None not in (axis, next_axis) and axis != next_axis:
        raise AxisMismatchException(f"one map starts at axis {axis}, the other at {next_axis}.")
    return next_axis if axis is None else axis, a * next_a, a * next_b + b


def inverse(coord_map: Map) -> Map:
    axis, a, b = coord_map
    return axis, 1 / a, -b / a


def _maps_from_ancestors(top: Top) -> dict[Top, Map]:
    """For `top` and each top that it derives from with positions kept: the map to `top`."""
    maps, queue = {top: _IDENTITY}, [top]
    for later in queue:
        try:
            onward = compose(maps[later], coord_map(later.fn))
        except UndefinedMapException:
            continue
        # Crop takes only a shape from its second bottom.
        for earlier in later.fn.inputs[: 1 if later.fn.type_name == "Crop" else None]:
            if earlier not in maps:
                maps[earlier] = onward
                queue.append(earlier)
    return maps


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """The map between two tops, through their nearest common ancestor."""
    sources = _maps_from_ancestors(top_from)
    for ancestor, onward in _maps_from_ancestors(top_to).items():
        if ancestor in sources:
            return compose(onward, inverse(sources[ancestor]))
    raise _Unconnected("the two tops have no common ancestor through layers that keep positions.")


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts from `top_from` the part that lines up with `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offset = -np.array(shift, ndmin=1)
    whole = np.round(offset)
    if not np.allclose(scale, 1):
        raise _CannotCrop(f"the tops differ in scale by {scale}. Resample one of them first.")
    if (whole < 0).any() or not np.allclose(offset, whole):
        raise _CannotCrop(f"the offset is {offset}; it must be whole and not negative. Pad more.")
    first = 2 if axis is None else axis + 1
    return layers.Crop(
        top_from, top_to, crop_param={"axis": first, "offset": whole.astype(int).tolist()}
    )
