"""Kills `cot train` at random moments, resumes it, and compares it with an unbroken run.

python -m tools.kill_and_resume [--kills N] [--iterations N] [--seed N]
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from caffe_on_torch.cli import commands  # noqa: F401 (imported once, so that restarts are cheap)
from caffe_on_torch.cli.main import main as cot

from tests.project import write_project
from tests.solvers.runs import BUSY, BUSY_NET


def start(to_be_killed):
    if child := os.fork():
        return child
    try:
        cot(["train", "-solver", "solver.prototxt", "-snapshot", "latest", "-minloglevel", "1"])
        if to_be_killed:
            signal.pause()  # on a busy machine, the kill may come late
        os._exit(0)
    finally:
        os._exit(1)


def snapshots():
    return len(list(Path("run").glob("*.solverstate")))


def train(kills, iterations, source):
    """The files that the run leaves, and how many of the kills came during a snapshot."""
    fields = {"max_iter": iterations, "snapshot": 1, "snapshot_prefix": '"run/x"'}
    write_project(BUSY_NET, **BUSY | fields)
    during = 0
    for kill in range(kills):
        child, goal = start(to_be_killed=True), iterations // 2 * kill // kills
        # Spread over the first half of the run, whatever the machine's speed.
        while snapshots() < goal and not os.waitid(
            os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT
        ):
            time.sleep(0.001)
        deadline, before = time.monotonic() + source.uniform(0, 0.03), snapshots()
        while time.monotonic() < deadline and snapshots() == before:
            time.sleep(0.0002)
        os.kill(child, signal.SIGKILL)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            sys.exit("The run failed before it was killed.")
        during += any(Path("run").glob(".*"))
    if os.waitpid(start(to_be_killed=False), 0)[1]:
        sys.exit("The run failed.")
    # Side files also hold torch's generator, which this seeded run does not use.
    files = (path for path in Path("run").iterdir() if path.suffix != ".runstate")
    return {path.name: path.read_bytes() for path in files}, during


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    results = []
    for kills in (0, options.kills):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            results.append(train(kills, options.iterations, random.Random(options.seed)))
    (unbroken, _), (broken, during) = results
    print(f"{options.kills} kills, {during} with a snapshot under way; {len(broken)} files.")
    if broken != unbroken or len(broken) != 2 * options.iterations:
        sys.exit("The files differ from the unbroken run's.")


if __name__ == "__main__":
    main()
