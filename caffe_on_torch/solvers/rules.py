"""Caffe's update rules. g is the regularised gradient, a the rate, and u the update.

Options have the names and defaults of a solver file, so `momentum` is 0 even for Adam.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from caffe_on_torch.errors import DefinitionError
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
        _gather_momentum(h, gradients, rate, group["momentum"])
        return h

    def _step_group(
        self, group: Group, rate: Any, parameters: list[Tensor], keep_updates: bool
    ) -> None:
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        history = [self.history(parameter)[0] for parameter in parameters]
        fusable = (
            type(self) is SGD
            and group["momentum"]
            and group["regularization_type"] == "L2"
            and all(map(_suits_fused_kernel, parameters, gradients, history))
        )
        if not fusable:
            super()._step_group(group, rate, parameters, keep_updates)
            return
        # torch's one-pass kernel has h = momentum * h + (1 - dampening) * g; w -= lr * h.
        torch._fused_sgd_(
            parameters,
            gradients,
            history,
            weight_decay=group["weight_decay"] * group["decay_mult"],
            momentum=group["momentum"],
            lr=1.0,
            dampening=1 - float(rate),
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )
        torch.autograd.graph.increment_version(parameters)
        if keep_updates:
            torch._foreach_copy_(gradients, history)


@register_solver("Nesterov")
class Nesterov(CaffeOptimizer):
    """h = momentum * h + a * g; u = momentum * h + a * g, with the new h.

    torch.optim.SGD(nesterov=True) keeps the rate outside the history, and refuses momentum 0.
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
        torch._foreach_add_(gradients, h, alpha=group["momentum"])
        return gradients


@register_solver("AdaGrad")
class AdaGrad(CaffeOptimizer):
    """h = h + g^2; u = a * g / (sqrt(h) + delta).

    This is torch.optim.Adagrad with eps = delta.
    """

    solver_fields = ("delta", "momentum")

    def __init__(
        self, params: ParamsT, lr: float, delta: float = 1e-8, momentum: float = 0, **common: Any
    ) -> None:
        _check_no_momentum("AdaGrad", momentum)
        super().__init__(params, lr, delta=delta, **common)

    def updates(
        self, group: Group, rate: Any, gradients: list[Tensor], *history: list[Tensor]
    ) -> list[Tensor]:
        (h,) = history
        torch._foreach_addcmul_(h, gradients, gradients)
        torch._foreach_div_(gradients, _root_plus(h, group["delta"]))
        torch._foreach_mul_(gradients, rate)
        return gradients


@register_solver("RMSProp")
class RMSProp(CaffeOptimizer):
    """h = rms_decay * h + (1 - rms_decay) * g^2; u = a * g / (sqrt(h) + delta).

    This is torch.optim.RMSprop with alpha = rms_decay and eps = delta.
    """

    solver_fields = ("rms_decay", "delta", "momentum")

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        rms_decay: float = 0.99,
        delta: float = 1e-8,
        momentum: float = 0,
        **common: Any,
    ) -> None:
        _check_no_momentum("RMSProp", momentum)
        _check_decays(rms_decay=rms_decay)
        super().__init__(params, lr, rms_decay=rms_decay, delta=delta, **common)

    def updates(
        self, group: Group, rate: Any, gradients: list[Tensor], *history: list[Tensor]
    ) -> list[Tensor]:
        (h,) = history
        _average_squares(h, gradients, group["rms_decay"])
        torch._foreach_div_(gradients, _root_plus(h, group["delta"]))
        torch._foreach_mul_(gradients, rate)
        return gradients


@register_solver("AdaDelta")
class AdaDelta(CaffeOptimizer):
    """h = momentum * h + (1 - momentum) * g^2; e = g * sqrt((k + delta) / (h + delta));
    k = momentum * k + (1 - momentum) * e^2; u = a * e.

    This is torch.optim.Adadelta with rho = momentum and eps = delta.
    """

    history_names = ("history", "update_history")
    solver_fields = ("momentum", "delta")

    def __init__(
        self, params: ParamsT, lr: float, momentum: float = 0, delta: float = 1e-8, **common: Any
    ) -> None:
        super().__init__(params, lr, momentum=momentum, delta=delta, **common)

    def updates(
        self, group: Group, rate: Any, gradients: list[Tensor], *history: list[Tensor]
    ) -> list[Tensor]:
        h, k = history
        _average_squares(h, gradients, group["momentum"])
        ratio = torch._foreach_add(k, group["delta"])
        torch._foreach_div_(ratio, torch._foreach_add(h, group["delta"]))
        torch._foreach_sqrt_(ratio)
        torch._foreach_mul_(gradients, ratio)
        _average_squares(k, gradients, group["momentum"])
        torch._foreach_mul_(gradients, rate)
        return gradients


@register_solver("Adam")
class Adam(CaffeOptimizer):
    """h = momentum * h + (1 - momentum) * g; k = momentum2 * k + (1 - momentum2) * g^2;
    u = a * sqrt(1 - momentum2^t) / (1 - momentum^t) * h / (sqrt(k) + delta), t = iteration + 1.

    torch.optim.Adam corrects k before it adds eps, so its eps is delta / sqrt(1 - momentum2^t).
    It also counts t for each parameter, and only the steps in which that has a gradient.
    """

    history_names = ("history", "square_history")
    solver_fields = ("momentum", "momentum2", "delta")

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0,
        momentum2: float = 0.999,
        delta: float = 1e-8,
        **common: Any,
    ) -> None:
        _check_decays(momentum=momentum, momentum2=momentum2)
        super().__init__(params, lr, momentum=momentum, momentum2=momentum2, delta=delta, **common)

    def effective_rate(self, rate: Any, iteration: int, group: Group | None = None) -> Any:
        group, t = group or self.param_groups[0], iteration + 1
        return rate * math.sqrt(1 - group["momentum2"] ** t) / (1 - group["momentum"] ** t)

    def updates(
        self, group: Group, rate: Any, gradients: list[Tensor], *history: list[Tensor]
    ) -> list[Tensor]:
        h, k = history
        torch._foreach_lerp_(h, gradients, 1 - group["momentum"])
        _average_squares(k, gradients, group["momentum2"])
        torch._foreach_copy_(gradients, h)
        torch._foreach_div_(gradients, _root_plus(k, group["delta"]))
        torch._foreach_mul_(gradients, rate)
        return gradients


def _gather_momentum(h: list[Tensor], gradients: list[Tensor], rate: Any, momentum: float) -> None:
    """h = momentum * h + a * g, which leaves a * g in `gradients`."""
    torch._foreach_mul_(gradients, rate)
    torch._foreach_mul_(h, momentum)
    torch._foreach_add_(h, gradients)


def _average_squares(average: list[Tensor], values: list[Tensor], decay: float) -> None:
    torch._foreach_mul_(average, decay)
    torch._foreach_addcmul_(average, values, values, value=1 - decay)


def _root_plus(squares: list[Tensor], delta: float) -> tuple[Tensor, ...]:
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, delta)
    return roots


def _check_no_momentum(kind: str, momentum: float) -> None:
    if momentum:
        raise DefinitionError(f"momentum is {momentum:g}, but {kind} has none. Remove it.")


def _check_decays(**decays: float) -> None:
    for name, value in decays.items():
        if not 0 <= value < 1:
            raise DefinitionError(f"{name} is {value:g}; it must be at least 0 and below 1.")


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
