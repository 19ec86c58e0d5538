"""The calls that are one of torch.nn's own modules."""

from collections.abc import Callable
from typing import Any

from caffe_on_torch.export.expressions import literal
from caffe_on_torch.export.symbols import Symbol, Training, symbols_in


def _new(kind: str, *args: Any, **options: tuple[Any, Any]) -> str:
    """A constructor's call. Each option is its value, and the default at which it is left out."""
    texts = [literal(_short(x)) for x in args]
    for key, (value, usual) in options.items():
        if _short(value) != usual and (text := literal(_short(value))) != literal(usual):
            texts.append(f"{key}={text}")
    return f"nn.{kind}({', '.join(texts)})"


def _short(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value


def _convolution(kind: str, weight: Any, bias: Any, groups: int, *geometry: Any) -> str:
    rows, columns, *kernel = weight.shape
    channels = (rows, columns * groups) if "Transpose" in kind else (columns * groups, rows)
    stride, pad, dilation = geometry
    return _new(
        f"{kind}{len(kernel)}d",
        *channels,
        tuple(kernel),
        stride=(stride, 1),
        padding=(pad, 0),
        dilation=(dilation, 1),
        groups=(groups, 1),
        bias=(bias is not None, True),
    )


def _conv(x: Any, weight: Any, bias: Any, stride: Any, pad: Any, gap: Any, groups: int) -> str:
    return _convolution("Conv", weight, bias, groups, stride, pad, gap)


def _deconv(x: Any, weight: Any, bias: Any, stride: Any, pad: Any, *others: Any) -> str | None:
    extra, groups, gap = others
    return None if extra else _convolution("ConvTranspose", weight, bias, groups, stride, pad, gap)


def _max_pool(
    x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, **unused: Any
) -> str:
    options = {"padding": (padding, 0), "dilation": (dilation, 1), "ceil_mode": (ceil_mode, False)}
    return _new("MaxPool2d", kernel, stride=(stride, None), **options)


def _avg_pool(
    x: Any, kernel: Any, stride: Any, pad: Any, ceil: bool, count_include_pad: bool
) -> str:
    options = {"ceil_mode": (ceil, False), "count_include_pad": (count_include_pad, True)}
    return _new("AvgPool2d", kernel, stride=(stride, None), padding=(pad, 0), **options)


def _batch_norm(x: Any, mean: Any, variance: Any, weight: Any, *others: Any) -> str | None:
    _, training, momentum, eps = others
    if not (isinstance(training, Training) and 2 <= x.ndim <= 5):
        return None  # the module's statistics always follow the phase
    options = {
        "eps": (eps, 1e-5),
        "momentum": (momentum, 0.1),
        "affine": (weight is not None, True),
    }
    return _new(f"BatchNorm{max(x.ndim - 2, 1)}d", mean.shape[0], **options)


def _dropout(x: Any, p: float, training: Any, inplace: bool) -> str | None:
    return _new("Dropout", p) if isinstance(training, Training) else None


# Each takes the call's arguments as the built-in layers give them.
_MODULES: dict[str, Callable[..., str | None]] = {
    **{f"conv{axes}d": _conv for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": _deconv for axes in (1, 2, 3)},
    "linear": lambda x, w, b: _new("Linear", *w.shape[::-1], bias=(b is not None, True)),
    "max_pool2d": _max_pool,
    "avg_pool2d": _avg_pool,
    "adaptive_avg_pool2d": lambda x, size: _new("AdaptiveAvgPool2d", size),
    "adaptive_max_pool2d": lambda x, size, return_indices: _new("AdaptiveMaxPool2d", size),
    "batch_norm": _batch_norm,
    "local_response_norm": lambda x, size, alpha, beta, k: _new(
        "LocalResponseNorm", size, alpha=(alpha, None), beta=(beta, None), k=(k, 1)
    ),
    "dropout": _dropout,
    "relu": lambda x, inplace: _new("ReLU"),
    "relu6": lambda x, inplace=False: _new("ReLU6"),
    "leaky_relu": lambda x, negative_slope, inplace: _new("LeakyReLU", negative_slope),
    "prelu": lambda x, weight: _new("PReLU", *weight.shape),
    "elu": lambda x, alpha, inplace: _new("ELU", alpha),
    "silu": lambda x, inplace: _new("SiLU"),
    "softplus": lambda x: _new("Softplus"),
    "sigmoid": lambda x: _new("Sigmoid"),
    "tanh": lambda x: _new("Tanh"),
    "softmax": lambda x, dim: _new("Softmax", dim=(dim, None)),
    "flatten": lambda x, start=0, end=-1: _new("Flatten", start_dim=(start, 1), end_dim=(end, -1)),
}


def standard_module(call: Symbol) -> str | None:
    """Source for the module that makes this call on its first argument, if torch has one."""
    others = symbols_in((call.args[1:], call.kwargs))
    if (
        call.name not in _MODULES
        or call.op == "torch.batch_norm"
        or any(x.op != "weight" for x in others)
    ):
        return None
    return _MODULES[call.name](*call.args, **call.kwargs)
