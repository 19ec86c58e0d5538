"""What Caffe keeps for each thread (mode, device, random numbers) and for the process (its log)."""

import functools
import logging
import os
import threading
import time

import torch

from caffe_on_torch import allocator, glog
from caffe_on_torch.data.shards import WHOLE, Shard
from caffe_on_torch.devices import gpu
from caffe_on_torch.distributed import Team, find_team, launched_as, local_rank
from caffe_on_torch.layers import LAYERS
from caffe_on_torch.rng import RandomStream

_log = logging.getLogger("caffe_on_torch")


class _Thread(threading.local):
    uses_gpu: bool | None = None  # until a mode is set, nets stay where they are
    multiprocess = False

    def __init__(self) -> None:
        self.stream = RandomStream()
        self.device_id = local_rank() or 0
        self.solver_rank, self.solver_count = launched_as() or WHOLE


thread = _Thread()


@functools.cache
def _survive_forks() -> None:
    """Scripts use multiprocessing after making a net, and OpenMP's threads hang a forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def start() -> None:
    """Make the process behave as Caffe's, once it has a net. Logging that is set up stays."""
    allocator.keep_freed_memory()
    _survive_forks()
    if not _log.handlers and _log.level == logging.NOTSET:
        level = os.environ.get("GLOG_minloglevel", "")  # noqa: SIM112
        init_log(int(level) if level.isdecimal() else 0)


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Log from this level up: 0 is everything, 1 warnings, 2 errors."""
    glog.start(os.environ.get("GLOG_log_dir"), level)  # noqa: SIM112
    _log.propagate = False
    if not stderr:
        _log.handlers[0].setLevel(logging.ERROR)


def log(message: str) -> None:
    start()
    _log.info(message, stacklevel=2)


def device(current: torch.device | None = None) -> torch.device:
    """Where this thread runs a net that is now on `current`."""
    if thread.uses_gpu:
        return torch.device("cuda", thread.device_id)
    return current if current and thread.uses_gpu is None else torch.device("cpu")


def set_mode_cpu() -> None:
    thread.uses_gpu = False


def set_mode_gpu() -> None:
    """Most scripts call this, so with no GPU they run on the CPU and say so."""
    thread.uses_gpu = torch.cuda.is_available()
    if not thread.uses_gpu:
        start()
        _log.warning("set_mode_gpu was called, but there is no GPU. Using the CPU.")


def set_device(device_id: int) -> None:
    if torch.cuda.is_available():
        thread.device_id = gpu(device_id).index


def set_random_seed(seed: int) -> None:
    thread.stream.seed(seed)
    seed_gpus(seed)


def seed_gpus(seed: int) -> None:
    """On a GPU, layers draw from torch's generator."""
    torch.cuda.manual_seed_all(seed)


def layer_type_list() -> list[str]:
    return list(LAYERS)


def has_nccl() -> bool:
    return torch.cuda.is_available() and torch.distributed.is_nccl_available()


def shard() -> Shard:
    return Shard(thread.solver_rank, thread.solver_count)


def team() -> Team:
    """Under a launcher, solvers join up by themselves. Otherwise they wait for an `NCCL`."""
    return find_team() if shard() == launched_as() else Team(shard())


def solver_count() -> int:
    return thread.solver_count


def set_solver_count(count: int) -> None:
    thread.solver_count = count


def solver_rank() -> int:
    return thread.solver_rank


def set_solver_rank(rank: int) -> None:
    thread.solver_rank = rank


def set_multiprocess(multiprocess: bool) -> None:
    thread.multiprocess = multiprocess


class Timer:
    """A stopwatch that waits for the GPU."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def _now(self) -> float:
        if thread.uses_gpu:
            torch.cuda.synchronize(device())
        return time.perf_counter()

    def start(self) -> None:
        if self._started is None:
            self._started = self._now()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds, self._started = self._now() - self._started, None

    @property
    def ms(self) -> float:
        """The length of the last run. Reading it stops the timer."""
        self.stop()
        return self._seconds * 1000
