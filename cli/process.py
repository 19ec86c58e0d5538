"""Settings of the whole process, which the command owns and the library leaves alone."""

import signal
from collections import deque
from types import FrameType

import click
import torch

from caffe_on_torch.devices import gpu
from caffe_on_torch.errors import CaffeError
from caffe_on_torch.solvers import Action

from .flags import split


def gpus(flag: str) -> list[torch.device]:
    """The devices of a --gpu flag."""
    if flag == "all":
        return [gpu(index) for index in range(max(torch.cuda.device_count(), 1))]
    try:
        return [gpu(int(index)) for index in split(flag)]
    except ValueError:
        raise click.UsageError(f"--gpu is {flag!r}; give a GPU's number, or `all`.") from None


def one_gpu(flag: str | None) -> torch.device | None:
    devices = gpus(flag or "")
    if len(devices) > 1:
        raise CaffeError(f"--gpu {flag}: training on several GPUs is not supported. Name one.")
    return devices[0] if devices else None


class Signals:
    """Queues what signals ask for, so that the solver acts between iterations."""

    def __init__(self, sigint_effect: str, sighup_effect: str) -> None:
        self._asked: deque[Action] = deque()
        self._effects = {"SIGINT": sigint_effect, "SIGHUP": sighup_effect, "SIGTERM": "stop"}
        for name in self._effects:
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._asked.append(Action(self._effects[signal.Signals(number).name]))

    def poll(self) -> Action:
        return self._asked.popleft() if self._asked else Action.NONE
