"""Caffe's operations on nets and solvers. tests/pycaffe compares most of them with real Caffe."""

import logging
from pathlib import Path

import numpy as np
import torch

from caffe_on_torch import BlobRunner, NetBuilder, Solver
from caffe_on_torch.proto import schema
from tests.compare import assert_close
from tests.helpers import build, conv, cot, layer, linear, messages, refused
from tests.parity import input_layer, seed_weights, weights_of
from tests.project import NET, assert_same_log, write_project

INPUT = input_layer({"x": (2, 3, 4, 4)})
CHAIN = INPUT + conv("x", "y") + layer("BatchNorm", "y", "y") + layer("Scale", "y", "y")
FORCED = "force_backward: true\n"


def fed(prototxt, device):
    runner = BlobRunner(seed_weights(build(prototxt, "TEST")).to(device))
    runner.blobs["x"].data = torch.rand(2, 3, 4, 4, device=device)
    return runner


def test_to_proto_is_what_save_writes():
    net = build(CHAIN + layer("AbsVal", "y", "z", "loss_weight: 2"))
    net.y.blob(0).diff_view()[...] = 3
    for with_diff in (False, True):
        net.save("saved", with_diff)
        assert net.to_proto(with_diff).SerializeToString() == Path("saved").read_bytes()
    assert (net.z.loss_weights, net.y.loss_weights) == ([2], [0])
    assert [x.param_propagate_down(0) for x in net.layers[1:4]] == [True, False, True]


def test_copied_weights_do_not_follow_their_source():
    source, target = seed_weights(build(CHAIN)), build(CHAIN)
    expected = weights_of(source)
    target.copy_weights(source)
    source.y.blob(0).scale_data(2)
    assert_close(weights_of(target), expected, 0)
    with refused("layer 'y'", "shapes"):
        build(INPUT + conv("x", "y", 5)).share_weights(source)


def test_filtering_needs_no_data_and_builds_nothing():
    builder = NetBuilder.from_text(NET)
    kept = builder.filtered(builder.state("TRAIN", 2, ["a"]))
    assert [x.data_param.batch_size for x in kept.layer if x.type == "Data"] == [4]
    assert "Accuracy" not in [x.type for x in kept.layer]
    assert kept.state == schema.NetState(phase=schema.TRAIN, level=2, stage=["a"])


def test_a_net_with_no_backward_keeps_no_tape_and_fuses_its_chain(device):
    runner = fed(CHAIN, device)
    runner.forward()
    assert not runner._tapes
    assert len(runner._steps_for(0, 3)) == 1
    assert_close(runner.blobs["y"].data, runner.net(runner.blobs["x"].data)["y"])


def test_repeated_backward_through_an_in_place_scale_adds_equal_gradients(device):
    runner = fed(FORCED + CHAIN, device)
    runner.forward()
    diffs = []
    for _ in range(2):
        runner.blobs["y"].diff_view()[...] = 1
        runner.backward()
        diffs.append(runner.weights[3][0].diff.clone())
    scale = runner.weights[3][0].data
    assert_close(diffs[0], runner.blobs["y"].data.sum((0, 2, 3)) / scale, 1e-4)
    assert_close(diffs[1], 2 * diffs[0])


def test_a_loss_that_another_layer_reads_counts_once_by_blob(device):
    tail = layer("EuclideanLoss", "a b", "loss") + layer("Exp", "loss", "more", "loss_weight: 0.1")
    runner = fed(INPUT + linear("x", "a", 1) + linear("x", "b", 1) + tail, device)
    runner.blobs["x"].scale_data(0.1)
    whole = runner.net.evaluate({"x": runner.blobs["x"].data}).loss
    (expected,) = torch.autograd.grad(whole, runner.net.a.weight)
    for _ in range(2):
        runner.net.clear_param_diffs()
        assert_close(runner.forward(), whole)
        runner.backward()
        assert_close(runner.net.a.weight.grad, expected)


def test_a_weighted_top_that_grows_keeps_its_weight(device):
    runner = fed(INPUT + layer("AbsVal", "x", "y", "loss_weight: 2"), device)
    runner.forward()
    runner.blobs["x"].data = torch.ones(5, 3, 4, 4)
    assert runner.forward().item() == 2 * 5 * 48


def test_backward_runs_after_the_weights_change(device):
    runner = fed(FORCED + INPUT + linear("x", "y", 1), device)
    runner.forward()
    runner.net.y.blob(0).scale_data(2)
    runner.blobs["y"].diff_view()[...] = 1
    runner.backward()
    assert_close(runner.blobs["x"].diff[0].flatten(), runner.net.y.weight[0])


def test_backward_without_a_matching_forward_is_refused(device):
    runner = fed(FORCED + CHAIN, device)
    runner.forward()
    runner.blobs["x"].reshape(1, 3, 5, 5)
    runner.reshape()
    with refused("layer 'scale_y'", "change of shape", "run forward"):
        runner.backward()
    with refused("no layer 9", "0 to 3"):
        runner.forward(0, 9)
    write_project()
    solver = Solver.from_file("solver.prototxt", device)
    (runner,) = solver.keep_blobs()
    runner.forward()
    solver.step()
    with refused("solver's step", "run forward"):
        runner.backward()


def test_a_view_makes_weights_and_history_contiguous():
    write_project()
    plain, viewed = (Solver.from_file("solver.prototxt", "cpu") for _ in range(2))
    viewed.keep_blobs()
    viewed.step(2)
    weight = viewed.net.conv.weight
    assert not weight.is_contiguous()
    assert np.shares_memory(viewed.net.conv.blob(0).data_view(), weight.detach().numpy())
    assert all(x.is_contiguous() for x in (weight, *viewed.optimizer.history(weight)))
    viewed.step(3)
    plain.step(5)
    assert_close(weights_of(viewed.net), weights_of(plain.net))


def test_training_goes_on_after_a_move(device):
    write_project(test_iter=1, test_interval=2)
    plain, moved = (Solver.from_file("solver.prototxt", "cpu") for _ in range(2))
    runners = moved.keep_blobs()
    moved.step(3)
    runners[0].weights[1][0].diff_view()
    moved.to(device).step(5)
    plain.step(8)
    assert_close(weights_of(moved.net), weights_of(plain.net), 1e-4)
    assert_close(moved.test_scores, plain.test_scores, 1e-4)
    assert_close(0.7 * runners[0].blobs["loss"].data, plain.loss, 1e-4)


def test_debug_info_in_a_solver_logs_caffes_lines(caffe, device, caplog):
    write_project(debug_info="true", display=5, max_iter=6, test_iter=1, test_interval=4)
    log = caffe("debugging.log_of", steady=False, command="train -solver solver.prototxt")
    with caplog.at_level(logging.INFO, "caffe_on_torch"):
        Solver.from_file("solver.prototxt", device).solve()
    assert sum("[Backward] All net params" in line for line in caplog.messages) == 2
    # The last line is the command's, not the solver's.
    assert_same_log(caplog.messages, messages(log)[:-1], "Solving", 1e-3)


def test_debug_info_in_a_net_logs_caffes_lines(caffe):
    write_project("debug_info: true\n" + NET)
    seed_weights(build(NET)).save("weights")
    command = "test -model net.prototxt -weights weights -iterations 2"
    log = caffe("debugging.log_of", steady=False, command=command)
    assert_same_log(messages(cot(*command.split()).stderr), messages(log), "Running for")


def test_a_weights_diff_does_not_share_the_memory_of_a_tops(device):
    def user(top, shape):
        options = 'param { name: "w" share_mode: PERMISSIVE } loss_weight: 1'
        return layer(
            "Parameter", "", top, f"parameter_param {{ shape {{ dim: {shape} }} }} {options}"
        )

    runner = BlobRunner(build(user("a", [2]) + user("b", [1, 2])).to(device))
    runner.forward()
    runner.backward()
    assert runner.blobs["b"].diff.tolist() == [[1, 1]]
    assert runner.weights[0][0].diff.tolist() == [2, 2]
