"""Every solver that ships with Caffe, and every real net that needs no fork."""

import csv
import math
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import caffe_on_torch as cot
from caffe_on_torch.net.wiring import UNNAMED_TOP
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.text import format_prototxt, read_prototxt
from tests.compare import assert_close
from tests.parity import weights_of
from tests.zoo.stand_ins import WRITERS, write_stand_ins

ZOO = os.environ.get("COT_ZOO")


def each_in_the_zoo(wanted):
    """Parametrize by `path`. Without a zoo there is one case, for the `zoo` fixture to skip."""
    paths = ["no zoo"]
    if ZOO:
        with Path(ZOO, "index.tsv").open() as index:
            paths = [row["path"] for row in csv.DictReader(index, delimiter="\t") if wanted(row)]
        assert paths
    return pytest.mark.parametrize("path", paths)


def shortened_solver(zoo, path):
    """The solver with short tests, in a folder with its unchanged nets and stand-in data."""
    repository = zoo / Path(path).parts[0]
    for file in (*repository.rglob("*.prototxt"), *repository.rglob("*_iter_*")):
        copy = file.relative_to(repository)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    param = schema.SolverParameter()
    read_prototxt(zoo / path, param)
    files = [name for name in (param.net, param.train_net, *param.test_net) if name]
    for name in files:
        if "lenet_auto" in name:  # a notebook writes these two
            Path(name).parent.mkdir(exist_ok=True)
            shutil.copyfile("examples/mnist/lenet_train_test.prototxt", name)
        write_stand_ins(NetDefinition.from_file(name).param)
    write_stand_ins(NetDefinition.from_message(param.net_param).param)
    param.test_iter[:] = [1] * len(param.test_iter)
    param.solver_mode = param.CPU
    return param


def is_stock_solver(row):
    return row["kind"] == "solver" and row["path"].startswith("BVLC-caffe/")


def is_imagenet(row):
    return "/models/" in row["path"] or "pascal" in row["path"]


def assert_same_progress(start, ours, theirs):
    """One ReLU or maximum that rounds the other way moves a gradient by a whole term.

    So steps are compared by their length, and only to a hundredth.
    """
    start, ours, theirs = (
        [torch.as_tensor(blob).cpu() for blobs in weights for blob in blobs]
        for weights in (start, ours, theirs)
    )
    steps = [(after - before).norm() for before, after in zip(start, theirs, strict=True)]
    for step, mine, expected in zip(steps, ours, theirs, strict=True):
        # Where a gradient's terms cancel, as in a siamese net's last biases, it is all rounding.
        rounding = 1e-7 * expected.norm() + 1e-6 * max(steps)
        assert (mine - expected).norm() <= 0.01 * step + rounding


@each_in_the_zoo(lambda row: is_stock_solver(row) and not is_imagenet(row))
def test_small_stock_solvers_train_as_in_caffe(path, zoo, live_caffe, device):
    param = shortened_solver(zoo, path)
    param.max_iter = 3
    solver = cot.Solver(param, device)
    start = weights_of(solver.net)
    solver.net.save("start.caffemodel")
    solver.solve()
    written = {path.name.split(".")[1] for path in Path().glob(f"{param.snapshot_prefix}_iter_3.*")}
    assert written == {"caffemodel", "solverstate", "runstate"}
    if param.HasField("net_param"):  # Caffe does not upgrade it, and so trains an empty net
        param.net_param.CopyFrom(NetDefinition.from_message(param.net_param).param)
    param.test_initialization = False
    text = format_prototxt(param)
    theirs = live_caffe("zoo.trained", solver=text, steps=3, start="start.caffemodel")
    assert_same_progress(start, weights_of(solver.net), theirs)


@each_in_the_zoo(lambda row: is_stock_solver(row) and is_imagenet(row))
def test_imagenet_solvers_take_a_step_and_test(path, zoo, device):
    param = shortened_solver(zoo, path)
    param.max_iter, param.test_interval, param.test_initialization = 1, 1, False
    param.snapshot_after_train = False
    solver = cot.Solver(param, device)
    start = [learnable.tensor.detach().clone() for learnable in solver.net.learnables]
    solver.solve()
    assert 0 < solver.loss < math.inf
    assert all(score.isfinite() for score in solver.test_scores[0].values())
    for learnable, before in zip(solver.net.learnables, start, strict=True):
        assert learnable.tensor.isfinite().all() and not learnable.tensor.equal(before)


def test_a_real_snapshot_in_the_old_format_resumes_as_in_caffe(zoo, live_caffe, device):
    folder = "examples/cifar10"
    param = shortened_solver(zoo, f"everpeace-caffe/{folder}/cifar10_quick_solver_lr1.prototxt")
    state = f"{folder}/cifar10_quick_iter_4000.solverstate"
    solver = cot.Solver(param, device)
    solver.restore(state)
    assert solver.iter == 4000
    start = weights_of(solver.net)
    solver.step(2)
    theirs = live_caffe("zoo.trained", solver=format_prototxt(param), steps=2, start=state)
    assert_same_progress(start, weights_of(solver.net), theirs)


def is_plain_net(row):
    """Python layers need their repositories' modules."""
    if row["kind"] not in ("train", "deploy") or row["needs"]:
        return False
    return not re.search(rb"""["']Python["']""", Path(ZOO, row["path"]).read_bytes())


@each_in_the_zoo(lambda row: is_plain_net(row) and row["caffe_1_0"] != "rejects")
def test_nets_build_with_caffes_shapes(path, zoo, live_caffe):
    # Two nets name data outside their own folder, where no test may write.
    Path("net.prototxt").write_bytes(
        re.sub(rb'"(/home/|\.\./\.\./)', b'"', (zoo / path).read_bytes())
    )
    definition = NetDefinition.from_file("net.prototxt")
    write_stand_ins(definition.param)
    rules = [rule for x in definition.param.layer if x.type in WRITERS for rule in x.include]
    states = {(schema.enum_name(rule, "phase"), *rule.stage) for rule in rules} or {("TEST",)}
    for phase, *stages in states:
        net = cot.NetBuilder(definition).build(phase, stages=stages)
        blobs = {value.name: list(value.shape) for value in net.graph.values}
        blobs.pop(UNNAMED_TOP, None)
        assert live_caffe("zoo.shapes", path="net.prototxt", phase=phase, stages=stages) == {
            "layers": [layer.spec.name for layer in net.layers],
            "blobs": blobs,
            "weights": [[list(blob.shape) for blob in layer.blobs] for layer in net.layers],
        }


@each_in_the_zoo(lambda row: is_plain_net(row) and row["caffe_1_0"] == "rejects")
def test_the_net_that_caffe_rejects_for_its_shapeless_input_runs(path, zoo):
    x = torch.randn(2, 3, 4, 5)
    top = cot.load(zoo / path)(x)["output"]
    # It slices and joins channels, with a Sigmoid on a slice that it does not use.
    assert top.equal(x.flatten(1))


@each_in_the_zoo(lambda row: re.search(r"/layer_\w+\.prototxt", row["path"]))
def test_layer_fixtures_match(path, zoo, device):
    prototxt = zoo / path
    weights, own_input = map(prototxt.with_suffix, (".caffemodel", ".input.npy"))
    net = cot.load(prototxt, weights if weights.exists() else None).to(device)
    (top,) = net(
        np.load(own_input if own_input.exists() else prototxt.parent / "blob.npy")
    ).values()
    expected = np.load(prototxt.with_suffix(".npy"))
    assert_close(top.reshape(expected.shape), expected)
