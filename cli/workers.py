"""Starting one process for each GPU, and ending them together."""

import logging
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from caffe_on_torch.distributed import MEETING_FILE
from caffe_on_torch.errors import CaffeError

log = logging.getLogger("caffe_on_torch.cli")

_LAUNCHER = "COT_LAUNCHER_PID"
# After one worker fails, the time that the others get to report, or to finish a snapshot.
_SECONDS_OF_GRACE = 5


def launch(count: int, arguments: Sequence[str]) -> None:
    """Run `cot` with these arguments as `count` ranks, with the variables that torchrun sets."""
    # -P: like `cot` itself, workers do not import from the working directory.
    command = [sys.executable, "-P", "-m", "caffe_on_torch.cli", *arguments]
    workers: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="caffe-on-torch-") as folder:
        shared = _defaults(count) | dict(os.environ)
        shared |= {MEETING_FILE: str(Path(folder, "ranks")), _LAUNCHER: str(os.getpid())}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        try:
            for rank in range(count):
                own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
                workers.append(subprocess.Popen(command, env=shared | own))
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                if number := getattr(signal, name, None):
                    signal.signal(number, lambda number, _: workers[0].send_signal(number))
            log.info(f"Started {count} workers: {', '.join(str(w.pid) for w in workers)}")
            _wait(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def _defaults(count: int) -> dict[str, str]:
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1))}
    # All ranks are on this machine, so nothing need listen on the network.
    sockets = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    return threads | sockets if sys.platform == "linux" else threads


def _wait(workers: list[subprocess.Popen[bytes]]) -> None:
    ended: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()

    def watch(rank: int) -> None:
        ended.put((rank, workers[rank].wait()))

    for rank in range(len(workers)):
        threading.Thread(target=watch, args=(rank,), daemon=True).start()
    for running in reversed(range(len(workers))):
        rank, status = ended.get()
        if status:
            with suppress(queue.Empty):
                for _ in range(running):
                    ended.get(timeout=_SECONDS_OF_GRACE / running)
            how = f"was killed by signal {-status}" if status < 0 else "failed"
            raise CaffeError(
                f"rank {rank} {how}, so training has stopped. To go on from the last snapshot, "
                "add --snapshot with its .solverstate."
            )


def orphaned() -> bool:
    """Whether this is a worker whose launcher has been killed."""
    return _LAUNCHER in os.environ and int(os.environ[_LAUNCHER]) != os.getppid()
