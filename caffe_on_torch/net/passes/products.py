"""Matrix products through oneDNN, which is twice as fast as torch's BLAS on AMD processors."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.layers.linear import InnerProduct
from caffe_on_torch.net.graph import Graph

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
# Below this many multiplications, setting up the call costs more than it saves.
_LEAST_WORK = 2_000_000


def can_use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")  # Winograd's method would multiply its rounding
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, by the faster library."""
    if x.numel() * len(weight) < _LEAST_WORK or not can_use_onednn(x, weight):
        return F.linear(x, weight, bias)
    y = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if not weight.T.is_contiguous():
            weight = weight.contiguous()  # any other strides get a slow reference kernel
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[Tensor | None, ...]:
        (dy,), (x, weight) = diffs, ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            linear(dy, weight.T) if wants_x else None,
            linear(dy.T, x.T) if wants_weight else None,
            dy.sum(0) if wants_bias else None,
        )


@dataclass(frozen=True)
class _FastInnerProduct:
    layer: InnerProduct

    def __call__(self, x: Tensor) -> Tensor:
        return linear(*self.layer.operands(x))


def use_onednn_products(graph: Graph) -> Graph:
    return graph.rewritten(
        {
            index: [replace(node, op=_FastInnerProduct(node.layer))]
            for index, node in enumerate(graph.nodes)
            if type(node.layer) is InnerProduct
        }
    )
