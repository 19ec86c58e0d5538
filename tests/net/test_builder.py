import cProfile
import logging
import pstats
from pathlib import Path

import pytest
import torch

from caffe_on_torch import NetBuilder, load
from caffe_on_torch.net.by_blob import BlobRunner
from caffe_on_torch.proto import schema
from tests.compare import assert_close
from tests.helpers import build, conv, layer, linear, refused
from tests.parity import input_layer, labels, seed_weights

INPUTS = {"x": (4, 3, 5, 6), "label": labels(4, 3)}
START = input_layer(INPUTS)


def loss(bottom, top="loss", options=""):
    return layer("SoftmaxWithLoss", f"{bottom} label", top, options)


def shared(name, options=""):
    return f'param {{ name: "{name}" {options} }}'


RULES = START + "".join(
    layer("ReLU", "x", name, rule)
    for name, rule in {
        "train": "include { phase: TRAIN }",
        "not_train": "exclude { phase: TRAIN }",
        "levels": "include { min_level: 1 max_level: 2 }",
        "both_stages": 'include { stage: "a" stage: "b" }',
        "either_stage": 'include { stage: "a" } include { stage: "b" }',
        "not_a": 'include { not_stage: "a" phase: TEST }',
        "Own_phase": "phase: TRAIN",
        "own_stage": 'include { stage: "from_file" }',
    }.items()
)


@pytest.mark.parametrize(
    ("phase", "level", "stages"),
    [("TRAIN", 0, []), ("TEST", 1, []), ("TEST", 2, ["a"]), ("TRAIN", 3, ["b", "a"])],
)
def test_layers_blobs_and_outputs_are_caffes(phase, level, stages, caffe):
    prototxt = 'state { level: 2 stage: "from_file" }' + RULES
    expected = caffe("nets.structure", prototxt=prototxt, phase=phase, level=level, stages=stages)
    net = build(prototxt, phase, level=level, stages=stages)
    assert [x.spec.name for x in net.layers] == expected["layers"]
    assert list(net.input_shapes) == expected["inputs"]
    assert net.output_names == expected["outputs"]
    assert {v.name: list(v.shape) for v in net.graph.values} == expected["blobs"]


BLOCK = (
    conv("x", "c", geometry="kernel_size: 3 pad: 1")
    + layer("BatchNorm", "c", "c")
    + layer("Scale", "c", "c", "scale_param { bias_term: true }")
    + layer("ReLU", "c", "c")
)
NETS = {
    "in_place_chain": BLOCK + linear("c", "y") + loss("y"),
    "branches": BLOCK
    + conv("c", "a", geometry="kernel_size: 1")
    + layer("Eltwise", "a c", "sum")
    + layer("Concat", "sum c a", "all")
    + linear("all", "y")
    + loss("y"),
    "one_blob_twice": linear("x", "a")
    + layer("Eltwise", "a a", "y", "eltwise_param { operation: PROD }")
    + loss("y"),
    "two_weighted_losses": linear("x", "a")
    + linear("a", "b")
    + loss("a", "first", "loss_weight: 0.3")
    + loss("b", "second", "loss_weight: 2"),
    "weight_on_a_blob_that_is_read": linear("x", "a", options="loss_weight: 0.1")
    + linear("a", "y")
    + loss("y"),
    "loss_with_weight_zero": linear("x", "a") + loss("a", options="loss_weight: 0"),
    "branch_off_the_loss": linear("x", "a") + linear("a", "unused") + linear("a", "y") + loss("y"),
    "frozen_layer": linear("x", "a")
    + linear("a", "b", options="param { lr_mult: 0 } param { lr_mult: 1 }")
    + loss("b"),
    "propagate_down": linear("x", "a")
    + linear("x", "b")
    + layer("Eltwise", "a b", "y", "propagate_down: [false, true]")
    + loss("y"),
    "propagate_down_on_one_branch": linear("x", "a")
    + linear("a", "b", options="propagate_down: false")
    + layer("Eltwise", "a b", "y")
    + loss("y"),
    "shared": linear("x", "a")
    + linear("a", "b", options=shared("w") + shared("b"))
    + linear("b", "c", options=shared("w"))
    + loss("c"),
    "shared_by_count": linear("x", "a", 2)
    + linear("a", "b", 6, shared("w"))
    + linear("x", "c", 4)
    + linear("c", "d", 3, shared("w", "share_mode: PERMISSIVE"))
    + loss("b", "first")
    + loss("d", "second"),
    "shared_kernel_read_as_a_matrix": conv("x", "c", 3, "kernel_size: 2", shared("w"))
    + linear("c", "a", 12)
    + linear("a", "y", 3, shared("w", "share_mode: PERMISSIVE"))
    + loss("y"),
    "shared_statistics": layer(
        "BatchNorm", "x", "a", "".join(shared(n, "lr_mult: 0") for n in "mvs")
    )
    + layer("ReLU", "a", "r")
    + layer("BatchNorm", "r", "b", "".join(shared(n, "lr_mult: 0") for n in "mvs"))
    + linear("b", "y")
    + loss("y"),
    "blobs_in_the_prototxt": linear("x", "y")
    + layer("Scale", "y", "y", "blobs { shape { dim: 3 } data: [1, 2, 3] }")
    + loss("y"),
}
# A bias before BatchNorm has a gradient of exactly 0, which leaves only rounding to compare.
NETS = {
    k: v.replace("kernel_size: 3 pad: 1", "kernel_size: 3 pad: 1 bias_term: false")
    for k, v in NETS.items()
}


@pytest.mark.parametrize("case", NETS)
def test_net_matches_caffe(case, assert_net_matches_caffe):
    assert_net_matches_caffe(START + NETS[case], INPUTS, backward="loss", repeats=2)


@pytest.mark.parametrize("case", ["frozen_layer", "propagate_down", "branch_off_the_loss"])
def test_force_backward_beats_every_other_flag(case, assert_net_matches_caffe):
    assert_net_matches_caffe(START + NETS[case], INPUTS, backward="seeded")


@pytest.mark.parametrize("case", NETS)
def test_saved_file_has_caffes_bytes(case, caffe, device):
    prototxt = 'name: "saved"' + START + NETS[case]
    seed_weights(build(prototxt)).to(device).save("ours")
    assert Path("ours").read_bytes() == caffe("nets.saved", prototxt=prototxt, phase="TRAIN")


def test_blobs_in_the_prototxt_replace_the_filler():
    net = build(START + NETS["blobs_in_the_prototxt"])
    assert net.scale_y.weight.tolist() == [1, 2, 3]


ALIASED = (
    linear("x", "a")
    + layer("Split", "a", "left right")
    + layer("ReLU", "left", "left")
    + layer("Eltwise", "left right", "y")
)


def test_in_place_layer_changes_its_aliases_as_in_caffe(assert_net_matches_caffe):
    assert_net_matches_caffe(START + ALIASED, INPUTS, backward=None)


def gradient_of_weights(prototxt, by_blob):
    net = seed_weights(build(START + prototxt))
    x = torch.linspace(-1, 1, 360).reshape(INPUTS["x"])
    if by_blob:
        runner = BlobRunner(net)
        runner.blobs["x"].data = x
        value = runner.forward()
        runner.backward()
    else:
        value = net.evaluate({"x": x}).loss
        value.backward()
    return value, net.learnables[0].tensor.grad


SUMMED = layer("ReLU", "y", "sum", "relu_param { negative_slope: 1 } loss_weight: 1")
# Each net that meets a bug of Caffe's, the same mathematics written safely, and the log's words.
DIFFERENCES = {
    "overwritten_value": (
        linear("x", "y") + layer("ReLU", "y", "y") + layer("Scale", "y", "y") + SUMMED,
        linear("x", "a") + layer("ReLU", "a", "b") + layer("Scale", "b", "y") + SUMMED,
        "Here it is the true gradient",
    ),
    "in_place_sum": (
        linear("x", "y") + linear("x", "b") + layer("Eltwise", "y b", "y") + SUMMED,
        linear("x", "a") + linear("x", "b") + layer("Eltwise", "a b", "y") + SUMMED,
        "Caffe overwrites the bottom",
    ),
    "loss_that_is_read": (
        linear("x", "a") + loss("a", "y") + SUMMED,
        linear("x", "a") + loss("a", "y", "loss_weight: 2"),
        "Here it counts once",
    ),
    "weighted_loss_that_is_read": (
        linear("x", "a") + loss("a", "y", "loss_weight: 3") + SUMMED,
        linear("x", "a") + loss("a", "y", "loss_weight: 4"),
        "Here it counts once",
    ),
}


@pytest.mark.parametrize("case", DIFFERENCES)
def test_caffes_bug_is_not_copied_and_the_log_says_so(case, caplog):
    meets_bug, safe, words = DIFFERENCES[case]
    expected = gradient_of_weights(safe, by_blob=False)
    assert not caplog.records
    assert_close(gradient_of_weights(meets_bug, by_blob=False), expected)
    assert [words in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("by_blob", [False, True])
def test_gradient_through_an_alias_is_the_true_one(by_blob):
    safe = linear("x", "a") + layer("ReLU", "a", "r") + layer("Eltwise", "r r", "y")
    expected = gradient_of_weights(safe + SUMMED, by_blob=False)
    assert_close(gradient_of_weights(ALIASED + SUMMED, by_blob), expected)


def test_usual_in_place_chain_meets_no_difference(caplog):
    build(START + BLOCK + layer("Dropout", "c", "c") + linear("c", "y") + loss("y"))
    assert not caplog.records


def test_scale_gradient_accumulates_at_batch_size_one(caplog):
    net = build(input_layer({"x": (1, 2)}) + layer("Scale", "x", "y", "loss_weight: 1"))
    for x in ([[1.0, 2.0]], [[10.0, 20.0]]):
        net(x)["y"].sum().backward()
    assert net.y.weight.grad.tolist() == [11, 22]
    assert "Here it accumulates" in caplog.text


def test_softmax_obeys_propagate_down():
    blocked = layer("Softmax", "a", "p", "propagate_down: false")
    product = layer("Eltwise", "a p", "y", "eltwise_param { operation: PROD } loss_weight: 1")
    net = build(input_layer({"a": (2, 3)}) + blocked + product)
    a = torch.rand(2, 3, requires_grad=True)
    net(a)["y"].sum().backward()
    assert_close(a.grad, a.softmax(1))


@pytest.mark.parametrize(
    ("layers", "phrases"),
    [
        (
            layer("Convolusion", "x", "y"),
            ("net.prototxt:2: layer 'y'", "Did you mean 'Convolution'?"),
        ),
        (layer("ReLU", "lable", "y"), ("net.prototxt:2", "top 'lable'. Did you mean 'label'?")),
        (linear("x", "y") + linear("x", "y"), ("net.prototxt:3", "produced by multiple sources")),
        (linear("x", "y") + layer("ReLU", "x", "x"), ("net.prototxt:3", "no earlier layer reads")),
        (layer("ReLU", "x", "y", "include {} exclude {}"), ("both include and exclude",)),
        (layer("ReLU", "x", "y", "loss_weight: [1, 2]"), ("2 values of loss_weight for 1 tops",)),
        (loss("x", options="propagate_down: true"), ("1 values of propagate_down for 2 bottoms",)),
        (layer("ReLU", "x", "y", "param {}"), ("1 `param` blocks, but the layer has 0 blobs",)),
        (layer("Scale", "x", "y", "blobs { data: 1 }"), ("`blobs` number 0 must hold 3 values",)),
        (
            linear("x", "a", 3, shared("w")) + linear("a", "b", 3, shared("w")),
            ("net.prototxt:3", "param 'w' has shape [3, 3] here, but [3, 90] in layer 'a'"),
        ),
        (
            linear("x", "a", 3, shared("w", "lr_mult: 1"))
            + linear("x", "b", 3, shared("w", "lr_mult: 2")),
            ("has lr_mult 2 here, but 1",),
        ),
    ],
)
def test_bad_net_is_named_by_file_line_and_layer(layers, phrases):
    Path("net.prototxt").write_text(START + layers)
    with refused(*phrases):
        load("net.prototxt")


def test_empty_net_is_refused():
    with refused("there is no layer for phase TEST"):
        build("", "TEST")


def test_builds_from_a_message_and_leaves_it_alone(caplog):
    caplog.set_level(logging.INFO)
    param = schema.NetParameter(input=["x"], input_dim=[1, 2, 3, 4])
    param.layer.add(name="r", type="ReLU", bottom=["x"], top=["y"])
    before = param.SerializeToString()
    assert NetBuilder(param).build().input_shapes == {"x": (1, 2, 3, 4)}
    assert param.SerializeToString() == before
    assert "Top shape: 1 2 3 4 (24)" in caplog.messages


BLOCKS = {
    "in_place": lambda i: layer("ReLU", "y0", "y0", name=f"relu{i}"),
    "fan_out": lambda i: conv("y0", f"y{i + 1}"),
    "residual": lambda i: (
        conv(f"y{i}", f"c{i}", geometry="kernel_size: 1")
        + "".join(layer(kind, f"c{i}", f"c{i}") for kind in ("BatchNorm", "Scale", "ReLU"))
        + layer("Eltwise", f"y{i} c{i}", f"y{i + 1}")
    ),
}


@pytest.mark.parametrize("block", BLOCKS)
def test_ten_times_the_layers_take_ten_times_the_calls(block):
    def calls(count):
        prototxt = START + conv("x", "y0") + "".join(map(BLOCKS[block], range(count)))
        with cProfile.Profile() as profile:
            build(f"force_backward: true {prototxt}")
        return pstats.Stats(profile).total_calls

    calls(1)  # fills caches
    assert calls(150) < 10.5 * calls(15)
