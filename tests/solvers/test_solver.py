import logging
import shutil
from pathlib import Path

import pytest
import torch

from caffe_on_torch import Solver, read_weights
from caffe_on_torch.proto import binary
from caffe_on_torch.solvers import SGD, Action
from tests.compare import assert_close
from tests.helpers import data_layer, layer, linear, refused
from tests.parity import weights_of
from tests.project import NET, assert_same_log, write_project

FILES = ["snap_iter_6.caffemodel", "snap_iter_6.solverstate"]
TESTED = {"test_iter": 2, "test_interval": 4}
OPTIONS = {
    "plain": {},
    "no_momentum_or_decay": {"momentum": None, "weight_decay": None},
    "l1": {"regularization_type": '"L1"'},
    "iter_size": {"iter_size": 3},
    "clipped": {"clip_gradients": 0.5},
    "clipped_before_iter_size": {"clip_gradients": 2, "iter_size": 2},
    "rate_changes": {"lr_policy": '"step"', "stepsize": 3, "gamma": 0.3},
    "tiny_rate": {"base_lr": 1e-7},
    "test_net_moves_nothing": TESTED,
}


@pytest.mark.parametrize("case", OPTIONS)
def test_training_follows_caffe(case, caffe, device):
    expected = caffe(
        "solvers.train", solver=write_project(**OPTIONS[case]), steps=6, snapshot=FILES
    )
    solver = Solver.from_file("solver.prototxt", device)
    assert_close(weights_of(solver.net), expected["before"], 0)
    solver.step(6)
    assert_close(weights_of(solver.net), expected["after"], 1e-4)
    ours = binary.read_solver_state(solver.snapshot())
    Path("theirs").write_bytes(expected["files"][FILES[1]])
    theirs = binary.read_solver_state("theirs")
    assert_close([blob.data for blob in ours.history], [blob.data for blob in theirs.history], 1e-4)
    assert (ours.iter, ours.learned_net, ours.current_step) == (6, FILES[0], theirs.current_step)


def test_seeded_dropout_crops_and_mirrors_follow_caffe(caffe):
    net = data_layer(transform="crop_size: 4 mirror: true scale: 0.004") + linear("data", "a", 9)
    net += (
        layer("Dropout", "a", "a") + linear("a", "b") + layer("SoftmaxWithLoss", "b label", "loss")
    )
    expected = caffe("solvers.train", solver=write_project(net, **TESTED), steps=9)
    solver = Solver.from_file("solver.prototxt")
    solver.step(9)
    assert_close(weights_of(solver.net), expected["after"], 1e-4)


def caffes_snapshot(caffe, **fields):
    solver = write_project(lr_policy='"multistep"', stepvalue=[2, 8], gamma=0.5, **fields)
    files = caffe("solvers.train", solver=solver, steps=6, snapshot=FILES)["files"]
    for name, content in files.items():
        Path(name).write_bytes(content)
    return solver, files


def test_equal_values_give_caffes_bytes(caffe, device):
    _, files = caffes_snapshot(caffe)
    solver = Solver.from_file("solver.prototxt", device)
    solver.restore(FILES[1])
    for name in FILES:
        Path(name).unlink()
    solver.snapshot()
    assert {name: Path(name).read_bytes() for name in FILES} == files


def test_we_resume_from_caffes_snapshot(caffe, device):
    text, _ = caffes_snapshot(caffe)
    expected = caffe("solvers.train", solver=text, steps=5, restore=FILES[1])
    solver = Solver.from_file("solver.prototxt", device)
    solver.restore(FILES[1])
    solver.step(5)
    assert_close(weights_of(solver.net), expected["after"], 1e-4)


def test_caffe_resumes_from_our_snapshot(live_caffe):
    text = write_project(lr_policy='"multistep"', stepvalue=[2, 8], gamma=0.5)
    first, second = (Solver.from_file("solver.prototxt") for _ in range(2))
    first.step(6)
    state = first.snapshot()
    Path(state).with_suffix(".runstate").unlink()  # Caffe starts the data again
    second.restore(state)
    second.step(5)
    theirs = live_caffe("solvers.train", solver=text, steps=5, restore=FILES[1])
    assert_close(theirs["before"], weights_of(first.net), 0)
    assert_close(theirs["after"], weights_of(second.net), 1e-4)


def test_snapshot_diff_holds_the_update(caffe, device):
    caffes_snapshot(caffe, snapshot_diff="true")
    theirs = [[blob.diff for blob in x.blobs] for x in binary.read_weights(FILES[0])]
    solver = Solver.from_file("solver.prototxt", device)
    solver.step(6)
    solver.snapshot()
    assert_close([[b.diff for b in x.blobs] for x in binary.read_weights(FILES[0])], theirs, 1e-4)


POLICIES = {
    "fixed": {},
    "step": {"stepsize": 3, "gamma": 0.1},
    "multistep": {"stepvalue": [0, 4, 4, 3], "gamma": 0.5},
    "exp": {"gamma": 0.9},
    "inv": {"gamma": 0.3, "power": 0.75},
    "poly": {"power": 2.5},
    "sigmoid": {"gamma": -0.8, "stepsize": 4},
}
LOGS = {
    name: {"lr_policy": f'"{name}"', "display": 1} | more for name, more in POLICIES.items()
} | {
    "averaged_loss": {"display": 2, "average_loss": 3, "iter_size": 2},
    "tests_and_snapshots": {"display": 4, "snapshot": 4, "test_compute_loss": "true"} | TESTED,
    "no_first_test_or_last_snapshot": TESTED
    | {"test_initialization": "false", "snapshot_after_train": "false"},
    "clipping": {"display": 1, "clip_gradients": 0.5},
    "three_test_nets": {
        "test_net": '"net.prototxt"',
        "test_net_param": "{"
        + data_layer(batch_size=1, tops="pixels label")
        + linear("pixels", "own", 2)
        + layer("Scale", "own", "own", "scale_param { filler { value: 0.01 } }")
        + "}",
        "test_iter": [1, 2, 3],
        "test_interval": 8,
        "test_state": "[{}, {}, { phase: TRAIN }]",
    },
}


@pytest.mark.parametrize("case", LOGS)
def test_log_is_caffes(case, caffe, caplog, device):
    text = write_project(max_iter=8, **LOGS[case])
    arguments = ["train", "-solver", "solver.prototxt"]
    theirs = caffe("solvers.command", steady=False, arguments=arguments, depends_on=text + NET)
    caplog.set_level(logging.INFO)
    Solver.from_file("solver.prototxt", device).solve()
    assert_same_log(caplog.messages, theirs[:-1], "Solving", 2e-4)


def test_fine_tuning_loads_files_in_order_and_keeps_new_layers():
    write_project(random_seed=1)
    Solver.from_file("solver.prototxt").net.save("first")
    write_project(NET.replace('name: "conv"', 'name: "renamed"'), random_seed=2)
    Solver.from_file("solver.prototxt").net.save("second")
    write_project(NET.replace('name: "a"', 'name: "new"'), weights='"first, second"', **TESTED)
    solver = Solver.from_file("solver.prototxt")
    for net in (solver.net, *solver.test_nets):
        assert net.conv.weight.equal(read_weights("first")["conv"][0])
        assert net.b.bias.equal(read_weights("second")["b"][1])
    assert not solver.net.new.weight.equal(read_weights("second")["a"][0])


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        (None, "solver_iter_0"),
        ('"db"', "db/solver_iter_0"),
        ('"new/"', "new//solver_iter_0"),
        ('"new/folder/x"', "new/folder/x_iter_0"),
    ],
)
def test_snapshot_names_follow_caffe_master(prefix, expected):
    write_project(snapshot_prefix=prefix)
    Solver.from_file("solver.prototxt").solve()
    assert Path(f"{expected}.caffemodel").exists()
    assert (
        binary.read_solver_state(f"{expected}.solverstate").learned_net == f"{expected}.caffemodel"
    )


def test_a_moved_snapshot_resumes_from_its_own_weights():
    write_project(snapshot_prefix='"run/x"')
    first = Solver.from_file("solver.prototxt")
    first.step(2)
    first.snapshot()
    shutil.move("run", "kept")
    second = Solver.from_file("solver.prototxt")
    second.iter = 2
    second.snapshot()  # other weights, where the first snapshot's used to be
    second.restore("kept/x_iter_2.solverstate")
    assert_close(weights_of(second.net), weights_of(first.net), 0)


def test_poll_can_snapshot_and_stop():
    write_project(max_iter=100)
    solver = Solver.from_file("solver.prototxt")
    solver.poll = lambda: {2: Action.SNAPSHOT, 5: Action.STOP}.get(solver.iter, Action.NONE)
    solver.solve()
    assert sorted(map(str, Path().glob("*.solverstate"))) == [
        f"snap_iter_{i}.solverstate" for i in (2, 5)
    ]


def test_gpu_mode_without_a_gpu_runs_on_the_cpu(caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    write_project(solver_mode="GPU")
    assert Solver.from_file("solver.prototxt").device.type == "cpu"
    assert "there is no GPU. Using the CPU." in caplog.text


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sgd_in_ones_own_loop_follows_its_equation(momentum, dtype):
    w = torch.randn(3, 4, 5, 5, dtype=dtype).to(memory_format=torch.channels_last).requires_grad_()
    expected, history = w.detach().clone(), 0
    optimizer = SGD([w], lr=0.1, momentum=momentum, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(4):
        optimizer.zero_grad()
        w.sin().sum().backward()
        optimizer.step()
        scheduler.step()
        history = momentum * history + 0.1 * 0.5**step * (expected.cos() + 0.01 * expected)
        expected = expected - history
    assert_close(w, expected)


@pytest.mark.parametrize(
    ("fields", "phrases"),
    [
        (
            {"lr_policy": '"steps"'},
            ("solver.prototxt:3: unknown lr_policy 'steps'. Did you mean 'step'?",),
        ),
        ({"lr_policy": None}, ("solver.prototxt: unknown lr_policy ''", "Known: exp, fixed")),
        ({"lr_policy": '"step"'}, ("needs a positive stepsize",)),
        (
            {"type": '"sgd"'},
            ("solver.prototxt:10: unknown solver type 'sgd'. Did you mean 'SGD'?",),
        ),
        ({"regularization_type": '"L3"'}, ("solver.prototxt", "must be 'L1' or 'L2'")),
        ({"iter_size": 0}, ("solver.prototxt:10: iter_size is 0",)),
        ({"net": '"absent"'}, ("solver.prototxt:1: absent: cannot be read", "Relative paths")),
        ({"net": None}, ("give exactly one of net,", "found none")),
        ({"train_net": '"net.prototxt"'}, ("found net, train_net",)),
        ({"test_iter": 1}, ("need a positive test_interval",)),
        ({"test_net": '"net.prototxt"'}, ("1 test nets, 0 test_iter",)),
        (
            {"net": None, "net_param": '{\nlayer { type: "Nope" } }'},
            ("solver.prototxt:10: layer ''",),
        ),
        ({"snapshot_prefix": '"net.prototxt/x"'}, ("snapshots cannot go in", "snapshot_prefix")),
        ({"weights": '"absent"'}, ("absent: cannot be read",)),
    ],
)
def test_bad_solver_is_named_before_any_training(fields, phrases):
    write_project(max_iter=10**9, **fields)
    with refused(*phrases):
        Solver.from_file("solver.prototxt").solve()


def test_snapshot_of_another_net_is_refused():
    write_project()
    Solver.from_file("solver.prototxt").snapshot()
    write_project(NET.replace("num_output: 1 ", "num_output: 2 "))
    solver = Solver.from_file("solver.prototxt")
    with refused("history of layer 'off_the_loss' has shape [1, 3], the net needs [2, 3]"):
        solver.restore("snap_iter_0.solverstate")
    with refused("holds weights, not a solver state"):
        solver.restore("snap_iter_0.caffemodel")


def test_edits_to_the_parameters_act(device):
    write_project(momentum=0.5, weight_decay=0.2)
    written = Solver.from_file("solver.prototxt", device)
    write_project()
    edited = Solver.from_file("solver.prototxt", device)
    edited.param.momentum, edited.param.weight_decay = 0.5, 0.2
    for solver in (written, edited):
        solver.step(3)
    assert_close(weights_of(edited.net), weights_of(written.net))
