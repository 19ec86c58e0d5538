"""The arithmetic of one iteration: forward and backward passes, clipping, and the update."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.allocator import Headroom
from caffe_on_torch.net import Net
from caffe_on_torch.net.module import Evaluation
from caffe_on_torch.net.recorder import Recorder
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.solvers.optimizer import SOLVERS, CaffeOptimizer


def make_optimizer(net: Net, param: Message) -> CaffeOptimizer:
    """The solver's rule over the whole learnable list, grouped by multipliers."""
    rule = SOLVERS.find(param.type)
    members: dict[tuple[float, float], list[Tensor]] = {}
    for learnable in net.learnables:
        key = (learnable.spec.lr_mult, learnable.spec.decay_mult)
        members.setdefault(key, []).append(learnable.tensor)
    groups = [
        {"params": tensors, "lr_mult": lr_mult, "decay_mult": decay_mult}
        for (lr_mult, decay_mult), tensors in members.items()
    ]
    return rule(
        groups or [{"params": []}],
        param.base_lr,
        weight_decay=param.weight_decay,
        regularization_type=param.regularization_type,
        **{field: getattr(param, field) for field in rule.solver_fields},
    )


def _bytes_of_a_step(net: Net) -> int:
    """More than its values, their gradients and the kernels' scratch memory come to."""
    values = sum(math.prod(value.shape) for value in set(net.graph.values))
    return 4 * 3 * (values + sum(x.numel() for x in net.parameters())) + 2**27


class Update:
    """Nothing here reads a value from the device."""

    def __init__(self, net: Net, optimizer: CaffeOptimizer, param: Message) -> None:
        self.net, self.optimizer, self.param = net, optimizer, param
        self.passes: Net | Recorder = net
        self.keep_updates: bool = param.snapshot_diff  # in each weight's diff, as Caffe does
        self.tensors = [learnable.tensor for learnable in net.learnables]
        self.norm: Tensor | None = None  # of the last gradients, before clipping
        self.before_last_pass: Callable[[], object] | None = None
        self._headroom = Headroom(_bytes_of_a_step(net) if net.device.type == "cpu" else 0)
        self._zeros: dict[int, Tensor] = {}
        fields = ("weight_decay", "regularization_type", *optimizer.solver_fields)
        self._options = {field: getattr(param, field) for field in fields}

    def follow_edits(self) -> None:
        """Pass on to the optimizer what a script has changed in the solver's parameters."""
        for field, before in self._options.items():
            if (value := getattr(self.param, field)) != before:
                self._options[field] = value
                for group in self.optimizer.param_groups:
                    group[field] = value

    def gradients_from(self, callbacks: Sequence[Callable[[], object]]) -> list[Tensor | None]:
        """Call these with cleared diffs, as Caffe does, and return what they leave there."""
        if not callbacks:
            return []
        for tensor in self.tensors:
            tensor.grad = None
        for callback in callbacks:
            callback()
        return [tensor.grad for tensor in self.tensors]

    def add_gradients(self, gradients: list[Tensor | None]) -> None:
        for tensor, gradient in zip(self.tensors, gradients, strict=False):
            if gradient is not None:
                tensor.grad = gradient if tensor.grad is None else tensor.grad.add_(gradient)

    def compute_gradients(self, batches: Sequence[dict[int, Tensor]] | None = None) -> Evaluation:
        """Sum the gradients of iter_size passes. Gives their mean loss and the last outputs."""
        for tensor in self.tensors:
            tensor.grad = None
        losses = []
        for number, fetched in enumerate(batches or [{}] * self.param.iter_size, 1):
            if self.before_last_pass and number == self.param.iter_size:
                self.before_last_pass()
            with torch.enable_grad():
                loss, outputs = self.passes.evaluate(fetched=fetched)
            if loss.requires_grad:
                loss.backward()
            losses.append(loss.detach())
        mean = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        return Evaluation(mean, {name: top.detach() for name, top in outputs.items()})

    def apply(self, rate: float | Tensor) -> None:
        param = self.param
        gradients: list[Any] = [t.grad for t in self.tensors if t.grad is not None]
        if gradients and param.clip_gradients >= 0:
            # Of the summed gradients: Caffe clips before it divides by iter_size.
            self.norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            factor = torch.where(
                self.norm > param.clip_gradients, param.clip_gradients / self.norm, 1
            )
            torch._foreach_mul_(gradients, factor / param.iter_size)
        elif gradients and param.iter_size > 1:
            torch._foreach_mul_(gradients, 1 / param.iter_size)
        # Caffe updates every blob, so one that the loss does not reach still decays.
        for index, tensor in enumerate(self.tensors):
            if tensor.grad is None:
                if index not in self._zeros or self.keep_updates:
                    self._zeros[index] = torch.zeros_like(tensor)
                tensor.grad = self._zeros[index]
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step(keep_updates=self.keep_updates, lr_is_effective=True)
