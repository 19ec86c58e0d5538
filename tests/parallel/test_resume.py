"""Several ranks resume exactly."""

import signal
from pathlib import Path

from caffe_on_torch import Solver
from tests.parallel.launching import WORKERS, log_of
from tests.project import write_project
from tests.solvers.runs import BUSY, BUSY_NET, files_of

TRAIN = [*WORKERS, "train", "-solver", "solver.prototxt"]
# Unseeded, so that only the snapshot can tell each rank its random numbers.
RUN = BUSY | {"random_seed": None, "max_iter": 8, "snapshot": 3}


def test_each_rank_resumes_its_own_state_even_from_within_a_test(start, caplog):
    write_project(BUSY_NET, **RUN)
    log_of(start(*TRAIN))
    expected = files_of(8)
    for path in Path().glob("snap_iter_[68].*"):
        path.unlink()

    write_project(BUSY_NET, **RUN | {"test_iter": 10**9})
    stopped = start(*TRAIN, "-snapshot", "latest")
    assert any("Iteration 4, Testing net" in line for line in stopped.stderr)
    stopped.send_signal(signal.SIGTERM)
    assert "Test interrupted." in log_of(stopped)

    write_project(BUSY_NET, **RUN)
    assert "Resuming from snap_iter_4" in log_of(start(*TRAIN, "-snapshot", "latest"))
    assert files_of(8) == expected

    Solver.from_file("solver.prototxt").restore("snap_iter_8.solverstate")
    assert "number of ranks is 2, not 1" in caplog.text
