"""The lines that a solver logs about its progress, in Caffe's words."""

import logging
import time
from collections.abc import Mapping

from torch import Tensor

from caffe_on_torch.net import Net
from caffe_on_torch.solvers import scores

log = logging.getLogger(__name__)


class Pace:
    """Times the iterations from one display to the next."""

    def __init__(self, iteration: int) -> None:
        self._iteration, self._time = iteration, time.perf_counter()

    def display(self, iteration: int, interval: int, loss: float | None) -> None:
        now = time.perf_counter()
        seconds = now - self._time
        log.info(
            f"Iteration {iteration} ({(iteration - self._iteration) / seconds:g} iter/s, "
            f"{round(seconds, 3):g}s/{interval} iters), loss = {loss:g}"
        )
        self._iteration, self._time = iteration, now


def outputs(kind: str, net: Net, values: Mapping[str, Tensor]) -> None:
    for index, line in enumerate(scores.describe(net, values)):
        log.info(f"    {kind} net output #{index}: {line}")


def clipping(norm: float, limit: float) -> None:
    if norm > limit:
        log.info(
            f"Gradient clipping: scaling down gradients (L2 norm {norm:g} > {limit:g}) "
            f"by scale factor {limit / norm:g}"
        )
