"""Stopping a run whose loss or weights are no longer finite, and finding where that began."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.errors import DivergenceError
from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.indices import IndexWatch
from caffe_on_torch.net import Net
from caffe_on_torch.net.program import several

_ADVICE = "Lower base_lr, set clip_gradients, or check the data. Earlier snapshots are untouched."
_MOST_UNCHECKED = 1000


class LossWatch:
    """Checks each loss at once on the CPU. A GPU's wait for `check`, so that no step stalls."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.indices = IndexWatch()
        self._sources = [node.layers[0] for node in net.graph.nodes if node.is_source]
        self._positions: list[dict[str, Any]] = []
        self._unchecked: list[tuple[int, Tensor]] = []

    def before_passes(self) -> None:
        self._positions = [layer.run_state() for layer in self._sources]

    def after_passes(self, iteration: int, loss: Tensor, passes: int) -> None:
        """Call before the update, while the weights are those that gave the loss."""
        if not loss.is_cpu:
            self._unchecked.append((iteration, loss))
            if len(self._unchecked) >= _MOST_UNCHECKED:
                self.check()
        elif not math.isfinite(value := loss.item()):
            raise _diverged(iteration, value, self._repeat(passes))

    def check(self) -> None:
        self.indices.check()
        unchecked, self._unchecked = self._unchecked, []
        values = torch.stack([loss for _, loss in unchecked]).tolist() if unchecked else []
        for (iteration, _), value in zip(unchecked, values, strict=True):
            if not math.isfinite(value):
                hint = " To find the layer where it begins, resume on the CPU."
                raise _diverged(iteration, value, hint)

    def _repeat(self, passes: int) -> str:
        """Run the iteration's batches again, one layer at a time."""
        if self.net.graph.inputs:
            return ""
        for source, position in zip(self._sources, self._positions, strict=True):
            if position:
                source.set_run_state(position)
        culprits: list[Layer] = []

        def watch(layer: Any, _: Any, tops: Tensor | Sequence[Tensor] | None) -> None:
            if not all(map(_is_finite, several(tops))):
                culprits.append(layer)

        hooks = [layer.register_forward_hook(watch) for layer in self.net.layers]
        try:
            with torch.no_grad():
                for _ in range(passes):
                    self.net.evaluate()
        finally:
            for hook in hooks:
                hook.remove()
        return f" The first such value comes from {culprits[0].place}." if culprits else ""


def check_weights(net: Net, iteration: int) -> None:
    for learnable in net.learnables:
        if not _is_finite(learnable.tensor):
            raise DivergenceError(
                f"{learnable.users[0][0].place}: its weights are not finite at iteration "
                f"{iteration}, so no snapshot is written. {_ADVICE}"
            )


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(map(math.isfinite, tensor.detach().aminmax()))


def _diverged(iteration: int, loss: float, origin: str) -> DivergenceError:
    return DivergenceError(f"the loss is {loss} at iteration {iteration}.{origin} {_ADVICE}")
