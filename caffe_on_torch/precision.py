"""True float32 on a GPU. By default torch lets cuDNN round convolutions to TF32's 10 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]


def cudnn_may_round() -> bool:
    return _convolutions.fp32_precision == "tf32"


@contextmanager
def true_float32() -> Iterator[None]:
    """The setting is process-wide, so it is put back afterwards."""
    before = _convolutions.fp32_precision
    _convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        _convolutions.fp32_precision = before
