"""The inference-only form of a net."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from caffe_on_torch.devices import working_on
from caffe_on_torch.memory import WatchedWeight
from caffe_on_torch.net.module import GraphModule
from caffe_on_torch.net.passes import freeze, tune_at_rest
from caffe_on_torch.net.replay import Replay

# A replay reuses its buffers, so calls from several threads take turns.
_replaying = threading.Lock()


class FrozenNet(GraphModule):
    """What `Net.freeze` returns. It is called like a Net, and records no gradients."""

    _tune = staticmethod(tune_at_rest)

    def __init__(self, net: GraphModule) -> None:
        """Takes over the layers of `net`."""
        net.eval().requires_grad_(False)
        graph = freeze(net.graph, net.device.type)
        super().__init__(net.source, graph, [x for node in graph.nodes for x in node.layers])
        self._anchor, self.run_options = net._anchor, net.run_options
        self._replay: Replay[dict[str, Tensor]] = Replay()
        self.eval()._watch_weights()

    def _watch_weights(self) -> Self:
        for layer in self._keys:
            for weight in map(layer.storage, range(len(layer.blobs))):
                if type(weight) in (Tensor, torch.nn.Parameter):
                    weight.__class__ = WatchedWeight
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for weight in self.state_dict(keep_vars=True).values():
            # torch.load gives such storage, which would pass for one that NumPy has had.
            if not (weight.untyped_storage().resizable() or weight.is_shared()):
                weight.data = weight.clone()
        self._watch_weights()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._replay, self._tuned = Replay(), {}  # the weights are about to move
        return super()._apply(fn, recurse)._watch_weights()

    def _outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        with torch.set_grad_enabled(False):
            if self._sources or not self.can_replay():
                return super()._outputs(inputs)
            return self._replayed(inputs)

    def _replayed(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        def run(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
            return GraphModule._outputs(self, dict(zip(inputs, tensors, strict=True)))

        tensors = list(inputs.values())
        if not _on_default_stream(self.device):
            return run(tensors)
        with _replaying, working_on(self.device):
            key = (*inputs, self.run_options, torch.is_inference_mode_enabled())
            return {name: top.clone() for name, top in self._replay(run, tensors, key).items()}


def _on_default_stream(device: torch.device) -> bool:
    """On another, the caller may be capturing a graph, or running calls side by side."""
    return torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
