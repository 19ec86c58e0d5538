"""The choice of precision. By default torch lets cuDNN round convolutions to TF32's 10 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from caffe_on_torch.errors import CaffeError

PRECISIONS = ("fp32", "tf32", "bf16")

_convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
_products: Any = torch.backends.cuda.matmul
_tf32_was_asked = ContextVar("tf32_was_asked", default=False)


def check_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise CaffeError(f"precision is {precision!r}; it must be one of {', '.join(PRECISIONS)}.")
    return precision


def cudnn_may_round() -> bool:
    """Whether it would use TF32 without having been asked to."""
    return _convolutions.fp32_precision == "tf32" and not _tf32_was_asked.get()


@contextmanager
def true_float32() -> Iterator[None]:
    """The setting is process-wide, so it is put back afterwards."""
    before = _convolutions.fp32_precision
    _convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        _convolutions.fp32_precision = before


@contextmanager
def tf32() -> Iterator[None]:
    """Let a GPU's convolutions and matrix products round their operands, for the block only."""
    before, token = (
        (_convolutions.fp32_precision, _products.fp32_precision),
        _tf32_was_asked.set(True),
    )
    _convolutions.fp32_precision = "tf32"
    # By the older switch, which sets both: torch's compiler refuses to run if the two disagree.
    if switched := before[1] != "tf32":
        _products.allow_tf32 = True
    try:
        yield
    finally:
        if switched:
            _products.allow_tf32 = False
        _convolutions.fp32_precision, _products.fp32_precision = before
        _tf32_was_asked.reset(token)
