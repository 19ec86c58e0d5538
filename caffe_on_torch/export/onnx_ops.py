"""torch's operations as ONNX nodes. Each function has the arguments of its namesake in torch."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from caffe_on_torch.export.onnx_graph import CONVERTERS, Writer, dtype_of, onnx_type, unsupported
from caffe_on_torch.export.symbols import Size, Symbol, Traced

_END = 2**63 - 1


def converts(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """File a function under its own name, less underscores at the ends, and under these."""

    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        CONVERTERS.update(dict.fromkeys([function.__name__.strip("_"), *names], function))
        return function

    return add


def _listed(values: Any) -> list[Any]:
    """torch takes both f(1, 2) and f([1, 2])."""
    return list(values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values)


# Each value on its own

_UNARY = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Sigmoid Sign Sin Softplus Sqrt Tanh"
for _kind in _UNARY.split():
    CONVERTERS[_kind.lower()] = partial(lambda kind, g, x: g.op(kind, x), _kind)
CONVERTERS.update(
    clone=lambda g, x: x,
    contiguous=lambda g, x: x,
    detach=lambda g, x: x,
    dropout=lambda g, x, p, training, inplace: x,
    invert=lambda g, x: g.op("Not", x),
    relu=lambda g, x, inplace=False: g.op("Relu", x),
    relu6=lambda g, x, inplace=False: x.clamp(0, 6),
    hardtanh=lambda g, x, min_val, max_val, inplace: x.clamp(min_val, max_val),
    leaky_relu=lambda g, x, negative_slope, inplace: g.op(
        "LeakyRelu", x, alpha=1.0 * negative_slope
    ),
    elu=lambda g, x, alpha, inplace: g.op("Elu", x, alpha=float(alpha)),
    silu=lambda g, x, inplace: x * x.sigmoid(),
    prelu=lambda g, x, slopes: g.op("PRelu", x, slopes.reshape(-1, *[1] * (x.ndim - 2))),
    rsqrt=lambda g, x: x.sqrt().reciprocal(),
    square=lambda g, x: x * x,
    trunc=lambda g, x: x.sign() * x.abs().floor(),
    addcmul=lambda g, bias, x, factor: x * factor + bias,
    long=lambda g, x: g.typed(x, torch.int64),
    float=lambda g, x: g.typed(x, torch.float32),
    to=lambda g, x, dtype: g.typed(x, g.result.dtype),
    type_as=lambda g, x, other: g.typed(x, other.dtype),
)


@converts("clip")
def _clamp(g: Writer, x: Any, min: Any = None, max: Any = None) -> Any:
    return g.op("Clip", x, g.typed(min, x.dtype), g.typed(max, x.dtype))


def _binary(kind: str, g: Writer, a: Any, b: Any) -> Any:
    result = g.result
    if isinstance(result, Size):
        dtype = dtype_of(result)
        # Keeps the one axis that a Size has.
        sides = (g.op("Unsqueeze", g.typed(x, dtype), [0]) for x in (a, b))
        if dtype == torch.int64:
            sides = (x if isinstance(x, Size) else [x] for x in (a, b))
        return g.op(kind, *sides)
    dtype = torch.result_type(*(x.examples[0] if isinstance(x, Symbol) else x for x in (a, b)))
    if result.dtype.is_floating_point:
        dtype = result.dtype
    y = g.op(kind, g.typed(a, dtype), g.typed(b, dtype))
    in_place_test = result.name in ("gt_", "ge_", "lt_", "le_", "eq_")
    return g.op("Cast", y, to=onnx_type(result.dtype)) if in_place_test else y


for _names, _kind in {
    "mul": "Mul",
    "truediv div": "Div",
    "pow": "Pow",
    "minimum": "Min",
    "maximum": "Max",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "eq": "Equal",
    "and": "And",
    "or": "Or",
    "matmul mm bmm": "MatMul",
}.items():
    CONVERTERS.update(dict.fromkeys(_names.split(), partial(_binary, _kind)))
CONVERTERS["ne"] = lambda g, a, b: ~(a == b)


@converts("mod")
def _floordiv(g: Writer, a: Any, b: Any) -> Any:
    """Of sizes and indices, which are not negative."""
    if dtype_of(g.result).is_floating_point:
        return (a / b).floor() if g.result.name == "floordiv" else a - a // b * b
    return _binary("Div" if g.result.name == "floordiv" else "Mod", g, a, b)


@converts()
def _add(g: Writer, a: Any, b: Any, alpha: Any = 1) -> Any:
    # with_gradient_of adds x - x.detach().
    if isinstance(b, Traced) and b.op == "sub" and getattr(b.args[1], "op", "") == ".detach":
        same_shape = [x.shape for x in b.examples] == [x.shape for x in getattr(a, "examples", ())]
        if b.args[1].args[0] is b.args[0] and same_shape:
            return a
    return _binary("Add", g, a, b) if alpha == 1 else a - b if alpha == -1 else a + b * alpha


CONVERTERS["sub"] = partial(_binary, "Sub")


@converts()
def _where(g: Writer, first: Any, second: Any, other: Any) -> Any:
    condition, x = (second, first) if g.result.op == ".where" else (first, second)
    return g.op("Where", condition, g.typed(x, g.result.dtype), g.typed(other, g.result.dtype))


# Along axes


def _reduce(kind: str, g: Writer, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    axes = None if dim is None else _listed([dim])
    if g.result.dtype != torch.bool:
        return g.op(kind, g.typed(x, g.result.dtype), axes, keepdims=int(keepdim))
    y = g.op(kind, g.typed(x, torch.int32), axes, keepdims=int(keepdim))
    return g.op("Greater", y, g.literal(0, torch.int32))


for _names, _kind in {"sum": "Sum", "mean": "Mean", "amax any": "Max", "amin all": "Min"}.items():
    CONVERTERS.update(dict.fromkeys(_names.split(), partial(_reduce, f"Reduce{_kind}")))


@converts("log_softmax")
def _softmax(g: Writer, x: Any, dim: int, _stacklevel: int = 0, dtype: None = None) -> Any:
    return g.op("Softmax" if g.result.name == "softmax" else "LogSoftmax", x, axis=dim % x.ndim)


@converts()
def _max(g: Writer, x: Any, dim: int, keepdim: bool = False) -> Any:
    places = g.op("ArgMax", x, axis=dim, keepdims=int(keepdim))
    return [g.op("ReduceMax", x, [dim], keepdims=int(keepdim)), places]


@converts()
def _sort(g: Writer, x: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return g.op("TopK", x, [x.shape[dim]], outputs=2, axis=dim, largest=int(descending))


@converts()
def _topk(g: Writer, x: Any, k: Any, dim: int = -1, largest: bool = True) -> Any:
    return g.op("TopK", x, [k], outputs=2, axis=dim, largest=int(largest))


@converts()
def _linear(g: Writer, x: Any, weight: Any, bias: Any = None) -> Any:
    if x.ndim == 2:
        if weight.op == "T":
            return g.op("Gemm", x, weight.args[0], bias)
        return g.op("Gemm", x, weight, bias, transB=1)
    y = x @ _transposed(weight)
    return y if bias is None else y + bias


def _transposed(weight: Any) -> Any:
    """Made once, however many time steps use it."""
    return vars(weight).setdefault("transposed", weight.T)


CONVERTERS["einsum"] = lambda g, equation, *xs: g.op("Einsum", *_listed(xs), equation=equation)


# Shapes

CONVERTERS.update(
    shape=lambda g, x, axis: g.op("Gather", g.op("Shape", x), [axis]),
    T=lambda g, x: g.op("Transpose", x),
    unsqueeze=lambda g, x, dim: g.op("Unsqueeze", x, [dim]),
    squeeze=lambda g, x, dim: g.op("Squeeze", x, [dim]) if g.result.ndim < x.ndim else x,
    expand_as=lambda g, x, other: g.op("Expand", x, g.op("Shape", other)),
    repeat=lambda g, x, *counts: g.op("Tile", x, _listed(counts)),
    narrow=lambda g, x, dim, start, length: _along(x, dim, slice(start, start + length)),
    flip=lambda g, x, dim: g.op("Slice", x, [-1], [-_END], [dim], [-1]),
    index_select=lambda g, x, dim, index: g.op("Gather", x, index, axis=dim),
    gather=lambda g, x, dim, index: g.op("GatherElements", x, index, axis=dim),
    nonzero=lambda g, x: g.op("Transpose", g.op("NonZero", x)),
)


def _along(x: Any, dim: int, index: Any) -> Any:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


@converts("view")
def _reshape(g: Writer, x: Any, *sizes: Any) -> Any:
    shape = _listed(sizes)
    if not x.ragged:
        for axis, size in enumerate(shape):
            # 0 copies the bottom's size, and the plainest graph is the one most runtimes read.
            own = x.shape[axis] if axis < x.ndim else None
            alike = isinstance(own, Size) and isinstance(size, Size)
            if alike and (size is own or (axis == 0 and size.examples == own.examples)):  # type: ignore[union-attr]
                shape[axis] = 0
        unknown = [axis for axis, size in enumerate(shape) if isinstance(size, Size) or size < 0]
        if len(unknown) == 1:
            shape[unknown[0]] = -1
        return g.op("Reshape", x, shape)
    inferred = any(isinstance(size, int) and size < 0 for size in shape)
    return g.op("Reshape", x, shape, allowzero=int(not inferred))


@converts()
def _flatten(g: Writer, x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = (dim % max(x.ndim, 1) for dim in (start_dim, end_dim))
    if (start, end) == (1, x.ndim - 1):
        return g.op("Flatten", x, axis=1)
    return x.reshape(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])


@converts()
def _unflatten(g: Writer, x: Any, dim: int, sizes: Any) -> Any:
    dim %= x.ndim
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


@converts()
def _permute(g: Writer, x: Any, *dims: Any) -> Any:
    order = [dim % x.ndim for dim in _listed(dims)]
    return x if order == sorted(order) else g.op("Transpose", x, perm=order)


@converts("movedim")
def _transpose(g: Writer, x: Any, *dims: Any) -> Any:
    numbered = torch.empty(list(range(x.ndim)))
    return _permute(g, x, list(getattr(numbered, g.result.name)(*dims).shape))


@converts()
def _expand(g: Writer, x: Any, *sizes: Any) -> Any:
    return g.op("Expand", x, [s if isinstance(s, Size) else abs(s) for s in _listed(sizes)])


@converts("concatenate", "concat")
def _cat(g: Writer, tensors: Any, dim: int = 0) -> Any:
    parts = (g.typed(x, g.result.dtype) for x in tensors)
    return g.op("Concat", *parts, axis=dim % g.result.ndim)


@converts()
def _stack(g: Writer, tensors: Any, dim: int = 0) -> Any:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@converts("chunk")
def _split(g: Writer, x: Any, sizes: Any, dim: int = 0) -> Any:
    if not isinstance(sizes, list | tuple):
        line = torch.empty(operator.index(x.shape[dim]))
        sizes = [len(part) for part in getattr(line, g.result.name)(sizes)]
    return g.op("Split", x, sizes, outputs=len(sizes), axis=dim % x.ndim)


@converts()
def _unbind(g: Writer, x: Any, dim: int = 0) -> Any:
    return [_along(x, dim, index) for index in range(x.examples[0].shape[dim])]


@converts()
def _getitem(g: Writer, x: Any, index: Any) -> Any:
    parts = list(index) if isinstance(index, tuple) else [index]
    if isinstance(index, Traced) and index.dtype == torch.bool and index.ndim == 1:
        return g.op("Compress", x, index, axis=0)
    arrays = [part for part in parts if isinstance(part, Traced | list)]
    masked = any(isinstance(part, Traced) and part.dtype == torch.bool for part in arrays)
    if masked or (arrays and sum(isinstance(p, Traced | list | int | Size) for p in parts) > 1):
        raise unsupported("indexing by masks or by several arrays")
    skipped = x.ndim - sum(part is not None and part is not ... for part in parts)
    y, axis, new_axes, at = g.value(x), 0, [], 0
    for part in parts:
        if part is None:
            new_axes.append(at)
            at += 1
        elif part is ...:
            axis, at = axis + skipped, at + skipped
        elif isinstance(part, slice):
            if any(end is not None for end in (part.start, part.stop, part.step)):
                start = 0 if part.start is None else part.start
                stop = _END if part.stop is None else part.stop
                y = g.op("Slice", y, [start], [stop], [axis], [part.step or 1])
            axis, at = axis + 1, at + 1
        else:
            rank = part.ndim if isinstance(part, Traced) else int(isinstance(part, list))
            y = g.op("Gather", y, g.typed(part, torch.int64), axis=axis)
            axis, at = axis + rank, at + rank
    return g.op("Unsqueeze", y, new_axes) if new_axes else y


@converts()
def _pad(g: Writer, x: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    sides = [*pad, *[0] * (2 * x.ndim - len(pad))]
    if not any(isinstance(side, Size) or side for side in sides):
        return x
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
    if mode not in modes:
        raise unsupported(f"{mode} padding")
    filler = g.literal(value or 0, x.dtype)
    return g.op("Pad", x, sides[-2::-2] + sides[::-2], filler, mode=modes[mode])


@converts()
def _unfold(g: Writer, x: Any, *args: Any, **named: Any) -> Any:
    if g.result.op == "F.unfold":
        return _image_columns(x, *args, **named)
    dim, size, step = args
    starts = torch.arange((x.shape[dim] - size) // step + 1) * step
    return _along(x, dim, starts[:, None] + torch.arange(size)).movedim(dim % x.ndim + 1, -1)


def _image_columns(x: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    x = F.pad(x, [padding[1], padding[1], padding[0], padding[0]])
    for axis, (size, gap, step) in enumerate(zip(kernel_size, dilation, stride, strict=True), 2):
        x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    return x.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)


# New tensors


def _filled(g: Writer, shape: Any, value: Any) -> Any:
    return g.op("Expand", g.typed(value, g.result.dtype), shape)


CONVERTERS.update(
    new_zeros=lambda g, x, *shape: _filled(g, _listed(shape), 0),
    new_ones=lambda g, x, *shape: _filled(g, _listed(shape), 1),
    zeros_like=lambda g, x: _filled(g, g.op("Shape", x), 0),
    ones_like=lambda g, x: _filled(g, g.op("Shape", x), 1),
    full_like=lambda g, x, value: _filled(g, g.op("Shape", x), value),
)


@converts()
def _arange(g: Writer, end: Any, dtype: Any = None, device: Any = None) -> Any:
    return g.op("Range", *(g.typed(x, g.result.dtype) for x in (0, end, 1)))


@converts("scatter_add", "scatter_reduce")
def _scatter(g: Writer, x: Any, dim: int, index: Any, src: Any, reduce: str = "none") -> Any:
    kinds = {"none": "none", "sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
    if reduce not in kinds:
        raise unsupported(f"scatter_reduce with {reduce}")
    values = src if isinstance(src, Traced) else _filled(g, g.op("Shape", index), src)
    kind = "add" if g.result.name.startswith("scatter_add") else kinds[reduce]
    return g.op("ScatterElements", x, index, values, axis=dim, reduction=kind)
