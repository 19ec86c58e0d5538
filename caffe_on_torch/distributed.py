"""The processes that train one net together, and their messages, on torch.distributed."""

import atexit
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from caffe_on_torch.data.shards import WHOLE, Shard
from caffe_on_torch.errors import CaffeError

Value = TypeVar("Value")

# Names a file through which the processes of one machine meet, in place of torchrun's address.
MEETING_FILE = "COT_MEETING_FILE"
_LONGEST_TEST = timedelta(days=7)


class Team:
    """A place among several solvers. This kind sends nothing; a `Group` does."""

    def __init__(self, shard: Shard = WHOLE) -> None:
        if not 0 <= shard.rank < shard.ranks:
            raise CaffeError(
                f"the rank is {shard.rank} and the number of solvers {shard.ranks}. "
                "Ranks count from 0 and must be below that number."
            )
        self.shard = shard
        self.rank, self.count = shard
        self.is_root = shard.rank == 0
        if not self.is_root:
            logging.getLogger("caffe_on_torch").setLevel(logging.ERROR)

    def share_out(self, layers: Iterable[nn.Module]) -> None:
        """Tell each layer that has `take_shard` which records are this rank's."""
        for layer in layers if self.count > 1 else ():
            if take_shard := getattr(layer, "take_shard", None):
                take_shard(self.shard, self.from_root)

    def from_root(self, value: Value) -> Value:
        return value

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value in order, or none if they cannot be had."""
        return [value] if self.count == 1 else []

    def any(self, *flags: bool, patient: bool = False) -> list[bool]:
        """Whether each flag is set on some rank. `patient` waits for as long as a test may take."""
        return list(flags)


class Group(Team):
    """All ranks must make the same calls, in the same order.

    Flags and small values go by gloo, so that they never wait for a GPU.
    """

    def __init__(self) -> None:
        super().__init__(Shard(dist.get_rank(), dist.get_world_size()))
        with self._in_touch():
            self._patient = dist.new_group(backend="gloo", timeout=_LONGEST_TEST)
            self._groups = {"cpu": dist.new_group(backend="gloo")}

    def _group_for(self, device: torch.device) -> Any:
        if device.type not in self._groups:
            backend = "nccl" if dist.is_nccl_available() else "gloo"
            self._groups[device.type] = dist.new_group(backend=backend)
        return self._groups[device.type]

    @contextmanager
    def _in_touch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise CaffeError(
                f"rank {self.rank} of {self.count} lost contact with another rank, which has "
                "failed or been killed. Look for its error, then resume from the last snapshot. "
                f"torch.distributed says: {str(error).splitlines()[0]}"
            ) from error

    def from_root(self, value: Value) -> Value:
        box = [value]
        with self._in_touch():
            dist.broadcast_object_list(box, 0, self._groups["cpu"])
        return box[0]

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.count
        with self._in_touch():
            dist.all_gather_object(values, value, self._patient)
        return values

    def any(self, *flags: bool, patient: bool = False) -> list[bool]:
        counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
        with self._in_touch():
            dist.all_reduce(counts, group=self._patient if patient else self._groups["cpu"])
        return counts.bool().tolist()

    def copy_from_root(self, tensor: Tensor) -> None:
        # In Caffe's order, since the ranks' layouts may differ.
        values = tensor.detach().contiguous()
        with self._in_touch():
            dist.broadcast(values, 0, self._group_for(tensor.device))
        tensor.detach().copy_(values)

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Begin to sum over the ranks, in place. The function returned waits for the result."""
        with self._in_touch():
            work = dist.all_reduce(tensor, group=self._group_for(tensor.device), async_op=True)

        def wait() -> None:
            with self._in_touch():
                work.wait()

        return wait


def launched_as() -> Shard | None:
    """This process's place, if it is one of a group's or a launcher has given it one."""
    if dist.is_available() and dist.is_initialized():
        return Shard(dist.get_rank(), dist.get_world_size())
    environment = os.environ
    if {"RANK", "WORLD_SIZE"} <= set(environment) and {"MASTER_ADDR", MEETING_FILE} & {
        *environment
    }:
        return Shard(int(environment["RANK"]), int(environment["WORLD_SIZE"]))
    return None


def local_rank() -> int | None:
    """This process's number on its own machine, if a launcher has given it one."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def find_team() -> Team:
    """The processes that were launched together with this one; otherwise, this one alone."""
    shard = launched_as()
    return join(shard, os.environ.get(MEETING_FILE)) if shard else Team()


def join(shard: Shard, meeting_file: str | None) -> Group:
    """Wait for the other ranks: at a file, or else where torchrun's variables say."""
    if not dist.is_initialized():
        Team(shard)  # checks the numbers, which would otherwise wait for ever
        try:
            store = dist.FileStore(meeting_file, shard.ranks) if meeting_file else None  # type: ignore[attr-defined]
            dist.init_process_group("gloo", store=store, rank=shard.rank, world_size=shard.ranks)
        except (RuntimeError, ValueError) as error:
            raise CaffeError(
                f"rank {shard.rank} of {shard.ranks} could not meet the others: {error}"
            ) from error
        atexit.register(leave)
    elif launched_as() != shard:
        raise CaffeError(
            f"this process is already rank {dist.get_rank()} of {dist.get_world_size()}, so it "
            f"cannot be rank {shard.rank} of {shard.ranks}. Give each solver a process of its own."
        )
    return Group()


def leave() -> None:
    # Closing NCCL waits for the other ranks, which after a failure here are waiting for this one.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


@contextmanager
def leaving_at_once_on_failure() -> Iterator[None]:
    """For a caller that reports an error itself and then exits."""
    try:
        yield
    except BaseException:
        atexit.unregister(leave)
        raise
