"""Snapshots under kills and a full disk, `-snapshot latest`, and runs that diverge."""

import os
import resource
import shutil
import signal
import subprocess
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from caffe_on_torch import Solver
from caffe_on_torch.layers import indices
from caffe_on_torch.proto import binary
from tests.helpers import COT, cot, layer, linear, refused
from tests.project import write_project
from tests.solvers.runs import BUSY, BUSY_NET, files_of

TRAIN = ["train", "-solver", "solver.prototxt"]
LATEST = [*TRAIN, "-snapshot", "latest"]
KINDS = ["caffemodel", "runstate", "solverstate"]


def solver(device="cpu"):
    return Solver.from_file("solver.prototxt", device)


def contents(folder="."):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*snap_*")}


def test_a_run_killed_at_random_ends_with_the_unbroken_runs_bytes():
    """`python -m tools.kill_and_resume` is the long form."""
    command = [COT[0], "-m", "tools.kill_and_resume", "--kills", "8", "--iterations", "30"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "8 kills" in done.stdout


class Killed(BaseException):
    pass


def test_a_kill_at_any_rename_leaves_the_old_snapshot_or_the_new(monkeypatch, caplog):
    """Both are of one iteration, so the new one takes the old one's names."""
    write_project(BUSY_NET, random_seed=None, snapshot_prefix='"run/snap"')
    old, new = solver(), solver()
    new.snapshot()
    sets = {"new": contents("run")}
    old.snapshot()
    sets["old"] = contents("run")
    outcomes = []
    for moment in range(6):
        old.snapshot()
        renames = count()

        def rename(source, target, moment=moment, renames=renames):
            if next(renames) == moment:
                shutil.copytree("run", "as it was")  # a kill would run no clean-up
                raise Killed
            os.rename(source, target)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Path, "replace", rename)
            new.snapshot()
        shutil.rmtree("run")
        os.rename("as it was", "run")
        resumed = solver()
        resumed.restore(resumed.latest_snapshot())
        found = {name: Path("run", name).read_bytes() for name in sets["old"]}
        outcomes += [name for name, files in sets.items() if files == found]
        resumed.snapshot()
        assert sorted(os.listdir("run")) == [f"snap_iter_0.{kind}" for kind in KINDS]
    assert outcomes == ["old"] * 3 + ["new"] * 3
    assert "As in Caffe" not in caplog.text


def test_files_and_their_folder_are_flushed(monkeypatch):
    write_project()
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    solver().snapshot()
    assert {path.stat().st_ino for path in (Path(), *Path().glob("snap_*"))} <= flushed


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_a_full_disk_leaves_the_previous_snapshot(form):
    """9000 bytes are enough for the binary weights and state, but not for the side file."""
    write_project(max_iter=2, snapshot_format=form)
    solver().solve()
    before = contents()
    write_project(max_iter=4, snapshot_format=form)
    done = cot(*LATEST, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)))
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "iteration 4 failed; earlier ones are untouched" in done.stderr.splitlines()[-1]
    assert contents() == before


def test_latest_takes_this_solvers_newest_whole_snapshot(caplog):
    write_project(max_iter=12, snapshot=1)
    assert solver().latest_snapshot() is None
    solver().solve()
    shutil.copy("snap_iter_1.solverstate", "snap_2_iter_99.solverstate")
    assert solver().latest_snapshot() == "snap_iter_12.solverstate"
    os.truncate("snap_iter_12.solverstate", 100)
    os.remove("snap_iter_11.caffemodel")
    assert solver().latest_snapshot() == "snap_iter_10.solverstate"
    assert caplog.text.count("which is not whole") == 2


def test_latest_fine_tunes_only_when_it_starts_afresh():
    write_project(snapshot_prefix='"start"', random_seed=1)
    solver().snapshot()
    write_project(max_iter=2)
    first, second = (cot(*LATEST, "-weights", "start_iter_0.caffemodel").stderr for _ in range(2))
    assert "Starting afresh" in first and "Finetuning" in first
    assert "Resuming from snap_iter_2.solverstate" in second and "Finetuning" not in second


def test_sigterm_always_snapshots_and_the_other_signals_follow_their_flags():
    write_project(BUSY_NET, **BUSY | {"max_iter": 10**9, "snapshot_after_train": "false"})
    command = [*COT, *TRAIN, "-sigint_effect", "none", "-sighup_effect", "none"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
            assert any(", lr" in line for line in process.stderr)
            process.send_signal(number)
        assert "stopped early" in process.stderr.read()
    (state,) = Path().glob("*.solverstate")
    end = binary.read_solver_state(state).iter + 3
    write_project(BUSY_NET, **BUSY | {"max_iter": end})
    solver().solve(state)
    resumed = files_of(end)
    solver().solve()
    assert (process.returncode, resumed) == (0, files_of(end))


def test_a_net_too_large_for_binary_proto_is_found_before_training():
    huge = layer("Parameter", "", "w", f"parameter_param {{ shape {{ dim: {2**29} }} }}")
    write_project(huge, max_iter=1)
    large = solver()
    with refused("past the 2 GiB limit", "snapshot_format: HDF5"):
        large.solve()
    assert large.iter == 0


def write_rows(label=0, value=1, **fields):
    """The sixth row, which iteration 2 reads, gets this label and value."""
    with h5py.File("rows.h5", "w") as file:
        file["x"], file["label"] = np.ones((40, 3)), np.zeros(40)
        file["x"][5], file["label"][5] = value, label
    Path("list").write_text("rows.h5")
    net = layer("HDF5Data", "", "x label", 'hdf5_data_param { source: "list" batch_size: 2 }')
    net += layer("Log", "x", "log") + linear("log", "scores")
    write_project(net + layer("SoftmaxWithLoss", "scores label", "loss"), max_iter=9, **fields)


@pytest.mark.parametrize(("value", "culprit"), [(-1, "'log' (Log)"), (np.nan, "'x' (HDF5Data)")])
def test_a_loss_that_is_not_finite_stops_before_the_update(value, culprit):
    write_rows(value=value)
    diverging = solver()
    with refused("the loss is nan at iteration 2", f"layer {culprit}"):
        diverging.solve()
    assert all(weight.isfinite().all() for weight in diverging.net.parameters())


@pytest.mark.parametrize(
    ("fault", "phrases"),
    [
        ({"value": -1}, ["the loss is nan at iteration 2"]),
        ({"label": 3}, ["layer 'loss' (SoftmaxWithLoss)", "label 3 is outside 0 to 2"]),
    ],
)
def test_a_bad_number_fails_the_command_and_spares_the_snapshots(fault, phrases, device):
    write_rows(**fault, snapshot=2)
    done = cot(*TRAIN, *(["-gpu", "0"] if device.type == "cuda" else []))
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert all(phrase in done.stderr.splitlines()[-1] for phrase in phrases)
    assert sorted(contents()) == [f"snap_iter_2.{kind}" for kind in KINDS]


@pytest.mark.parametrize("fields", [{}, {"display": 4}, {"snapshot": 4}])
def test_a_gpu_keeps_a_bad_label_until_it_is_next_read_from(fields, device, monkeypatch):
    """On the CPU too, by taking it for a device that must not be waited for."""
    monkeypatch.setattr(indices, "_would_stall", lambda _: True)
    write_rows(label=7, **fields)
    late = solver(device)
    with refused("layer 'loss' (SoftmaxWithLoss): label 7 is outside 0 to 2"):
        late.solve()
    assert (late.iter, contents()) == (4 if fields else 9, {})


def test_a_gpu_names_a_bad_label_of_a_test(gpu):
    write_rows(label=7, test_iter=5, test_interval=1)
    with refused("layer 'loss' (SoftmaxWithLoss): label 7 is outside 0 to 2"):
        solver(gpu).test()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_weights_that_are_not_finite_never_replace_a_snapshot(value, device):
    write_project()
    good = solver(device)
    good.snapshot()
    before = contents()
    good.net.a.weight.data[1, 1] = value
    with refused("layer 'a' (InnerProduct): its weights are not finite"):
        good.snapshot()
    assert contents() == before
