"""Timing a net: layer by layer, as `caffe time` does, and whole. Times are in milliseconds."""

import time

import torch

from caffe_on_torch.net.by_blob import BlobRunner
from caffe_on_torch.net.net import Net


def _now(net: Net) -> float:
    if net.device.type == "cuda":
        torch.cuda.synchronize(net.device)
    return time.perf_counter() * 1000


class LayerTimer:
    """Adds up each layer's time. As in Caffe, backward visits layers that no loss needs too."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.runner = BlobRunner(net, every_layer=True)
        self.forward = dict.fromkeys(net.layers, 0.0)
        self.backward = dict.fromkeys(net.layers, 0.0)

    def run(self) -> float:
        start = last = _now(self.net)
        for index, layer in enumerate(self.forward):
            self.runner.forward_range(index, index)
            before, last = last, _now(self.net)
            self.forward[layer] += last - before
        for index, layer in reversed(list(enumerate(self.backward))):
            self.runner.backward_layer(index)
            before, last = last, _now(self.net)
            self.backward[layer] += last - before
        return last - start


def learns(net: Net) -> bool:
    return bool(net.graph.loss_weights) and any(p.requires_grad for p in net.parameters())


def time_whole(net: Net, iterations: int) -> float:
    """The mean time of a tuned pass, with backward if the net `learns`."""
    warm_up = 2
    with torch.set_grad_enabled(learns(net)):
        for iteration in range(warm_up + iterations):
            if iteration == warm_up:
                start = _now(net)
            net.zero_grad()
            loss = net.evaluate().loss
            if loss.requires_grad:
                loss.backward()
    return (_now(net) - start) / iterations
