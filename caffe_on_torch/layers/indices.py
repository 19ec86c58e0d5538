"""Indices that arrive as floats in a blob: labels, words, rows."""

import torch
from torch import Tensor


def out_of_range(indices: Tensor, count: int) -> int | None:
    """One of the indices that is not in [0, count), if there is any."""
    # Reading them from a GPU would stall it; there, the kernel that uses them stops the run.
    if not indices.is_cpu or torch.compiler.is_compiling() or not indices.numel():
        return None
    return next((index for index in map(int, indices.aminmax()) if not 0 <= index < count), None)
