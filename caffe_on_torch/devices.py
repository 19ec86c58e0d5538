"""Choosing the device to run on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from caffe_on_torch.distributed import local_rank
from caffe_on_torch.errors import CaffeError
from caffe_on_torch.precision import tf32, true_float32
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message

log = logging.getLogger(__name__)


@contextmanager
def working_on(device: torch.device, precision: str = "fp32") -> Iterator[None]:
    """On a GPU, make it the current one and use TF32 only if asked to, for the block only."""
    if device.type == "cuda":
        with torch.cuda.device(device), tf32() if precision == "tf32" else true_float32():
            yield
    else:
        yield


def add_anchor(module: torch.nn.Module) -> None:
    """Give it `_anchor`, an empty tensor that follows .to() and .double() even with no weights."""
    module.register_buffer("_anchor", torch.empty(0, dtype=torch.float32), persistent=False)


def gpu(index: int) -> torch.device:
    count = torch.cuda.device_count()
    if not 0 <= index < count:
        found = f"has {count}, numbered from 0" if count else "has none that PyTorch can use"
        raise CaffeError(f"there is no GPU {index}: this machine {found}. Choose another device.")
    return torch.device("cuda", index)


def choose_device(asked: torch.device | str | None, solver: Message | None = None) -> torch.device:
    """The device that was asked for, or else the solver's, or else the CPU.

    Under a launcher such as torchrun, the ranks of a machine take its GPUs in turn.
    """
    device = torch.device("cpu" if asked is None else asked)
    # GPU is the field's default, but Caffe acts on it only where it is written out.
    written = solver is not None and solver.HasField("solver_mode")
    if asked is None and solver and written and schema.enum_name(solver, "solver_mode") == "GPU":
        if not torch.cuda.is_available():
            log.warning("The solver says solver_mode: GPU, but there is no GPU. Using the CPU.")
            return device
        device = torch.device("cuda", max(solver.device_id, 0) + (local_rank() or 0))
    if device.type == "cuda":
        current = torch.cuda.current_device() if torch.cuda.is_available() else 0
        device = gpu(next(i for i in (device.index, local_rank(), current) if i is not None))
        log.info(f"GPU {device.index}: {torch.cuda.get_device_name(device)}")
    elif device.type == "cpu":
        log.info("Use CPU.")
    return device
