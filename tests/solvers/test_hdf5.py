import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe_on_torch as cot
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.snapshots import read_solver_state, read_weights
from tests.compare import assert_close
from tests.helpers import build, layer, linear, refused
from tests.parity import input_layer, seed_weights, weights_of
from tests.training import NET, RULES, caffe_snapshots, our_solver

HDF5 = "snapshot_format: HDF5"
INPUT = input_layer({"x": (2, 3)})
SHARED = 'param { name: "w" }'


def without_times(content):
    """Each dataset's header has a message with its time of writing."""
    return re.sub(rb"(?s)(?<=\x12\0\x08\0\0\0\0\0\x01\0\0\0).{4}", b"time", content)


def take(path):
    content = Path(path).read_bytes()
    Path(path).unlink()
    return without_times(content)


@pytest.mark.parametrize("rule", RULES)
def test_snapshots_have_caffes_bytes(rule, caffe, device):
    caffe_snapshots(caffe, rule, HDF5, [10])
    paths = ["caffe_iter_10.caffemodel.h5", "caffe_iter_10.solverstate.h5"]
    solver = our_solver(device, rule, HDF5, prefix="caffe")
    solver.restore(paths[1])
    expected = list(map(take, paths))
    solver.snapshot()
    assert list(map(take, paths)) == expected


def test_snapshots_with_diffs_have_caffes_bytes(caffe, device):
    options, path = f"{HDF5} snapshot_diff: true", "caffe_iter_3.caffemodel.h5"
    caffe_snapshots(caffe, "SGD", options, [3])
    solver = our_solver(device, "SGD", options, prefix="caffe")
    solver.restore("caffe_iter_3.solverstate.h5")
    for learnable in solver.net.learnables:
        # SGD's update, which is what the diff holds, is its history.
        learnable.tensor.grad = solver.optimizer.history(learnable.tensor)[0]
    expected = take(path)
    solver.snapshot()
    assert take(path) == expected


NETS = {
    "no_weights": INPUT + layer("ReLU", "x", "y"),
    "a_blob_without_axes": INPUT + layer("Scale", "x", "y", "scale_param { num_axes: 0 }"),
    "first_blob_borrowed": INPUT + linear("x", "y", 3, SHARED) + linear("y", "z", 3, SHARED),
    "borrower_sorts_first": INPUT + linear("x", "z", 3, SHARED) + linear("z", "a", 3, SHARED),
    "many_layers": INPUT + "".join(linear("x", f"layer_{i * 37 % 50}") for i in range(50)),
    "large_blobs": INPUT + linear("x", "y", 300) + linear("y", "z", 2),
    "non_ascii_name": INPUT + linear("x", "y", name="çouche"),
}


@pytest.mark.parametrize("case", NETS)
def test_saved_weights_have_caffes_bytes_and_load_back(case, caffe):
    theirs = caffe("nets.saved", steady=False, prototxt=NETS[case], phase="TRAIN", hdf5=True)
    net = seed_weights(build(NETS[case]))
    net.save("ours.h5")
    assert take("ours.h5") == without_times(theirs)
    Path("no_telling_suffix").write_bytes(theirs)
    fresh = build(NETS[case])
    fresh.load_weights("no_telling_suffix")
    assert_close(weights_of(fresh), weights_of(net), 0)


@pytest.mark.parametrize(
    "names",
    [
        ("inception/1x1", "inception/3x3"),
        ("fc", "fc/relu"),
        ("fc/relu", "fc"),
        ("fc", "fc/0"),
        ("fc/0", "fc"),
        ("/fc", "fc/"),
        ("a//b", "a/b"),
        ("", "."),
        ("twin", "twin"),
    ],
    ids=str,
)
def test_any_layer_name_survives_a_snapshot(names, device):
    net = NET + linear("first", "a", name=names[0]) + linear("first", "b", name=names[1])
    solver, resumed = (our_solver(device, "SGD", HDF5, net=net) for _ in range(2))
    solver.step(2)
    resumed.restore(solver.snapshot())
    assert_close(weights_of(resumed.net), weights_of(solver.net), 0)


def test_double_precision_loads_as_in_caffe(live_caffe):
    values = [np.random.RandomState(0).randn(*shape) for shape in ((3, 3), (3,))]
    with h5py.File("double.h5", "w") as file:
        file["data/y/0"], file["data/y/1"] = values
    blobs = [schema.BlobProto(shape={"dim": x.shape}, double_data=x.flat) for x in values]
    model = schema.NetParameter(layer=[schema.LayerParameter(name="y", blobs=blobs)])
    Path("double.caffemodel").write_bytes(model.SerializeToString())
    prototxt = INPUT + linear("x", "y")
    for path in ("double.h5", "double.caffemodel"):
        net = build(prototxt)
        net.load_weights(path)
        assert_close(weights_of(net), live_caffe("nets.loaded", prototxt=prototxt, path=path), 0)


def test_read_weights_gives_each_layer_by_its_name():
    net = build(INPUT + linear("x", "y", name="block/fc"))
    net.save("w.h5")
    assert_close(cot.read_weights("w.h5"), {"block/fc": weights_of(net)[1]}, 0)


def test_the_two_kinds_of_file_are_not_taken_for_each_other():
    state = our_solver("cpu", "SGD", HDF5).snapshot()
    with refused(state, "not Caffe weights", "history"):
        read_weights(state)
    with refused("caffemodel.h5", "not a solver state", "data"):
        read_solver_state("ours_iter_0.caffemodel.h5")


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_truncated_file_is_refused(share):
    build(INPUT + linear("x", "y")).save("w.h5")
    content = Path("w.h5").read_bytes()
    Path("w.h5").write_bytes(content[: int(len(content) * share)])
    with refused("w.h5", "cannot be read"):
        read_weights("w.h5")


@pytest.mark.parametrize(
    "content", [{"data/y/kernel": [1.0]}, {"data/y/0": "text"}, {"data/y/5000": [1.0]}], ids=str
)
def test_a_foreign_hdf5_file_is_refused(content):
    with h5py.File("w.h5", "w") as file:
        file.update(content)
    with refused("w.h5", "cannot be read as Caffe weights"):
        read_weights("w.h5")


@pytest.mark.parametrize(
    "changed", [{"iter": [-1]}, {"iter": [1, 2]}, {"history/0": None}], ids=str
)
def test_a_damaged_state_is_refused(changed):
    path = our_solver("cpu", "SGD", HDF5).snapshot()
    with h5py.File(path, "r+") as file:
        for name, value in changed.items():
            del file[name]
            if value:
                file[name] = value
    with refused(path, "cannot be read as a solver state"):
        read_solver_state(path)


def test_saving_into_a_missing_folder_is_refused():
    with refused("nowhere/w.h5", "cannot be written"):
        build(INPUT + linear("x", "y")).save("nowhere/w.h5")
