"""Bugs in Caffe's sharing of buffers: each is real, is not copied, and is told in the log."""

import pytest

from tests import parity
from tests.compare import assert_close, relative_error
from tests.helpers import build, layer, linear

INPUTS = parity.as_arrays({"x": (2, 3), "label": [0, 2]})
START = parity.input_layer(INPUTS)
A = linear("x", "a")
P = layer("Parameter", "", "a", "parameter_param { shape { dim: [2, 3] } }")
HALVES = A + layer("Slice", "a", "b c", "slice_param { axis: 0 }")
STOP = "propagate_down: false"


def squares(bottom):
    options = "reduction_param { operation: SUMSQ } loss_weight: 1"
    return layer("Reduction", bottom, f"{bottom}_loss", options)


def reshape(bottom, top, options=""):
    return layer("Reshape", bottom, top, f"reshape_param {{ shape {{ dim: [0, -1] }} }} {options}")


def copy(bottom, top, options=""):
    return layer("Power", bottom, top, options)


def leak(meets_bug, same_forward):
    """A branch that should give no gradient, beside one that does."""
    nets = (A + branch + squares("a") for branch in (meets_bug, same_forward))
    return (*nets, "Caffe writes to its diff")


# A net that meets the bug, the same mathematics written safely, and the log's words.
CASES = {
    "flatten_after_reshape": (
        A + reshape("a", "b") + layer("Flatten", "b", "c") + squares("c"),
        A + squares("a"),
        "no gradient gets from here through the Reshape",
    ),
    "in_place_on_an_alias": (
        A + reshape("a", "b") + layer("TanH", "b", "b") + squares("a"),
        A + layer("TanH", "a", "b") + squares("b"),
        "it also changes the blob",
    ),
    "dropout_on_another_branch": (
        A
        + layer("ReLU", "a", "a")
        + copy("a", "c", "loss_weight: 1")
        + reshape("a", "b")
        + layer("Dropout", "b", "b", "dropout_param { dropout_ratio: 0.99 }"),
        A + layer("ReLU", "a", "a", "loss_weight: 1"),
        "an in-place Dropout overwrites a value that it needs",
    ),
    "in_place_mvn": (
        A
        + layer("Reshape", "a", "b", "reshape_param { shape { dim: [1, 1, 2, 3] } }")
        + layer("MVN", "b", "b")
        + layer("Exp", "b", "c", "loss_weight: 1"),
        A
        + layer("Reshape", "a", "b", "reshape_param { shape { dim: [1, 1, 2, 3] } }")
        + layer("MVN", "b", "n")
        + layer("Exp", "n", "c", "loss_weight: 1"),
        "overwrites the diff before it reads it",
    ),
    "in_place_linear_power": (
        A + layer("Power", "a", "a", "power_param { shift: 2 }") + squares("a"),
        A + layer("Power", "a", "b", "power_param { shift: 2 }") + squares("b"),
        "overwrites the diff before it reads it",
    ),
    "blocked_in_place": (
        HALVES + layer("TanH", "b", "b", STOP) + squares("b") + squares("c"),
        HALVES + layer("TanH", "b", "d", STOP) + squares("d") + squares("c"),
        "Caffe writes to its diff",
    ),
    "blocked_softmax": leak(
        layer("Softmax", "a", "b", STOP) + squares("b"),
        copy("a", "c", STOP) + layer("Softmax", "c", "b") + squares("b"),
    ),
    "blocked_reshape": leak(
        reshape("a", "b", STOP) + squares("b"), copy("a", "b", STOP) + squares("b")
    ),
    "unweighted_hinge": leak(layer("HingeLoss", "a label", "b", "loss_weight: 0"), ""),
    "weight_beside_a_split": (
        A + layer("Split", "a", "b c", "loss_weight: [2, 3]") + squares("c"),
        A + copy("a", "b", "loss_weight: 5") + squares("a"),
        "Caffe loses this loss_weight",
    ),
    "weight_on_a_parameter": (
        P + reshape("a", "b", "loss_weight: 2"),
        P + copy("a", "b", "loss_weight: 2"),
        "Caffe loses this loss_weight",
    ),
    "in_place_on_a_parameter": (
        P + layer("TanH", "a", "a") + squares("a"),
        P + layer("TanH", "a", "b") + squares("b"),
        "Caffe lets an in-place layer overwrite this blob",
    ),
    "frozen_by_another_layer": (
        linear("x", "a", options='param { name: "w" }')
        + linear("a", "b", options='param { name: "w" lr_mult: 0 }')
        + squares("b"),
        linear("x", "a", options='param { name: "w" lr_mult: 0 }')
        + linear("a", "b", options='param { name: "w" lr_mult: 0 }')
        + squares("b"),
        "another layer freezes this shared param",
    ),
}


def results(answer):
    """The loss, and the first blob of the first layer with its diff."""
    return [answer["loss"], answer["weights"][1][0], answer["weight_diffs"][1][0]]


@pytest.mark.parametrize("case", CASES)
def test_bug_is_real_and_is_not_copied(case, caffe, device, caplog):
    *nets, words = CASES[case]
    options = {"inputs": INPUTS, "backward": "loss", "repeats": 1}
    wrong, right = (
        results(caffe("nets.passes", prototxt=START + net, phase="TRAIN", seed=3, **options))
        for net in nets
    )
    assert max(map(relative_error, wrong, right)) > 0.01
    build(START + nets[1])
    assert words not in caplog.text
    for run in parity.WAYS:
        net = parity.seed_weights(build(START + nets[0], seed=3)).to(device)
        assert_close(results(run(net, **options)), right, what=run.__name__)
    assert words in caplog.text


def test_a_net_that_only_tests_is_not_told_about_gradients(caplog):
    build(START + CASES["flatten_after_reshape"][0], "TEST")
    assert not caplog.records


def test_dropout_after_a_flattened_relu_is_safe(assert_net_matches_caffe, caplog):
    chain = layer("ReLU", "a", "a") + layer("Flatten", "a", "b")
    chain += layer("Dropout", "b", "b", "phase: TEST") + squares("b")
    assert_net_matches_caffe(START + A + chain, INPUTS, backward="loss")
    assert not caplog.records
