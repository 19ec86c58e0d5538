"""Running a net as Caffe does: layer by layer, with every named blob kept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from caffe_on_torch.blob import Blob
from caffe_on_torch.layers import Layer
from caffe_on_torch.net.backward import plan_backward
from caffe_on_torch.net.module import total_loss
from caffe_on_torch.net.net import Net
from caffe_on_torch.net.passes import tune_each
from caffe_on_torch.net.program import Step
from caffe_on_torch.net.wiring import UNNAMED_TOP


class BlobRunner:
    """Autograd is cut at every blob, so data can be edited, diffs seeded and backward repeated.

    Backward overwrites the diffs of bottoms, and adds to the `grad` of weights.
    """

    def __init__(self, net: Net) -> None:
        self.net = net
        graph = net.graph
        self.blobs: dict[str, Blob] = {}
        self._blob_of: list[Blob] = []
        for value in graph.values:
            if value.name not in self.blobs or value.name == UNNAMED_TOP:
                self.blobs[value.name] = Blob(net._anchor.new_zeros(value.shape))
            self._blob_of.append(self.blobs[value.name])
        for index, weight in graph.loss_weights.items():
            self._blob_of[index].diff.fill_(weight)

        self._plan = plan_backward(graph, net.force_backward)
        self._steps = [Step(node) for node in tune_each(graph, net.device.type).nodes]
        self._tapes: dict[int, tuple[list[Tensor], Sequence[Tensor]]] = {}
        # A layer's node, and then those that refresh the aliases of what it overwrote.
        self._nodes: dict[Layer, list[int]] = {layer: [] for layer in net.layers}
        for index, node in enumerate(graph.nodes):
            if node.layers:
                current = self._nodes[node.layers[0]]
            current.append(index)
        self._read = {value for node in graph.nodes if node.layers for value in node.bottoms}

    def forward(self) -> Tensor:
        """Run every layer, and return the loss."""
        losses = [loss for layer in self.net.layers for loss in self.forward_layer(layer)]
        return total_loss(losses, self.net._anchor)

    def backward(self) -> None:
        for layer in reversed(self.net.layers):
            self.backward_layer(layer)

    def forward_layer(self, layer: Layer) -> list[tuple[Tensor, float]]:
        """Run one layer on what its bottoms hold. Returns its tops that have a loss weight."""
        losses = []
        weights = self.net.graph.loss_weights
        for index in self._nodes[layer]:
            step = self._steps[index]
            flags = self._plan.get(index) or (False,) * len(step.node.bottoms)
            bottoms = [
                self._blob_of[value].data.detach().requires_grad_(flag)
                for value, flag in zip(step.node.bottoms, flags, strict=True)
            ]
            with torch.enable_grad():
                tops = step(step.node.op, list(bottoms))
            self._tapes[index] = bottoms, tops
            for value, top in zip(step.node.tops, tops, strict=True):
                self._blob_of[value].data = top.detach()
                if value in weights:
                    losses.append((top.detach(), weights[value]))
        return losses

    def backward_layer(self, layer: Layer, always: bool = False) -> None:
        """Take the tops' diffs back through one layer, if the loss needs that, or `always`."""
        for index in reversed(self._nodes[layer]):
            if index in self._tapes and (always or index in self._plan):
                self._backward_node(index)

    def _backward_node(self, index: int) -> None:
        node = self._steps[index].node
        bottoms, tops = self._tapes[index]
        if not node.layers:
            if node.tops[0] in self._read:
                written, alias = (self._blob_of[value] for value in node.bottoms)
                written.diff = written.diff + alias.diff.reshape(written.shape)
                alias.diff = torch.zeros_like(alias.diff)
            return
        seeded = [
            (top, self._blob_of[value].diff)
            for value, top in zip(node.tops, tops, strict=True)
            if top.requires_grad
        ]
        if seeded:
            roots, diffs = zip(*seeded, strict=True)
            torch.autograd.backward(roots, diffs, retain_graph=True)
        for value, bottom in zip(node.bottoms, bottoms, strict=True):
            if bottom.requires_grad:
                diff, bottom.grad = bottom.grad, None
                self._blob_of[value].diff = torch.zeros_like(bottom) if diff is None else diff
