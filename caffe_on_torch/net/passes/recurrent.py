"""RNN and LSTM with backward passes of their own.

Only what depends on the neighbouring step stays in the loops. The rest, the gradient of the hidden
weights above all, is done for all steps at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.layers.recurrent import LSTM, RNN, Scan
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.passes.products import linear

# These give dy * (1 - y^2) and dy * y * (1 - y).
_through_tanh, _through_sigmoid = torch.ops.aten.tanh_backward, torch.ops.aten.sigmoid_backward


def scan_by_hand(graph: Graph) -> Graph:
    return graph.rewritten(
        {
            index: [replace(node, op=partial(node.layer.run, linear, function.apply))]
            for index, node in enumerate(graph.nodes)
            for kind, function in ((RNN, _RNNScan), (LSTM, _LSTMScan))
            if isinstance(node.layer, RNN | LSTM) and type(node.layer) is kind
        }
    )


class _RNNScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, cont: Tensor, weight: Tensor, h0: Tensor) -> tuple[Tensor]:
        every_h, h = drive.clone(memory_format=torch.contiguous_format), h0
        for z, goes_on in zip(every_h, cont, strict=True):
            h = z.add_(linear(goes_on * h, weight)).tanh_()
        ctx.save_for_backward(drive, cont, weight, h0, every_h)
        return (every_h,)

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[Tensor | None, ...]:
        _, cont, weight, h0, every_h = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _by_autograd(RNN.scan, ctx.saved_tensors[:4], diffs)
        every_dz, dh, transposed = 1 - every_h * every_h, torch.zeros_like(h0), weight.T
        for dz, dy, goes_on in _backwards(every_dz, diffs[0], cont):
            dh = linear(dz.mul_(dh.add_(dy)), transposed).mul_(goes_on)
        return every_dz, None, _weight_diff(ctx, every_dz, cont, h0, every_h), dh


class _LSTMScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        drive, cont, weight, h, c = inputs
        gates = drive.clone(memory_format=torch.contiguous_format)
        every_h, kept, squashed = (drive.new_empty(len(drive), *h.shape) for _ in range(3))
        sigmoids = gates[..., : 3 * h.shape[1]]
        steps = zip(gates, sigmoids, *gates.chunk(4, 2), cont, every_h, kept, squashed, strict=True)
        for z, ifo, i, f, o, g, goes_on, new_h, old_c, tanh_c in steps:
            z.add_(linear(goes_on * h, weight))
            ifo.sigmoid_()
            c = torch.mul(goes_on, c, out=old_c).mul(f).addcmul_(i, g.tanh_())
            h = torch.mul(o, torch.tanh(c, out=tanh_c), out=new_h)
        ctx.save_for_backward(*inputs, every_h, gates, kept, squashed)
        return every_h, c

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[Tensor | None, ...]:
        _, cont, weight, h0, _, every_h, gates, kept, squashed = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _by_autograd(LSTM.scan, ctx.saved_tensors[:5], diffs)
        i, f, o, g = gates.chunk(4, 2)
        # So far the factors on dc, dc, dh and dc. The loop multiplies them in.
        every_dz = torch.empty_like(gates)
        di, df, do, dg = every_dz.chunk(4, 2)
        _through_sigmoid(g, i, grad_input=di)
        _through_sigmoid(kept, f, grad_input=df)
        _through_sigmoid(squashed, o, grad_input=do)
        _through_tanh(i, g, grad_input=dg)
        dh, dc, transposed = torch.zeros_like(h0), diffs[1].clone(), weight.T
        steps = _backwards(every_dz, diffs[0], _through_tanh(o, squashed), f * cont, cont)
        for dz, dy, h_by_c, c_by_old_c, goes_on in steps:
            dc.addcmul_(dh.add_(dy), h_by_c)
            dz.mul_(torch.cat([dc, dc, dh, dc], 1))
            dh = linear(dz, transposed).mul_(goes_on)
            dc.mul_(c_by_old_c)
        return every_dz, None, _weight_diff(ctx, every_dz, cont, h0, every_h), dh, dc


def _backwards(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*sequences, strict=True))[::-1]


def _weight_diff(ctx: Any, dz: Tensor, cont: Tensor, h0: Tensor, h: Tensor) -> Tensor | None:
    if not ctx.needs_input_grad[2]:
        return None
    fed_back = torch.cat([h0[None], h[:-1]]).mul_(cont)
    return linear(dz.flatten(0, 1).T, fed_back.flatten(0, 1).T)


def _by_autograd(
    scan: Scan, inputs: Sequence[Tensor], diffs: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    """For a caller who wants second derivatives."""
    # Through views, so that a weight that also made another input counts only for its use here.
    inputs = [x.view_as(x) for x in inputs]
    wanted = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(scan(*inputs), wanted, diffs, create_graph=True))
    return tuple(next(found) if x.requires_grad else None for x in inputs)
