"""Averaging a net's outputs over batches, and printing them as Caffe does."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.indices import IndexWatch
from caffe_on_torch.net import BlobRunner, Net
from caffe_on_torch.net.module import Evaluation
from caffe_on_torch.net.recorder import Recorder


def average(
    net: Net,
    batches: int,
    after_batch: Callable[[int, Evaluation], bool],
    recorder: Recorder | None = None,
    at_rest: bool = True,
) -> Evaluation | None:
    """The mean loss and outputs; None as soon as `after_batch` returns False.

    `at_rest` promises that `after_batch` leaves the weights alone.
    """
    sums: list[Tensor] = []
    if net.debug_info and not recorder:
        recorder = Recorder(BlobRunner(net))
    with (recorder or net).at_rest() if at_rest else torch.no_grad(), IndexWatch().watching():
        for batch in range(batches):
            result = (recorder or net).evaluate()
            if recorder:
                recorder.publish()
            values = [result.loss, *result.outputs.values()]
            if not sums:
                sums = [value.clone() for value in values]
            elif [value.numel() for value in values] != [total.numel() for total in sums]:
                raise DefinitionError(
                    f"{net.source}: the outputs change size between batches, so they cannot be "
                    "averaged. End the net in losses and accuracies."
                )
            else:
                torch._foreach_add_(
                    sums, [v.reshape(s.shape) for v, s in zip(values, sums, strict=True)]
                )
            if not after_batch(batch, result):
                return None
    loss, *outputs = [total / batches for total in sums]
    return Evaluation(loss, dict(zip(net.output_names, outputs, strict=True)))


def describe(net: Net, outputs: Mapping[str, Tensor], weighted: bool = True) -> Iterator[str]:
    """One line for each element of each output."""
    for name, top in outputs.items():
        weight = net.graph.loss_weights.get(net.graph.outputs[name]) if weighted else None
        for value in top.flatten().tolist():
            share = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            yield f"{name} = {value:g}{share}"
