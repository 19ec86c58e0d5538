"""Settings of the whole process, which the command owns and the library leaves alone."""

import signal
from collections import deque
from types import FrameType

import click
import torch

from caffe_on_torch.devices import choose_device, gpu
from caffe_on_torch.distributed import launched_as, local_rank
from caffe_on_torch.errors import CaffeError
from caffe_on_torch.solvers import Action

from .flags import split
from .workers import orphaned


def gpus(flag: str) -> list[torch.device]:
    """The devices of a --gpu flag."""
    if flag == "all":
        return [gpu(index) for index in range(max(torch.cuda.device_count(), 1))]
    try:
        return [gpu(int(index)) for index in split(flag)]
    except ValueError:
        raise click.UsageError(f"--gpu is {flag!r}; give a GPU's number, or `all`.") from None


def first_device(flag: str | None) -> torch.device:
    """Caffe's test and time use the first GPU of a list."""
    return choose_device(next(iter(gpus(flag or "")), None))


def workers_needed(flag: str | None) -> int:
    """How many processes `cot train` must start: none if this one will do, or is one of them."""
    devices = gpus(flag or "")
    if len(set(devices)) < len(devices):
        raise click.UsageError(f"--gpu is {flag!r}; name each GPU once.")
    return len(devices) if len(devices) > 1 and not launched_as() else 0


def own_gpu(flag: str | None) -> torch.device | None:
    """The ranks of a machine take the flag's GPUs in turn."""
    devices, place = gpus(flag or ""), local_rank() or 0
    if 0 < len(devices) <= place:
        raise CaffeError(
            f"--gpu {flag} names {len(devices)} GPUs, but this is process {place + 1} on its "
            "machine. Name one GPU for each process."
        )
    return devices[place] if devices else None


class Signals:
    """Queues what signals ask for, so that the solver acts between iterations."""

    def __init__(self, sigint_effect: str, sighup_effect: str) -> None:
        self._asked: deque[Action] = deque()
        self._effects = {
            "SIGINT": sigint_effect,
            "SIGHUP": sighup_effect,
            "SIGTERM": "snapshot and stop",
        }
        for name in self._effects:
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._asked.append(Action(self._effects[signal.Signals(number).name]))

    def poll(self) -> Action:
        if self._asked:
            return self._asked.popleft()
        return Action.STOP if orphaned() else Action.NONE
