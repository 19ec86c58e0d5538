"""The operations on images and boxes as ONNX nodes, in forms on which runtimes agree."""

import operator
from typing import Any

import torch
import torch.nn.functional as F

from caffe_on_torch.export.onnx_graph import Writer, onnx_type, unsupported
from caffe_on_torch.export.onnx_ops import converts


def _each(value: Any, x: Any) -> list[int]:
    """One fixed number for each spatial axis."""
    values = value if isinstance(value, list | tuple) else [value] * (x.ndim - 2)
    return list(map(operator.index, values))


_FILTER_DEFAULTS = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}
# torch's arguments after the weight, in its order.
_FILTER_ARGUMENTS = {
    "Conv": ("bias", "stride", "padding", "dilation", "groups"),
    "ConvTranspose": ("bias", "stride", "padding", "output_padding", "groups", "dilation"),
}


@converts("conv1d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv2d(g: Writer, x: Any, weight: Any, *args: Any, **named: Any) -> Any:
    kind = "ConvTranspose" if "transpose" in g.result.name else "Conv"
    given = _FILTER_DEFAULTS | dict(zip(_FILTER_ARGUMENTS[kind], args, strict=False)) | named
    if isinstance(given["padding"], str):
        raise unsupported(f"padding={given['padding']!r}")
    attributes: dict[str, Any] = {
        "kernel_shape": _each(weight.shape[2:], x),
        "strides": _each(given["stride"], x),
        "dilations": _each(given["dilation"], x),
        "pads": _each(given["padding"], x) * 2,
        "group": given["groups"],
    }
    if kind == "ConvTranspose":
        attributes["output_padding"] = _each(given["output_padding"], x)
    return g.op(kind, x, weight, given.get("bias"), **attributes)


def _windows(x: Any, kernel: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    """Runtimes differ on a last window that starts in the padding, so `ceil_mode` is used only
    where there can be none. Elsewhere, more padding at the end gives the same windows."""
    kernel, stride, pads = (_each(value, x) for value in (kernel, stride or kernel, padding))
    axes = list(zip(kernel, stride, pads, strict=True))
    windows = {"kernel_shape": kernel, "strides": stride, "pads": pads * 2}
    if not ceil or max(stride) == 1:
        return windows
    if all(p + s <= k for k, s, p in axes):
        return windows | {"ceil_mode": 1}
    return windows | {"pads": pads + [min(p + s, k) - 1 for k, s, p in axes]}


@converts("max_pool2d_with_indices")
def _max_pool2d(
    g: Writer,
    x: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    if max(_each(dilation, x)) > 1:
        raise unsupported("dilated pooling")
    windows = _windows(x, kernel_size, stride, padding, ceil_mode)
    if not return_indices:
        return g.op("MaxPool", x, **windows)
    y, places = g.op("MaxPool", x, outputs=2, **windows)
    # ONNX counts through the whole batch, and torch through one map.
    return [y, g.op("Mod", places, [x.shape[2] * x.shape[3]])]


@converts()
def _avg_pool2d(
    g: Writer,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    windows = _windows(x, kernel_size, stride, padding, ceil_mode)
    down, across, below, right = windows["pads"]
    counts_pad = count_include_pad and bool(down or across)
    if counts_pad and ceil_mode and max(windows["strides"]) > 1:
        # The padding counts in the divisor and the overhang does not, which no attribute says.
        x = F.pad(x, [across, across, down, down])
        windows["pads"], counts_pad = [0, 0, below - down, right - across], False
    return g.op("AveragePool", x, count_include_pad=int(counts_pad), **windows)


@converts("adaptive_max_pool2d")
def _adaptive_avg_pool2d(g: Writer, x: Any, size: Any, return_indices: bool = False) -> Any:
    if _each(size, x) != [1, 1]:
        raise unsupported("adaptive pooling")
    return g.op("GlobalMaxPool" if "max" in g.result.name else "GlobalAveragePool", x)


@converts()
def _local_response_norm(g: Writer, x: Any, size: int, alpha: float, beta: float, k: float) -> Any:
    return g.op("LRN", x, size=size, alpha=float(alpha), beta=float(beta), bias=float(k))


@converts("torch.batch_norm")
def _weights_first(g: Writer, x: Any, weight: Any, bias: Any, *others: Any) -> Any:
    mean, variance, training, momentum, eps, _ = others
    return _batch_norm(g, x, mean, variance, weight, bias, training, momentum, eps)


@converts()
def _batch_norm(
    g: Writer,
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: Any,
    momentum: float,
    eps: float,
) -> Any:
    if training is True:
        axes, ones = [0, *range(2, x.ndim)], [1] * (x.ndim - 2)
        centred = x - x.mean(axes, keepdim=True)
        y = centred / (centred.square().mean(axes, keepdim=True) + eps).sqrt()
        return y if weight is None else y * weight.reshape(-1, *ones) + bias.reshape(-1, *ones)
    scale = torch.ones_like(running_mean) if weight is None else weight
    shift = torch.zeros_like(running_mean) if bias is None else bias
    y = g.op("BatchNormalization", x, scale, shift, running_mean, running_var, epsilon=eps)
    g.norm_axes[y] = x.ndim
    return y


@converts()
def _interpolate(
    g: Writer, x: Any, size: Any, scale_factor: Any, mode: str, align_corners: Any, **others: Any
) -> Any:
    whole = size is None and isinstance(scale_factor, int)
    if mode.startswith("nearest") and whole:
        scales = g.literal([1, 1, *_each(scale_factor, x)], torch.float32)
        # With a whole factor this is the same, and it is the form that runtimes do fastest.
        exact = scale_factor & (scale_factor - 1) == 0
        rule = "asymmetric" if exact else "half_pixel"
        rounding = "floor" if exact else "round_prefer_floor"
        options: dict[str, Any] = {"coordinate_transformation_mode": rule, "nearest_mode": rounding}
        return g.op("Resize", x, None, scales, mode="nearest", **options)
    if mode != "bilinear" or any(others.values()) or not (whole or size is not None):
        raise unsupported(f"this {mode} interpolation")
    rule = "align_corners" if align_corners else "pytorch_half_pixel"
    sides = [side * scale_factor for side in x.shape[2:]] if whole else size
    sizes = [*x.shape[:2], *(sides if isinstance(sides, list | tuple) else [sides] * 2)]
    return g.op("Resize", x, None, None, sizes, mode="linear", coordinate_transformation_mode=rule)


@converts()
def _best_first(g: Writer, scores: Any, count: int) -> Any:
    length = scores.shape[-1]
    k = [min(length, count)] if isinstance(length, int) else g.op("Min", length, [count])
    return g.op("TopK", scores, k, outputs=2, axis=scores.ndim - 1)


@converts()
def _survivors(g: Writer, boxes: Any, hopeful: Any, threshold: float, limit: int) -> Any:
    count = hopeful.shape[-1]
    low = boxes[..., :2]
    # The operator would turn a box the right way round, where Caffe takes it for empty.
    corners = torch.cat([low, boxes[..., 2:].maximum(low)], -1).reshape(-1, count, 4)
    # Ranks in place of scores leave it no ties to break.
    ranks = (hopeful * (count - torch.arange(count, dtype=torch.float32))).reshape(-1, 1, count)
    least = (g.literal([value], torch.float32) for value in (threshold, 0.5))
    chosen = g.op("NonMaxSuppression", corners, ranks, [limit], *least)
    chosen = g.op("Reshape", chosen, [-1, 3])  # OpenCV drops the first axis of a single row
    marks = g.op("ScatterND", torch.zeros_like(ranks), chosen, g.op("GatherND", ranks, chosen))
    return g.op("Cast", g.op("Reshape", marks, hopeful.shape), to=onnx_type(torch.bool))


@converts()
def _max_in_boxes(g: Writer, x: Any, boxes: Any) -> Any:
    return g.op("Squeeze", g.op("MaxRoiPool", x, boxes, pooled_shape=[1, 1]), [2, 3])
