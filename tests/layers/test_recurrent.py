import copy
import pickle

import numpy as np
import pytest
import torch

from tests.compare import assert_close
from tests.helpers import build, data_layer, images, layer, linear, make_lmdb, refused, run_layer
from tests.parity import (
    as_arrays,
    compare_net,
    input_layer,
    one_layer,
    run_whole,
    seed_weights,
    weights_of,
)
from tests.training import caffe_snapshots, our_solver

T, N, H = 4, 3, 5
X, STATIC, STATE = (T, N, 2, 3), (N, 2, 2), (1, N, H)
CONT = np.array([[0, 1, 0], [1, 1, 1], [1, 0, 1], [1, 1, 0]])
STATES = {"RNN": 1, "LSTM": 2}
FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "uniform" }'
each_kind = pytest.mark.parametrize("kind", STATES)


def options(extra="", outputs=H):
    return f"recurrent_param {{ num_output: {outputs} {FILLERS} {extra} }}"


def body(kind, extra="", outputs=H):
    return f'type: "{kind}" {options(extra, outputs)}'


BOTTOMS = {
    "sequences_begin_anywhere": [X, CONT],
    "static_input": [X, CONT, STATIC],
    "one_step": [(1, N, 4), CONT[:1]],
    "one_stream": [(T, 1, 4), CONT[:, :1]],
}


@each_kind
@pytest.mark.parametrize("case", BOTTOMS)
def test_matches_caffe(kind, case, assert_matches_caffe):
    assert_matches_caffe(body(kind), BOTTOMS[case])


@each_kind
def test_the_state_carries_into_the_next_pass(kind, assert_matches_caffe):
    assert_matches_caffe(body(kind), [X, CONT], repeats=3)


@each_kind
def test_cont_scales_the_state(kind, assert_matches_caffe):
    assert_matches_caffe(body(kind), [X, CONT * 0.5], backward=None)


@each_kind
@pytest.mark.parametrize("streams", [2, 6])
def test_the_number_of_streams_may_change(kind, streams, assert_net_matches_caffe):
    prototxt, _ = one_layer(body(kind), [X, CONT])
    inputs = {"x0": (T, streams, 6), "x1": np.ones((T, streams))}
    assert_net_matches_caffe(prototxt, inputs, repeats=2)


@each_kind
def test_the_state_outlasts_fewer_streams_but_not_more(kind, caffe, device):
    prototxt, _ = one_layer(body(kind), [X, CONT])
    feeds = [as_arrays({"x0": (T, n, 6), "x1": np.ones((T, n))}) for n in (3, 2, 3, 4, 4)]
    net = seed_weights(build(prototxt, "TEST")).to(device)
    with torch.inference_mode():
        ours = [net(**feed) for feed in feeds[:-1]]
    ours.append(net(**feeds[-1]))
    assert_close(ours, caffe("recurrent.outputs", prototxt=prototxt, feeds=feeds))


@each_kind
@pytest.mark.parametrize("static", ["", "static"])
def test_exposed_state_matches_caffe(kind, static, assert_net_matches_caffe):
    names = ["h", "c"][: STATES[kind]]
    inputs = {"raw_x": X, "cont": CONT, "raw_static": STATIC} | dict.fromkeys(names, STATE)
    # Only what comes from weights gets a gradient, and only the first top has a loss.
    weights = "loss_weight: 1" + " loss_weight: 0" * len(names)
    prototxt = (
        input_layer(inputs)
        + layer("InnerProduct", "raw_x", "x", "inner_product_param { num_output: 2 axis: 2 }")
        + linear("raw_static", "static")
        + layer(
            kind,
            " ".join(["x cont", static, *names]),
            " ".join(["y", *(f"last_{name}" for name in names)]),
            f"{options('expose_hidden: true')} {weights}",
        )
    )
    assert_net_matches_caffe(prototxt, inputs, backward="loss", repeats=2)


def test_lstm_unit_matches_caffe(assert_matches_caffe):
    assert_matches_caffe('type: "LSTMUnit"', [STATE, (1, N, 4 * H), CONT[:1]], tops=2)


@each_kind
def test_a_size_that_takes_the_fast_products_matches_caffe(kind, live_caffe, device):
    cont = np.random.RandomState(0).rand(2, 2048) < 0.7
    prototxt, inputs = one_layer(body(kind, outputs=32), [(2, 2048, 16), cont])
    compare_net(live_caffe, device, prototxt, inputs)


@each_kind
@pytest.mark.parametrize("bottoms", ["x cont", "x cont static"])
def test_a_seed_gives_caffes_weights_here_and_in_later_layers(kind, bottoms, caffe):
    prototxt = (
        input_layer({"x": X, "cont": CONT, "static": STATIC})
        + layer(kind, bottoms, "y", options())
        + linear("y", "z")
    )
    assert_close(
        weights_of(build(prototxt, seed=4)), caffe("nets.filled", prototxt=prototxt, seed=4), 0
    )


@each_kind
@pytest.mark.parametrize("tuned", [True, False])
def test_gradients_are_true_through_exposed_state_and_any_cont(kind, tuned, device, caplog):
    bottoms = [(2, N, 2), CONT[:2] * 0.7, (N, 1), *[(1, N, 2)] * STATES[kind]]
    prototxt, inputs = one_layer(body(kind, "expose_hidden: true", 2), bottoms, 1 + STATES[kind])
    net = build(prototxt).to(device, torch.float64)
    assert "no gradient through the exposed state" in caplog.text
    if not tuned:
        net.tested.register_forward_hook(lambda *_: None)
    x, cont, *others = (torch.tensor(array).to(device, torch.float64) for array in inputs.values())

    def run(x, *others):
        return tuple(net(x, cont, *others[: len(bottoms) - 2]).values())

    # gradcheck perturbs in place, so the net sees changes to its parameters.
    wanted = [x.requires_grad_(), *(t.requires_grad_() for t in others), *net.parameters()]
    assert torch.autograd.gradcheck(run, wanted, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, wanted, fast_mode=True)


@each_kind
def test_two_layers_that_share_weights_do_so_at_every_step(kind, caffe, device, caplog):
    names = "".join(f'param {{ name: "p{i}" }} ' for i in range({"RNN": 5, "LSTM": 3}[kind]))
    inputs = as_arrays({"x": X, "cont": CONT})
    first = input_layer(inputs) + layer(kind, "x cont", "a", f"{options()} {names}")
    alone = caffe(
        "nets.passes",
        prototxt=first,
        phase="TRAIN",
        inputs=inputs,
        backward=None,
        seed=1,
        repeats=1,
    )
    net = build(first + layer(kind, "x cont", "b", f"{options()} {names}")).to(device)
    assert "first time step only" in caplog.text
    for blob, values in zip(net.a.blobs, alone["weights"][1], strict=True):
        blob.data.copy_(torch.from_numpy(values))
    assert_close(net(**inputs), dict.fromkeys("ab", alone["outputs"]["a"]))


def test_frozen_blobs_get_no_gradient(device, caplog):
    frozen = "param { lr_mult: 1 } param { lr_mult: 0 } param { lr_mult: 0 }"
    prototxt, inputs = one_layer(f"{body('LSTM')} {frozen} loss_weight: 1", [X, CONT])
    net = build(prototxt).to(device)
    run_whole(net, inputs, "loss")
    assert [blob.grad is not None for blob in net.tested.blobs] == [True, False, False]
    assert "clip_gradients counts" in caplog.text


@each_kind
def test_a_sequence_may_be_fed_in_pieces_of_any_length(kind, device):
    prototxt, inputs = one_layer(body(kind), [X, CONT])
    net = build(prototxt, "TEST").to(device)
    frozen, (x, cont) = net.freeze(), inputs.values()
    pieces = [frozen(x[t : t + 1], cont[t : t + 1])["y0"] for t in range(T)]
    assert_close(torch.cat(pieces), net(x, cont)["y0"])


@each_kind
def test_copies_take_the_state_and_state_dict_leaves_it_out(kind, device):
    prototxt, inputs = one_layer(body(kind), [X, CONT])
    net = build(prototxt).to(device)
    net(**inputs)
    copies = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    assert_close([twin(**inputs) for twin in copies], [net(**inputs)] * 2, 0)
    assert len(net.state_dict()) == len(net.tested.blobs)


@each_kind
def test_autocast(kind, device):
    prototxt, inputs = one_layer(body(kind), [X, CONT * [1, 0, 1]])
    net = build(prototxt).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        narrow = net(**inputs)["y0"]
    narrow.sum().backward()
    assert_close(narrow.float(), net(**inputs)["y0"], 0.05)  # bfloat16 has 8 bits


@each_kind
def test_export_carries_the_state(kind, device):
    prototxt, inputs = one_layer(body(kind), [X, CONT])
    net = build(prototxt, "TEST").to(device)
    tensors = tuple(torch.tensor(array, device=device) for array in inputs.values())
    exported = torch.export.export(copy.deepcopy(net), tensors).module()
    for _ in range(2):
        assert_close(exported(*tensors), net(*tensors))


@each_kind
def test_training_with_a_carried_state_tracks_caffe(kind, caffe, device):
    # A batch of 4 is 2 steps of 2 streams, and labels of 0 and 1 serve as cont.
    make_lmdb("db", images(7, (1, 2, 3)), classes=2)
    net = (
        data_layer(transform="scale: 0.01")
        + layer("Reshape", "data", "x", "reshape_param { shape { dim: [2, 2, 6] } }")
        + layer("Reshape", "label", "cont", "reshape_param { shape { dim: [2, 2] } }")
        + layer(kind, "x cont", "h", options())
        + layer("TanH", "h", "y")
        + layer("Reduction", "y", "loss", "reduction_param { operation: SUMSQ } loss_weight: 1")
    )
    (expected,) = caffe_snapshots(caffe, "Adam", "", [10], net)
    solver = our_solver(device, "Adam", net=net)
    solver.step(10)
    assert_close(weights_of(solver.net), expected, 1e-4)


@each_kind
def test_an_in_place_relu_leaves_the_gradient_true(kind, device):
    inputs = as_arrays({"x": X, "cont": CONT})
    start = "force_backward: true " + input_layer(inputs) + layer(kind, "x cont", "h", options())
    in_place, apart = (
        run_whole(build(start + layer("ReLU", "h", top), seed=1).to(device), inputs, "seeded")
        for top in ("h", "y")
    )
    assert_close(in_place["weight_diffs"], apart["weight_diffs"])


EXPOSED = body("LSTM", "expose_hidden: true")
MISTAKES = {
    "no_size": ('type: "LSTM"', [X, CONT], 1, "num_output is missing"),
    "cont_transposed": (body("LSTM"), [X, CONT.T], 1, "cont [3, 4]"),
    "no_time_axis": (body("RNN"), [(T,), (T,)], 1, "[T, N, ...]"),
    "no_steps": (body("RNN"), [(0, N, 2), (0, N)], 1, "T > 0"),
    "static_streams": (body("RNN"), [X, CONT, (T, 2)], 1, "must start with [3]"),
    "state_not_exposed": (body("LSTM"), [X, CONT, STATE, STATE], 3, "expose_hidden false"),
    "state_missing": (EXPOSED, [X, CONT, STATE], 3, "h_0, c_0"),
    "top_missing": (EXPOSED, [X, CONT, STATE, STATE], 1, "h_T, c_T"),
    "state_shape": (EXPOSED, [X, CONT, STATE, (N, H)], 3, "c_0 has shape [3, 5]"),
    "unit_gates": ('type: "LSTMUnit"', [STATE, STATE, (1, N)], 2, "[1, N, 4H]"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistakes_are_refused(case):
    text, bottoms, tops, phrase = MISTAKES[case]
    with refused("layer 'tested'", phrase):
        run_layer(text, bottoms, tops)


def test_an_input_of_another_width_is_refused():
    net = build(one_layer(body("LSTM"), [X, CONT])[0])
    with refused("layer 'tested'", "[4, 3, 7]", "need 6 values"):
        net(torch.zeros(T, N, 7), CONT)
