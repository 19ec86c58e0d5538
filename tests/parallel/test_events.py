from pathlib import Path

from tests.parallel.launching import WORKERS, log_of, write_solver


def test_only_rank_0_writes_events(start):
    solver = write_solver("SGD", "max_iter: 2 display: 1")
    log_of(start(*WORKERS, "train", "-solver", solver, "-tensorboard", "events"))
    (file,) = Path("events").iterdir()
    assert file.read_bytes().count(b"train/loss") == 2
