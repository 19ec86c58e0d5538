"""A net at rest gives what it always gives, and leaves nothing behind."""

import copy
import pickle
import weakref

import pytest
import torch

from caffe_on_torch import BlobRunner, Solver
from caffe_on_torch.net.recorder import Recorder
from caffe_on_torch.proto import schema
from caffe_on_torch.solvers.solver import Action
from tests.compare import assert_close
from tests.helpers import conv, layer, linear
from tests.net.test_tape import SHAPE, make, tapes


def test_results_are_the_same_and_tapes_end_with_the_block():
    net, xs = make(), torch.randn(4, *SHAPE)
    expected = list(map(net, xs))
    with net.at_rest():
        assert_close(list(map(net, xs)), expected)
        (tape,) = map(weakref.ref, tapes(net._program().graph.nodes))
    assert tape() is None
    assert net(xs[0])["y"].requires_grad


def test_a_recorder_fills_every_blob_and_its_tapes_end_with_the_block():
    recorder, plain = Recorder(BlobRunner(make())), BlobRunner(make())
    runners = recorder.runner, plain
    with recorder.at_rest():
        for x in torch.randn(4, *SHAPE):
            for runner in runners:
                runner.blobs["x"].data = x
            recorder.evaluate(), recorder.publish(), plain.forward()
            assert_close(*({k: x.data for k, x in r.blobs.items()} for r in runners))
        (tape,) = map(weakref.ref, tapes(recorder._program(False).graph.nodes))
    assert tape() is None


@pytest.mark.parametrize(
    "other", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_the_net_and_its_copies_still_give_gradients(other):
    def gradients(net):
        with torch.enable_grad():
            return torch.autograd.grad(net(x)["y"].square().sum(), list(net.parameters()))

    net, x = make(), torch.randn(SHAPE)
    expected = gradients(net)
    with net.at_rest():
        for _ in range(3):
            net(x)
        learner = other(net)
        assert_close([gradients(learner) for _ in range(3)], [expected] * 3)
    with torch.no_grad():
        for _ in range(3):
            learner.a.weight.data.mul_(2)
            assert_close(learner(x), by_layer(learner, x))


def by_layer(net, x):
    return net._plain.run({"x": x}, net._modules, {})[0]


def test_options_set_at_rest_outlast_it():
    net, x = make(), torch.randn(SHAPE)
    net(x)
    with net.at_rest():
        net.run_with("bf16")
    assert_close(net(x), make().run_with("bf16")(x), 0)


@pytest.mark.parametrize("keeps_blobs", [False, True])
@pytest.mark.parametrize(
    "halve",
    [
        lambda solver: solver.net.a.weight.mul_(0.5),
        lambda solver: solver.net.a.weight.data.mul_(0.5),
        lambda solver: solver.net.a.weight.detach().numpy().__imul__(0.5),
        lambda solver: solver.net.a.blob(0).scale_data(0.5),
        lambda solver: solver.net.a.blob(0).data_view().__imul__(0.5),
    ],
)
def test_a_test_sees_what_poll_does_to_the_weights(halve, keeps_blobs, tmp_path):
    ones = "dummy_data_param { shape { dim: [2, 3, 8, 8] } data_filler { value: 1 } }"
    path = tmp_path / "net.prototxt"
    path.write_text(layer("DummyData", "", "x", ones) + conv("x", "a") + linear("a", "y"))
    param = schema.SolverParameter(net=str(path), lr_policy="fixed", test_iter=[8], test_interval=9)
    solver, batches = Solver(param, "cpu"), iter(range(8))
    if keeps_blobs:
        solver.keep_blobs()

    def poll():
        if next(batches) == 3:
            halve(solver)
        return Action.NONE

    solver.poll, before = poll, solver.net()["y"]
    assert_close(solver.test()["y"], (before + solver.net()["y"]) / 2)
