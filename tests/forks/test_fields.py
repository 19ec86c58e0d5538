"""The forks' fields on standard layers and solvers, and what snapshots keep of them."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import caffe_on_torch as cot
from caffe_on_torch.proto import schema, wire
from caffe_on_torch.proto.text import parse_prototxt
from caffe_on_torch.solvers.rates import Schedule
from tests.compare import assert_close
from tests.forks.checks import body
from tests.helpers import build, conv, layer, linear, refused, run_layer
from tests.parity import input_layer, one_layer, seed_weights

X = (2, 3, 6, 8)


@pytest.mark.parametrize(("ceil_mode", "size"), [("true", (3, 4)), ("false", (2, 3))])
def test_ceil_mode_rounds_the_size(ceil_mode, size, device):
    text = body("Pooling", "pooling_param", f"kernel_size: 3 stride: 2 ceil_mode: {ceil_mode}")
    (y,), (x,) = run_layer(text, [X], device=device)
    windows = [x[..., 2 * i : 2 * i + 3, 2 * j : 2 * j + 3] for i, j in np.ndindex(size)]
    assert_close(y, torch.stack([w.amax((2, 3)) for w in windows], 2).unflatten(2, size))


@pytest.mark.parametrize(
    ("option", "phase", "values"),
    [
        ("scale_train: false", "TRAIN", [0, 1]),
        ("scale_train: false", "TEST", [0.25]),
        ("sample_weights_test: true", "TEST", [0, 4]),
    ],
)
def test_dropout_options(option, phase, values, device):
    text = body("Dropout", "dropout_param", f"dropout_ratio: 0.75 {option}")
    (y,), (x,) = run_layer(text, [np.ones(4000)], phase=phase, device=device)
    y.sum().backward()
    assert y.unique().tolist() == values and torch.equal(x.grad, y)
    assert y.mean().item() == pytest.approx(0.25 if "scale" in option else 1, rel=0.1)


def solver_param(text):
    parse_prototxt(text, param := schema.SolverParameter())
    return param


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        ("lr_policy: 'multifixed' stagelr: [3, 2, 5] stageiter: [1, 2, 4]", [3, 3, 2, 5, 5, 5]),
        (
            "base_lr: 8 lr_policy: 'step' stepsize: 4 gamma: 0.5 warmup_iter: 3 warmup_start_lr: 2",
            [2, 4, 6, 8, 4, 4],
        ),
    ],
)
def test_rates_follow_their_formulas(text, rates):
    schedule = Schedule(solver_param(text))
    assert [schedule.rate(iteration) for iteration in range(6)] == rates


def test_multifixed_needs_a_rate_for_each_stage():
    with refused("a stagelr for each stageiter"):
        Schedule(solver_param("lr_policy: 'multifixed' stagelr: 1"))


def test_plateau_steps_down_when_the_loss_stops_falling():
    text = "base_lr: 8 gamma: 0.5 lr_policy: 'plateau' plateau_winsize: [2, 3]"
    schedule, rates = Schedule(solver_param(text)), []
    for iteration, loss in enumerate([5, 6, 4, 4, 7, 5, 3, 4, 4, 4, 4, 4, 4, 4]):
        schedule.observe(iteration, loss)
        rates.append(schedule.rate(iteration))
    assert rates == [8] * 4 + [4] * 5 + [2] * 5


def test_a_solver_on_a_plateau_steps_down_and_keeps_its_step(device):
    net = layer("DummyData", "", "x", "dummy_data_param { shape { dim: [2, 3] } }")
    net += linear("x", "y", options="loss_weight: 1")
    text = "base_lr: 0 gamma: 0.5 lr_policy: 'plateau' plateau_winsize: [2, 100] average_loss: 2"
    param = solver_param(f"{text} net_param {{ {net} }}")
    solver, resumed = cot.Solver(param, device), cot.Solver(param, device)
    solver.step(2)
    assert solver.schedule.current_step == 0
    solver.step(1)
    resumed.restore(solver.snapshot())
    resumed.step(2)
    assert solver.schedule.current_step == resumed.schedule.current_step == 1


def test_engines_and_memory_settings_have_no_effect(caplog):
    def outputs(net="", in_layer="", in_param=""):
        prototxt = (
            f"{net} "
            + input_layer({"x": X})
            + conv("x", "y", 2, f"kernel_size: 3 {in_param}", in_layer)
        )
        return seed_weights(build(prototxt))(torch.ones(X))

    plain = outputs()
    assert_close(
        outputs("engine: 'MKL2017' reduce_buckets: 2", "engine: ''", "engine: MKLDNN"), plain, 0
    )
    assert not caplog.text
    assert_close(outputs("global_grad_scale: 32", "forward_type: FLOAT16"), plain, 0)
    assert "FLOAT16 settings have no effect" in caplog.text


@pytest.mark.parametrize(
    ("message", "text", "phrases"),
    [
        ("Solver", "larc: true", ["no field 'larc'", "NVIDIA/caffe", "not implemented"]),
        ("Solver", "eval_type: 'detection'", ["no field 'eval_type'", "weiliu89/caffe"]),
        ("Solver", "device_id: [0, 1]", ["device_id takes one value"]),
        ("Net", "default_forward_type: DOUBLE", ["DOUBLE is not one of FLOAT, FLOAT16"]),
        ("Net", "layer { type: 'Data' transform_param { resize_param {} } }", ["'resize_param'"]),
        ("Net", "layer { type: 'BatchNorm' batch_norm_param { filler {} } }", ["'filler'"]),
    ],
)
def test_fields_that_we_lack_are_refused_by_name(message, text, phrases):
    with refused("<text>:1", *phrases):
        parse_prototxt(text, getattr(schema, f"{message}Parameter")())


FORK_NET = (
    "default_forward_type: FLOAT16 "
    + input_layer({"x": X})
    + conv("x", "a", 3, "kernel_size: 1 engine: MKL2017", "engine: 'MKL2017' forward_math: FLOAT")
    + layer("Pooling", "a", "b", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }")
    + layer("Upsample", "b", "c", "upsample_param { scale: 2 }")
    + layer("BN", "c", "d", "bn_param { eps: 2 }")
    + layer("Normalize", "d", "e", "norm_param { channel_shared: false }")
    + layer("PriorBox", "e x", "priors", "prior_box_param { min_size: 3 }")
    + layer("SmoothL1LossOHEM", "e x", "loss", "loss_param { normalization: NONE }")
    + conv("e", "plain")
)


def test_snapshots_hold_no_options_that_another_caffe_could_misread(live_caffe):
    (net := seed_weights(build(FORK_NET))).save("weights")
    content = memoryview(Path("weights").read_bytes())
    assert {field.number for field in wire.fields(content)} == {1, 100}
    options = {
        layer.spec.name: numbers
        for layer, saved in zip(net.layers, wire.payloads(content, 100), strict=True)
        if (numbers := [field.number for field in wire.fields(saved) if field.number >= 100])
    }
    assert options == {"inputs": [143], "plain": [106]}
    (again := build(FORK_NET)).load_weights("weights")
    assert_close(again.state_dict(), net.state_dict(), 0)
    prototxt = input_layer({"e": X}) + conv("e", "plain")
    theirs = live_caffe("forks.loaded", prototxt=prototxt, path="weights")
    assert_close(theirs[-1], net.plain.blobs, 0)


def test_fork_nets_copy_and_change_their_type(device):
    net, x = seed_weights(build(FORK_NET, "TEST")).to(device), torch.randn(X, device=device)
    for other in copy.deepcopy(net), pickle.loads(pickle.dumps(net)), copy.deepcopy(net).double():
        assert_close(other(x), net(x))
    assert {top.dtype for top in other(x).values()} == {torch.float64}


def test_a_message_from_a_forks_own_schema_is_read_by_its_names():
    file = descriptor_pb2.FileDescriptorProto.FromString(schema.DESCRIPTOR.serialized_pb)
    (fields,) = (message.field for message in file.message_type if message.name == "LayerParameter")
    next(field for field in fields if field.name == "permute_param").number = 202
    descriptor = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    theirs = message_factory.GetMessageClass(descriptor.message_types_by_name["NetParameter"])()
    parse_prototxt(one_layer(body("Permute", "permute_param", "order: 1"), [(2, 3)])[0], theirs)
    assert cot.NetBuilder(theirs).build()(torch.ones(2, 3))["y0"].shape == (3, 2)
