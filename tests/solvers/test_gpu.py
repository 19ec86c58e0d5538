"""What only a GPU can show. Other tests run there with --device cuda."""

import pytest
import torch

from caffe_on_torch import Solver
from tests.compare import assert_close
from tests.helpers import build, conv, data_layer, images, layer, linear, make_lmdb
from tests.parity import input_layer, weights_of
from tests.project import write_project


def test_convolution_is_true_float32_in_the_callers_backward_too(gpu):
    prototxt = input_layer({"x": (8, 64, 32, 32)}) + conv("x", "y", 64)
    results = []
    for dtype in (torch.float32, torch.float64):
        net = build(prototxt, seed=1).to(gpu, dtype)
        torch.manual_seed(0)
        x = torch.randn(8, 64, 32, 32).to(gpu, dtype).requires_grad_()
        y = net(x)["y"]
        y.square().sum().backward()
        results.append([y, x.grad, net.y.weight.grad])
    assert_close(*results)
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    "fields", [{}, {"iter_size": 2, "clip_gradients": 1, "snapshot_diff": "true"}]
)
def test_replayed_steps_follow_the_cpu_through_edits(fields, gpu):
    write_project(lr_policy='"exp"', gamma=0.9, test_iter=1, test_interval=7, **fields)
    solvers = [Solver.from_file("solver.prototxt", device) for device in ("cpu", gpu)]
    for solver in solvers:
        solver.step(8)
        solver.net.a.weight.data = solver.net.a.weight.data * 0.5
        solver.step(5)
        solver.optimizer.param_groups[0]["momentum"] = 0.5
        solver.step(5)
        solver.net.b.bias.requires_grad_(False)
        solver.step(5)
    assert_close(weights_of(solvers[1].net), weights_of(solvers[0].net), 1e-4)
    assert_close(solvers[1].test_scores, solvers[0].test_scores, 1e-4)


def test_a_step_never_waits_for_the_device(gpu):
    write_project(clip_gradients=1, iter_size=2)
    solver = Solver.from_file("solver.prototxt", gpu)
    solver.step(8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        solver.step(3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert solver.iter == 11


def test_replayed_dropout_draws_a_new_mask(gpu):
    make_lmdb("db", images(1))
    net = (
        data_layer(batch_size=1)
        + layer("Dropout", "data", "data")
        + linear("data", "y", 1, "loss_weight: 1")
    )
    write_project(net, base_lr=0)
    solver, losses = Solver.from_file("solver.prototxt", gpu), set()
    for _ in range(10):
        solver.step()
        losses.add(solver.loss)
    assert len(losses) == 10
