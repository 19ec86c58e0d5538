"""The base of Caffe's update rules as torch optimizers, and the registry of solver types."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.registry import Registry

SOLVERS: "Registry[type[CaffeOptimizer]]" = Registry("solver type")
register_solver = SOLVERS.register

Group = dict[str, Any]


class CaffeOptimizer(Optimizer):
    """Regularises the gradient, turns it into an update u by a rule, and takes w -= u.

    A group may set Caffe's `lr_mult` and `decay_mult`. Its `lr` may be a tensor, which lets a
    CUDA graph replay the step at a new rate. Subclasses write `updates`.
    """

    # The state of each parameter, in the order of a .solverstate.
    history_names: ClassVar[tuple[str, ...]] = ("history",)
    # The SolverParameter fields that the constructor takes, under the same names.
    solver_fields: ClassVar[tuple[str, ...]] = ("momentum",)

    # torch's wrappers of these two import its compiler, which takes over a second.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    zero_grad = inspect.unwrap(Optimizer.zero_grad)

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float = 0,
        regularization_type: str = "L2",
        **options: float,
    ) -> None:
        if regularization_type not in ("L1", "L2"):
            raise DefinitionError(
                f"regularization_type is {regularization_type!r}; it must be 'L1' or 'L2'."
            )
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "regularization_type": regularization_type,
            "lr_mult": 1.0,
            "decay_mult": 1.0,
            "iteration": 0,  # of `step`, when no solver is counting
        }
        super().__init__(params, defaults | options)

    def updates(
        self, group: Group, rate: Any, gradients: list[Tensor], *history: list[Tensor]
    ) -> list[Tensor]:
        """Advance the history and return u. `gradients` are copies, free to overwrite."""
        raise NotImplementedError

    def effective_rate(self, rate: Any, iteration: int, group: Group | None = None) -> Any:
        """The rate that `updates` gets. Only here may a rule depend on the iteration.

        A solver calls this on the host, so a step that is replayed on a GPU still follows it.
        """
        return rate

    def can_replay(self) -> bool:
        """Whether a step is device work alone, so that a CUDA graph can stand in for it."""
        built_in = type(self).__module__.startswith("caffe_on_torch.solvers.")
        return built_in and not (self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks)

    def history(self, parameter: Tensor) -> list[Tensor]:
        state = self.state[parameter]
        if not state:
            state.update({name: torch.zeros_like(parameter) for name in self.history_names})
        return [state[name] for name in self.history_names]

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        keep_updates: bool = False,
        lr_is_effective: bool = False,
    ) -> Any:
        """With `keep_updates`, each `grad` is left holding u, as a blob's diff is in Caffe.

        A solver has its own iteration count, so it passes `lr` through `effective_rate` itself.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                rate = group["lr"]
                if not lr_is_effective:
                    rate = self.effective_rate(rate, group["iteration"], group)
                    group["iteration"] += 1
                if parameters := [p for p in group["params"] if p.grad is not None]:
                    self._step_group(group, rate * group["lr_mult"], parameters, keep_updates)
        return loss

    def _step_group(
        self, group: Group, rate: Any, parameters: list[Tensor], keep_updates: bool
    ) -> None:
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        history = map(list, zip(*map(self.history, parameters), strict=True))
        decay = group["weight_decay"] * group["decay_mult"]
        if not decay:
            regularised = torch._foreach_mul(gradients, 1)
        else:
            is_l2 = group["regularization_type"] == "L2"
            pull = parameters if is_l2 else torch._foreach_sign(parameters)
            regularised = torch._foreach_add(gradients, pull, alpha=decay)
        updates = self.updates(group, rate, list(regularised), *history)
        torch._foreach_sub_(parameters, updates)
        if keep_updates:
            torch._foreach_copy_(gradients, updates)
