"""`cot` as a real process."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from caffe_on_torch import Solver, read_weights
from tests.helpers import COT, cot, layer, messages
from tests.project import NET, assert_same_log, write_project

TRAIN = ["train", "-solver", "solver.prototxt"]
PREFIX = r"[IWE]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.py:\d+\] "


@pytest.fixture
def on_device(device):
    return ["-gpu", "0"] if device.type == "cuda" else []


def test_train_logs_caffes_lines_in_glogs_format(caffe, on_device):
    staged = NET + layer("Softmax", "b", "p", 'include { stage: "x" stage: "y" min_level: 2 }')
    text = write_project(staged, max_iter=4, display=2, test_iter=2, test_interval=2)
    arguments = ["--stage=x,y", "-level", "2", *TRAIN]
    theirs = caffe("solvers.command", steady=False, arguments=arguments, depends_on=text + staged)
    done = cot(*arguments, *on_device, "-log_dir", "logs")
    assert (done.returncode, done.stdout) == (0, "")
    assert_same_log(messages(done.stderr), theirs, "Starting Optimization")
    lines = done.stderr[done.stderr.index("Solving") :].splitlines()[1:]
    assert all(re.match(PREFIX, line) for line in lines)
    assert "\n\n" not in done.stderr and "\x1b" not in done.stderr and "\r" not in done.stderr
    assert Path("logs/caffe.INFO").read_text() == done.stderr


@pytest.fixture
def weights():
    """A snapshot at iteration 0, whose seeded weights are the same on any machine."""
    write_project(max_iter=3)
    solver = Solver.from_file("solver.prototxt")
    solver.net.batchnorm_conv.variance_sum.fill_(1)
    solver.net.batchnorm_conv.total_weight.fill_(1)
    solver.snapshot()
    return "snap_iter_0.caffemodel"


def test_test_logs_caffes_lines(weights, caffe, on_device):
    arguments = ["test", "-model", "net.prototxt", "-weights", weights, "-iterations", "3"]
    theirs = caffe("solvers.command", steady=False, arguments=arguments, depends_on=NET)
    assert_same_log(messages(cot(*arguments, *on_device).stderr), theirs, "Running for")


def test_time_prints_caffes_table_and_the_tuned_step(weights, caffe, on_device):
    arguments = ["time", "-model", "net.prototxt", "-iterations", "2"]
    theirs = caffe("solvers.command", steady=False, arguments=arguments, depends_on=NET)
    ours = messages(cot(*arguments, *on_device).stderr)
    assert re.fullmatch(r"Whole tuned step \(forward and backward\): [\d.]+ ms\.", ours[-2])
    del ours[-3:-1]
    assert_same_log(ours, theirs, "Performing Forward", tolerance=None)


def test_resume_and_fine_tune(weights):
    os.rename(weights, "start")
    assert "Finetuning from start" in messages(cot(*TRAIN, "-weights", "start").stderr)
    write_project(max_iter=5, display=1, weights='"absent"', random_seed=6)
    log = cot(*TRAIN, "-snapshot", "snap_iter_3.solverstate").stderr
    assert re.findall(r"Iteration (\d+), lr", log) == ["3", "4"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["train", "-solver", "absent"], "absent: cannot be read"),
        (
            ["train", "-solver", "net.prototxt"],
            "net.prototxt:1: SolverParameter has no field 'name'",
        ),
        ([*TRAIN, "-gpu", "99"], "there is no GPU 99"),
        (
            ["test", "-model", "net.prototxt", "-weights", "cut"],
            "cut: cannot be read as Caffe weights",
        ),
        (["time", "-model", "net.prototxt", "-phase", "VAL"], "must be TRAIN or TEST"),
        (["train"], "--solver is required"),
        ([*TRAIN, "-weights", "a", "-snapshot", "b"], "not both"),
        (["-solvre", "x", "train"], "Did you mean 'solver'?"),
        (["trian"], "No such command"),
    ],
)
def test_bad_input_gives_one_message_and_fails(arguments, phrase, weights):
    Path("cut").write_bytes(Path(weights).read_bytes()[:500])
    done = cot(*arguments)
    assert done.returncode == 1
    assert phrase in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_device_query_and_quiet_logs():
    assert re.search("CPU: |Major revision number", cot("device_query").stderr)
    assert cot("device_query", env=os.environ | {"GLOG_minloglevel": "1"}).stderr == ""


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COT[1:], "--help"], capture_output=True, text=True
    )
    assert "device_query" in done.stdout
    assert not re.search(r"\| +(torch|numpy|rich)$", done.stderr, re.MULTILINE)


def read_until(process, phrase):
    assert any(phrase in line for line in process.stderr)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signals_snapshot_and_stop_even_when_the_pipe_has_closed(stop):
    write_project(max_iter=10**9, display=50)
    with subprocess.Popen([*COT, *TRAIN], stderr=subprocess.PIPE, text=True) as process:
        read_until(process, "Iteration 0, lr")
        process.send_signal(signal.SIGHUP)
        read_until(process, "Snapshotting solver state")
        read_until(process, ", lr")
        process.stderr.close()
        process.send_signal(stop)
        assert process.wait(60) == 0
    assert [len(read_weights(path)) for path in Path().glob("*.caffemodel")] == [7, 7]


def test_a_run_outlives_its_terminal():
    write_project(max_iter=1000, display=100)
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COT, *TRAIN], stderr=theirs, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(theirs)
        screen = b""
        while b"Iteration 0, lr" not in screen:
            screen += os.read(ours, 65536)
        os.close(ours)
        assert run.wait(60) == 0
    assert [len(read_weights(path)) for path in Path().glob("*_1000.caffemodel")] == [7]


def test_a_terminal_also_gets_a_progress_bar():
    write_project(max_iter=600, display=300)
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*COT, *TRAIN], stderr=theirs, env=environment):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                screen += chunk
    os.close(ours)
    text = re.sub(r"\x1b\[[\d;?]*\w", "", screen.decode())
    assert re.search(r"Training .*/600 loss [\d.]+ +[\d.]+ iter/s .* left", text)
    assert re.search(PREFIX + r"Iteration 300, lr = 0.05\r\n", text)


def test_demo_leaves_other_files_alone():
    Path("mine").mkdir()
    Path("mine/solver.prototxt").write_text("mine")
    done = cot("demo", "mine")
    assert done.returncode == 1 and "already holds other files" in done.stderr
    assert Path("mine/solver.prototxt").read_text() == "mine"
