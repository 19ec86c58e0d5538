"""An iteration on a GPU as two CUDA graphs: the gradients, and the update."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from caffe_on_torch.net import Net
from caffe_on_torch.net.module import Evaluation
from caffe_on_torch.net.replay import Replay
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.solvers.optimizer import CaffeOptimizer
from caffe_on_torch.solvers.update import Update


class ReplayedUpdate(Update):
    """Data layers run as usual and feed the graphs. Whatever a replay would miss ends it."""

    def __init__(self, net: Net, optimizer: CaffeOptimizer, param: Message) -> None:
        super().__init__(net, optimizer, param)
        self._gradients: Replay[tuple[Evaluation, list[Tensor | None]]] = Replay()
        self._update: Replay[tuple[Tensor | None, list[Tensor | None]]] = Replay()
        self._rate = torch.zeros((), device=net.device)

    def _weights(self) -> Hashable:
        return tuple((tensor.data_ptr(), tensor.requires_grad) for tensor in self.tensors)

    def compute_gradients(self, batches: Sequence[dict[int, Tensor]] | None = None) -> Evaluation:
        hooked = self.before_last_pass or any(tensor._backward_hooks for tensor in self.tensors)
        if hooked or not self.passes.can_replay():
            return super().compute_gradients()
        fetched = [self.passes.fetch() for _ in range(self.param.iter_size)]

        def passes(inputs: Sequence[Tensor]) -> tuple[Evaluation, list[Tensor | None]]:
            tops = iter(inputs)
            result = Update.compute_gradients(self, [{v: next(tops) for v in f} for f in fetched])
            return result, [tensor.grad for tensor in self.tensors]

        phases = tuple(layer.training for layer in self.net.layers)
        key = (self._weights(), self.passes, phases, self.net.run_options)
        result, gradients = self._gradients(passes, [x for f in fetched for x in f.values()], key)
        self._show(gradients)
        return result._replace(loss=result.loss.clone())

    def apply(self, rate: float | Tensor) -> None:
        optimizer, param = self.optimizer, self.param
        if not optimizer.can_replay():
            super().apply(rate)
            return

        def update(_: Sequence[Tensor]) -> tuple[Tensor | None, list[Tensor | None]]:
            Update.apply(self, self._rate)
            return self.norm, [tensor.grad for tensor in self.tensors]

        key = (
            self._weights(),
            tuple(t.grad is not None and t.grad.data_ptr() for t in self.tensors),
            tuple(h.data_ptr() for t in self.tensors for h in optimizer.history(t)),
            tuple(
                v for g in optimizer.param_groups for k, v in g.items() if k not in ("params", "lr")
            ),
            (param.clip_gradients, param.iter_size, self.keep_updates),
        )
        self._rate.fill_(rate)
        self.norm, diffs = self._update(update, [], key)
        self._show(diffs)

    def _show(self, gradients: list[Tensor | None]) -> None:
        """A replay fills these tensors, but runs none of the Python that assigns them."""
        for tensor, gradient in zip(self.tensors, gradients, strict=True):
            tensor.grad = gradient
