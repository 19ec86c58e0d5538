"""Caffe's update rules. g is the regularised gradient, a the rate, and u the update."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from caffe_on_torch.solvers.optimizer import CaffeOptimizer, Group, register_solver


@register_solver("SGD")
class SGD(CaffeOptimizer):
    """h = momentum * h + a * g; u = h.

    torch.optim.SGD keeps the rate outside the history, so the two part when the rate changes.
    """

    def __init__(self, params: ParamsT, lr: float, momentum: float = 0, **common: Any) -> None:
        super().__init__(params, lr, momentum=momentum, **common)

    def updates(
        self, group: Group, rate: Any, gradients: list[Tensor], *history: list[Tensor]
    ) -> list[Tensor]:
        (h,) = history
        torch._foreach_mul_(gradients, rate)
        torch._foreach_mul_(h, group["momentum"])
        torch._foreach_add_(h, gradients)
        return h

    def _step_group(self, group: Group, parameters: list[Tensor], keep_updates: bool) -> None:
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        history = [self.history(parameter)[0] for parameter in parameters]
        fusable = (
            type(self) is SGD
            and not keep_updates
            and group["momentum"]
            and group["regularization_type"] == "L2"
            and all(map(_suits_fused_kernel, parameters, gradients, history))
        )
        if not fusable:
            super()._step_group(group, parameters, keep_updates)
            return
        # torch's one-pass kernel has h = momentum * h + (1 - dampening) * g; w -= lr * h.
        torch._fused_sgd_(
            parameters,
            gradients,
            history,
            weight_decay=group["weight_decay"] * group["decay_mult"],
            momentum=group["momentum"],
            lr=1.0,
            dampening=1 - float(group["lr"]) * group["lr_mult"],
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )
        torch.autograd.graph.increment_version(parameters)


def _suits_fused_kernel(parameter: Tensor, gradient: Tensor, history: Tensor) -> bool:
    """It walks the three as flat memory. Only on the CPU does it keep dampening in double."""
    return (
        parameter.is_cpu
        and parameter.dtype in (torch.float32, torch.float64)
        and not gradient.is_sparse
        and any(
            all(x.is_contiguous(memory_format=layout) for x in (parameter, gradient, history))
            for layout in (torch.contiguous_format, torch.channels_last)
        )
    )
