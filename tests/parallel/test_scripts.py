"""Several ranks from Python."""

import contextlib
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from tests.compare import assert_close
from tests.data.samples import write_pictures
from tests.helpers import images, layer, make_lmdb
from tests.parallel.launching import (
    ENVIRONMENT,
    assert_as_one_process,
    log_of,
    torchrun,
    write_solver,
)

# Twelve records labelled 0 to 11, in an order that each rank's own seed would choose.
DATABASE = 'source: "twelve" backend: LMDB batch_size: 2'
SHUFFLED = {
    "skipping": ("Data", f"data_param {{ {DATABASE} rand_skip: 11 }}"),
    "shuffled": ("Data", f"data_param {{ {DATABASE} shuffle: true }}"),
    "hdf5": ("HDF5Data", 'hdf5_data_param { source: "files.txt" batch_size: 2 shuffle: true }'),
    "images": (
        "ImageData",
        'image_data_param { source: "list.txt" root_folder: "pictures/" batch_size: 2 '
        "shuffle: true }",
    ),
}
RUNS = [(rule, overlap) for rule in ("SGD", "Adam") for overlap in ("true", "false")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.chdir(folder):
        for rule, overlap in RUNS:
            options = f"max_iter: 20 layer_wise_reduce: {overlap}"
            write_solver(rule, options, f"same_{rule}_{overlap}")
        write_solver("SGD", "max_iter: 20 debug_info: true display: 2", "same_by_layer")
        write_solver("SGD", "test_iter: 1 test_interval: 100", "tested")
        make_lmdb("twelve", images(12), classes=12)
        write_pictures([(4, 4, 3)] * 12)
        with h5py.File("rows.h5", "w") as file:
            file["data"] = file["label"] = np.arange(12.0)
        Path("files.txt").write_text("rows.h5")
        for name, (kind, options) in SHUFFLED.items():
            net = layer(kind, "", "data label", options)
            Path(f"data_{name}.prototxt").write_text(f'net_param {{ {net} }} lr_policy: "fixed"')
        command = [*torchrun()[0], "-m", "tests.parallel.ranks_script"]
        done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-5000:]
    return folder, [torch.load(folder / f"seen_{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(("rule", "overlap"), RUNS)
def test_two_ranks_train_as_one_at_twice_the_batch(rule, overlap, run):
    folder, (first, second) = run
    name = f"same_{rule}_{overlap}"
    assert_as_one_process(folder / f"{name}_iter_20.caffemodel", rule)
    assert_close(second[name], first[name], 0)


def test_a_net_that_runs_layer_by_layer_is_averaged_too(run):
    assert_as_one_process(run[0] / "same_by_layer_iter_20.caffemodel", "SGD")


def test_gradients_leave_during_the_last_backward_pass(run):
    overlapped, afterwards = (run[1][0][f"events_same_SGD_{flag}"] for flag in ("true", "false"))
    # iter_size is 2, so backward reaches the first layer twice.
    assert overlapped[:2] == ["first layer", "sent"] and "first layer" in overlapped[2:]
    assert afterwards[:2] == ["first layer"] * 2 and len(afterwards) == len(overlapped)


@pytest.mark.parametrize("name", SHUFFLED)
def test_ranks_share_one_random_order(name, run):
    labels = torch.stack([seen[f"data_{name}"] for seen in run[1]], 2)
    for epoch in labels.reshape(2, 12).tolist():
        assert sorted(epoch) == list(range(12))


def test_what_only_rank_0_restored_reaches_all(run):
    first, second = (seen["restored"] for seen in run[1])
    assert first[0] == second[0] == 22
    assert_close(second[1], first[1], 0)


def test_ranks_wait_out_a_long_test_and_stop_with_it(run):
    assert [seen["stopped_at"] for seen in run[1]] == [0, 0]


def test_ranks_with_different_solvers_are_refused(run):
    assert all("Give every rank the same solver and net" in seen["unlike"] for seen in run[1])


def test_pycaffe_joins_by_itself_under_torchrun(run):
    assert_as_one_process(run[0] / "pycaffe_1_of_2.caffemodel", "SGD")


def test_pycaffe_nccl_joins_three_processes(start):
    solver = write_solver("SGD", "max_iter: 20")
    log_of(start(sys.executable, "-m", "tests.parallel.pycaffe_script", solver))
    for rank in range(3):
        assert_as_one_process(f"rank_{rank}.caffemodel", "SGD", ranks=3)
