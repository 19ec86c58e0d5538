"""A run that is stopped and resumed against an unbroken one."""

import logging
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

import caffe
from caffe_on_torch import Action, Solver
from tests.data.samples import write_pictures
from tests.helpers import data_layer, images, layer, linear, refused
from tests.project import write_project
from tests.solvers.runs import BUSY, BUSY_NET, CROPS, files_of, head

FIXTURES = Path(__file__).with_name("version_1")


def image_list():
    write_pictures([(6, 7, 3)] * 7)
    options = 'source: "list.txt" root_folder: "pictures/" batch_size: 3 shuffle: true rand_skip: 5'
    transform = f"transform_param {{ {CROPS} }}"
    return layer("ImageData", "", "data label", f"image_data_param {{ {options} }} {transform}")


def windows():
    write_pictures([(9, 9, 3)])
    Path("windows").write_text("# 0 pictures/0.png 3 9 9 3  1 1 0 0 5 5  2 1 2 3 8 8  0 0 1 1 4 7")
    options = 'window_data_param { source: "windows" batch_size: 4 scale: 0.01 }'
    return layer("WindowData", "", "data label", f"{options} transform_param {{ {CROPS} }}")


def hdf5_files():
    for seed in range(3):
        with h5py.File(f"{seed}.h5", "w") as file:
            file["data"], file["label"] = images(5, seed=seed) / 255, np.arange(5)
    Path("list.txt").write_text("0.h5\n1.h5\n2.h5")
    options = 'hdf5_data_param { source: "list.txt" batch_size: 4 shuffle: true }'
    return layer("HDF5Data", "", "data label", options)


def shuffled_database():
    return data_layer(transform=CROPS).replace("batch_size", "shuffle: true batch_size")


def noise():
    fillers = 'data_filler { type: "gaussian" } data_filler { type: "uniform" max: 6 }'
    options = f"dummy_data_param {{ shape {{ dim: [4, 5] }} shape {{ dim: 4 }} {fillers} }}"
    return layer("DummyData", "", "data label", options)


class Counter(caffe.Layer):
    count = 0

    def setup(self, bottom, top):
        top[0].reshape(2, 3)
        top[1].reshape(2)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.count += 1
        top[0].data[...], top[1].data[...] = np.sin(self.count), self.count % 7


class Resumable(Counter):
    def run_state(self):
        return {"count": self.count}

    def set_run_state(self, state):
        self.count = state["count"]


def python_layer(kind="Resumable"):
    sys.modules["counters"] = SimpleNamespace(Counter=Counter, Resumable=Resumable)
    options = f'python_param {{ module: "counters" layer: "{kind}" }}'
    return layer("Python", "", "data label", options)


def new_solver(torch_seed, device="cpu"):
    """As in a new process: a solver without random_seed starts from other numbers."""
    torch.manual_seed(torch_seed)
    return Solver.from_file("solver.prototxt", device)


def finish(solver, state=None):
    solver.solve(state)
    return files_of(solver.iter), solver.loss, {k: v.tolist() for k, v in solver.test().items()}


@pytest.mark.parametrize("seed", [5, None])
@pytest.mark.parametrize(
    "source", [image_list, windows, hdf5_files, shuffled_database, noise, python_layer]
)
def test_every_source_resumes_in_mid_epoch(source, seed):
    write_project(source() + head("data"), **BUSY | {"random_seed": seed, "snapshot": 5})
    expected = finish(new_solver(1))
    assert finish(new_solver(2), "snap_iter_5.solverstate") == expected


@pytest.mark.parametrize(
    ("source", "file"),
    [(image_list, "pictures/6.png"), (windows, "pictures/0.png"), (hdf5_files, "2.h5")],
)
def test_a_missing_listed_file_is_found_before_training(source, file):
    write_project(source() + head("data"), **BUSY)
    solver = new_solver(1)
    Path(file).unlink()
    with refused("layer 'data'", f"there is no file {file!r}", "Relative paths start from"):
        solver.solve()
    assert solver.iter == 0


@pytest.mark.parametrize("action", [Action.STOP, Action.SNAPSHOT, Action.SNAPSHOT_AND_STOP])
def test_a_request_at_any_moment_changes_nothing(action):
    """Moments within tests are among them, and those after the last iteration's extra pass."""
    write_project(BUSY_NET, **BUSY | {"random_seed": None, "max_iter": 4, "test_interval": 2})
    expected = finish(new_solver(1))
    for moment in range(4 + 3 * BUSY["test_iter"]):
        for path in Path().glob("snap_*"):
            path.unlink()
        first, actions = new_solver(1), iter([Action.NONE] * moment + [action])
        first.poll = lambda actions=actions: next(actions, Action.NONE)
        first.solve()
        assert next(actions, None) is None
        for state in list(Path().glob("*.solverstate")):
            assert finish(new_solver(2), state) == expected, (moment, state)


def test_a_finished_run_can_be_made_longer():
    write_project(BUSY_NET, **BUSY)
    expected = finish(new_solver(1))
    write_project(BUSY_NET, **BUSY | {"max_iter": 4})
    new_solver(1).solve()
    write_project(BUSY_NET, **BUSY)
    assert finish(new_solver(2), "snap_iter_4.solverstate") == expected


def test_the_plateau_policy_resumes_with_its_losses():
    plateau = {"lr_policy": '"plateau"', "plateau_winsize": [2] * 9, "gamma": 0.5, "snapshot": 1}
    write_project(BUSY_NET, **BUSY | plateau | {"average_loss": 3})
    unbroken = new_solver(1)
    expected = finish(unbroken)
    assert unbroken.schedule.current_step > 1
    for iteration in range(2, 9):
        assert finish(new_solver(2), f"snap_iter_{iteration}.solverstate") == expected


def test_weights_that_only_a_test_net_has_resume():
    net = BUSY_NET + linear("scores", "extra", options="include { phase: TEST }")
    write_project(net, **BUSY | {"random_seed": None, "snapshot": 5})
    expected = finish(new_solver(1))
    assert finish(new_solver(2), "snap_iter_5.solverstate") == expected


def test_arrays_in_memory_resume():
    options = "memory_data_param { batch_size: 2 channels: 3 height: 6 width: 7 }"
    write_project(layer("MemoryData", "", "data label", options) + head("data"), max_iter=4)
    first, second = new_solver(1), new_solver(2)
    for solver in (first, second):
        solver.net.data.set_arrays(images(6) / 255, np.arange(6))
    first.step(2)
    state = first.snapshot()
    first.solve()
    expected = files_of(4)
    second.solve(state)
    assert files_of(4) == expected


def test_a_gpu_resumes_its_data_and_its_dropout(gpu):
    write_project(BUSY_NET, **BUSY | {"snapshot": 5})
    _, expected, _ = finish(new_solver(1, gpu))
    _, loss, _ = finish(new_solver(2, gpu), "snap_iter_5.solverstate")
    assert loss == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def expected():
    write_project(BUSY_NET, **BUSY | {"snapshot": 5})
    return finish(new_solver(1))


def test_a_copied_snapshot_resumes_exactly(expected, caplog):
    Path("新 folder").mkdir()
    for path in Path().glob("snap_iter_5.*"):
        shutil.move(path, "新 folder")
    assert finish(new_solver(2), "新 folder/snap_iter_5.solverstate") == expected
    assert not [record for record in caplog.records if record.filename == "run_state.py"]


def test_an_hdf5_snapshot_resumes_exactly(expected):
    write_project(BUSY_NET, **BUSY | {"max_iter": 7, "snapshot_format": "HDF5"})
    new_solver(1).solve()
    write_project(BUSY_NET, **BUSY)
    assert finish(new_solver(2), "snap_iter_7.solverstate.h5") == expected


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda: Path("snap_iter_5.runstate").unlink(), "has no run state"),
        (lambda: shutil.copy("snap_iter_10.runstate", "snap_iter_5.runstate"), "Ignoring snap_"),
        (lambda: shutil.copy("snap_iter_10.caffemodel", "snap_iter_5.caffemodel"), "Ignoring"),
        (lambda: write_project(BUSY_NET, **BUSY | {"random_seed": 6}), "another random_seed"),
    ],
)
def test_without_a_side_file_of_its_own_the_data_starts_again(expected, change, phrase, caplog):
    change()
    solver = new_solver(2)
    solver.restore("snap_iter_5.solverstate")
    assert phrase in caplog.text and "As in Caffe" in caplog.text
    assert (solver.iter, solver.net.data()[1].tolist()) == (5, [0, 1, 2, 0])


def test_layers_that_cannot_resume_are_named(caplog):
    write_project(
        image_list() + python_layer("Counter").replace('"data"', '"x"').replace("label", "y")
    )
    state = new_solver(1).snapshot()
    Path("list.txt").write_text("0.png 0\n")
    with caplog.at_level(logging.WARNING):
        new_solver(2).solve(state)
    assert "starting afresh: train net, ImageData layer data." in caplog.text
    assert "layer 'x' (Python) has no run_state method" in caplog.text


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (lambda content: content[:-9], "the file is damaged"),
        (lambda content: content.replace(b'"pos": ', b'"pos":1'), "the file is damaged"),
        (lambda content: content.replace(b"state 1", b"state 2"), "has version 2"),
    ],
)
def test_an_unreadable_side_file_is_refused(expected, edit, phrase):
    side = Path("snap_iter_5.runstate")
    side.write_bytes(edit(side.read_bytes()))
    with refused("snap_iter_5.runstate", phrase, "or delete it"):
        new_solver(2).restore("snap_iter_5.solverstate")


def test_a_version_1_snapshot_still_resumes(caplog):
    """The files in version_1 must never be written again."""
    write_project()
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    unbroken, resumed = new_solver(1), new_solver(2)
    unbroken.step(6)
    resumed.restore("old_iter_3.solverstate")
    resumed.step(3)
    assert resumed.loss == pytest.approx(unbroken.loss, rel=1e-5)
    assert "afresh" not in caplog.text and "As in Caffe" not in caplog.text
