"""Several ranks of `cot train`."""

import os
import re
import signal
from pathlib import Path

import click
import pytest
import torch
from caffe_on_torch.cli import process

from tests.helpers import messages, refused
from tests.parallel.launching import (
    WORKERS,
    assert_as_one_process,
    log_of,
    torchrun_cot,
    write_solver,
)

ENDLESS = "max_iter: 100000000 display: 10"


def read_until(running, phrase):
    lines = []
    for line in running.stderr:
        lines.append(line)
        if phrase in line:
            return "".join(lines)
    pytest.fail("".join(lines))


def start_workers(start, options):
    """The launcher and its workers' process ids, once training is under way."""
    launcher = start(*WORKERS, "train", "-solver", write_solver("SGD", options))
    log = read_until(launcher, "Iteration 20 (")
    return launcher, list(map(int, re.search(r"Started 2 workers: (\d+), (\d+)", log).groups()))


def test_two_machines_train_as_one_process(start):
    solver = write_solver("Adam", "max_iter: 20")
    nodes = [start(*n, "train", "-solver", solver) for n in torchrun_cot(processes=1, nodes=2)]
    first, second = map(log_of, nodes)
    assert "Optimization Done." in first and "solver.py" not in second
    assert_as_one_process("ranks_iter_20.caffemodel", "Adam")


def test_only_rank_0_logs_tests_and_snapshots(start):
    solver = write_solver("SGD", "max_iter: 20 test_iter: 2 test_interval: 20")
    log = log_of(start(*torchrun_cot()[0], "train", "-solver", solver, "-log_dir", "logs"))
    for message in ("Iteration 20, Testing net (#0)", "Starting Optimization", "Use CPU."):
        assert messages(log).count(message) == 1
    assert len(list(Path("logs").glob("*.log.*"))) == 1
    assert_as_one_process("ranks_iter_20.caffemodel", "SGD")


def test_a_killed_rank_ends_the_run_and_the_snapshot_resumes(start):
    launcher, workers = start_workers(start, f"{ENDLESS} snapshot: 10")
    os.kill(workers[1], signal.SIGKILL)
    log = log_of(launcher, status=1)
    assert "rank 0 of 2 lost contact with another rank" in log and "Traceback" not in log
    assert "rank 1 was killed by signal 9" in log

    os.remove("ranks_iter_20.caffemodel")
    solver = write_solver("SGD", "max_iter: 20")
    log_of(start(*WORKERS, "train", "-solver", solver, "-snapshot", "ranks_iter_10.solverstate"))
    assert_as_one_process("ranks_iter_20.caffemodel", "SGD")


def test_signals_act_whichever_process_gets_them(start):
    launcher, workers = start_workers(start, ENDLESS)
    for pid in (launcher.pid, workers[1]):
        os.kill(pid, signal.SIGHUP)
        read_until(launcher, "Snapshotting solver state")
        read_until(launcher, "iter/s")
    os.kill(workers[1], signal.SIGINT)
    log_of(launcher)
    assert len(list(Path().glob("*.solverstate"))) == 3


def test_workers_snapshot_and_stop_when_their_launcher_is_killed(start):
    launcher, _ = start_workers(start, ENDLESS)
    launcher.kill()
    assert "Optimization stopped early." in log_of(launcher, status=-signal.SIGKILL)
    assert len(list(Path().glob("*.solverstate"))) == 1


def test_the_gpu_flag_gives_each_rank_a_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [process.workers_needed(flag) for flag in (None, "2", "3,1", "all")] == [0, 0, 2, 4]
    with pytest.raises(click.UsageError, match="each GPU once"):
        process.workers_needed("1,1")
    for name, value in {"RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 8, "MASTER_ADDR": ""}.items():
        monkeypatch.setenv(name, str(value))
    assert process.workers_needed("all") == 0
    assert [process.own_gpu(flag).index for flag in ("all", "3,2")] == [1, 2]
    with refused("this is process 2 on its machine"):
        process.own_gpu("0")
