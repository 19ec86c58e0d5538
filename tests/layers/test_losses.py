import numpy as np
import pytest
import torch

from caffe_on_torch.net.by_blob import BlobRunner
from caffe_on_torch.proto.binary import write_blob
from caffe_on_torch.proto.stored import StoredBlob
from tests.compare import assert_close
from tests.helpers import build, refused, run_layer
from tests.parity import labels, one_layer
from tests.reference.packing import seeded

FLAT = [(6, 4), labels(6, 4)]
MAPS = [(2, 4, 3, 5), labels((2, 1, 3, 5), 4)]
SOFTMAX_WITH_LOSS = {
    "flat": ("", FLAT),
    "maps": ("", MAPS),
    "labels_need_only_the_count": ("", [MAPS[0], labels((2, 15), 4)]),
    "labels_are_truncated": ("", [FLAT[0], FLAT[1] + 0.9]),
    "other_axis": ("softmax_param { axis: 2 }", [(2, 3, 4, 2), labels((2, 3, 2), 4)]),
    "last_axis_by_batch": (
        "softmax_param { axis: -1 } loss_param { normalization: BATCH_SIZE }",
        [(2, 3, 4), labels((2, 3), 4)],
    ),
    "weighted": ("loss_weight: -0.3", FLAT),
    "ignored_label_out_of_range": ("loss_param { ignore_label: 255 }", [(3, 4), [1, 255, 3]]),
    "all_ignored": ("loss_param { ignore_label: -1 }", [(2, 4), [-1, -1]]),
    "hopeless_item_is_capped": ("", [np.array([[0, 200], [1, 0]]), [0, 1]]),
    "normalize_true": ("loss_param { ignore_label: 1 normalize: true }", MAPS),
    "normalize_false": ("loss_param { ignore_label: 1 normalize: false }", MAPS),
    "normalization_beats_normalize": ("loss_param { normalize: false normalization: FULL }", MAPS),
} | {
    mode: (f"loss_param {{ ignore_label: 2 normalization: {mode} }}", MAPS)
    for mode in ("FULL", "VALID", "BATCH_SIZE", "NONE")
}


@pytest.mark.parametrize("case", SOFTMAX_WITH_LOSS)
def test_softmax_with_loss(case, assert_matches_caffe):
    options, bottoms = SOFTMAX_WITH_LOSS[case]
    assert_matches_caffe(f'type: "SoftmaxWithLoss" {options}', bottoms)


def test_loss_without_a_top_still_counts(assert_matches_caffe):
    assert_matches_caffe('type: "SoftmaxWithLoss"', FLAT, tops=0)


def test_second_top_holds_the_probabilities():
    (_, probabilities), (x, _) = run_layer('type: "SoftmaxWithLoss"', FLAT, tops=2)
    assert_close(probabilities, x.exp() / x.exp().sum(1, keepdim=True))


ACCURACY = {
    "flat": ("", FLAT),
    "top_k": ("top_k: 2", MAPS),
    "ignored": ("ignore_label: 1", MAPS),
    "other_axis": ("axis: -1", [(2, 5, 4), labels((2, 5), 4)]),
    "absent_class": ("top_k: 3", [(6, 5), labels(6, 3)]),
}


@pytest.mark.parametrize("case", ACCURACY)
@pytest.mark.parametrize("tops", [1, 2])
def test_accuracy(case, tops, assert_matches_caffe):
    options, bottoms = ACCURACY[case]
    layer = f'type: "Accuracy" accuracy_param {{ {options} }}'
    assert_matches_caffe(layer, bottoms, tops=tops, backward=None)


@pytest.mark.parametrize(
    ("options", "scores", "expected"),
    [
        ("", [1, 5, 5], 0),  # in Caffe master a tie loses, whichever index it is with
        ("", [5, 5, 1], 0),
        ("top_k: 2", [5, 5, 1], 1),
        ("ignore_label: 1", [1, 5, 1], 0),
        ("", [np.nan] * 3, 0),
    ],
)
def test_accuracy_of_ties_and_of_nothing(options, scores, expected):
    (y,), _ = run_layer(f'type: "Accuracy" accuracy_param {{ {options} }}', [[scores], [1]])
    assert y.item() == expected


@pytest.mark.parametrize(
    "kind", ["SoftmaxWithLoss", "Accuracy", "HingeLoss", "MultinomialLogisticLoss"]
)
@pytest.mark.parametrize("label", [4, -1])
def test_label_out_of_range_is_named(kind, label):
    with refused(f"layer 'tested' ({kind})", f"label {label} is outside 0 to 3"):
        run_layer(f'type: "{kind}"', [(2, 4), [0, label]])


def test_one_hot_labels_are_refused():
    with refused("need 6 labels, but the labels have shape [6, 4]"):
        run_layer('type: "SoftmaxWithLoss"', [(6, 4), (6, 4)])


SCORES = 3 * seeded((6, 4), 0)
ONE_LABEL_AN_ITEM = {
    "hinge": ('type: "HingeLoss"', [SCORES, FLAT[1]]),
    "hinge_l2": (
        'type: "HingeLoss" hinge_loss_param { norm: L2 } loss_weight: 2',
        [SCORES, FLAT[1]],
    ),
    "hinge_on_the_margin": ('type: "HingeLoss"', [[[1, -1, 0]], [0]]),
    "hinge_flattens": ('type: "HingeLoss"', [(3, 2, 1, 2), labels((3, 1), 4)]),
    "multinomial": ('type: "MultinomialLogisticLoss"', [abs(SCORES), FLAT[1]]),
    "multinomial_of_zero": ('type: "MultinomialLogisticLoss"', [[[0, 1], [0.5, 0.5]], [0, 1]]),
    "multinomial_ignores_loss_param": (
        'type: "MultinomialLogisticLoss" loss_param { ignore_label: 1 normalization: NONE }',
        [abs(SCORES), FLAT[1]],
    ),
}


@pytest.mark.parametrize("case", ONE_LABEL_AN_ITEM)
def test_one_label_an_item(case, assert_matches_caffe):
    assert_matches_caffe(*ONE_LABEL_AN_ITEM[case])


def test_hinge_backward_can_be_repeated():
    prototxt, _ = one_layer('type: "HingeLoss"', [(1, 3), (1,)])
    runner = BlobRunner(build("force_backward: true " + prototxt))
    runner.blobs["x0"].data = torch.tensor([[0.5, 0.5, -2]])
    runner.forward()
    for _ in range(2):
        runner.backward()
        assert runner.blobs["x0"].diff.tolist() == [[-1, 1, 0]]


GAINS = seeded((1, 1, 4, 4), 1, 0, 2)
INFOGAIN = {
    "flat": ("", "", FLAT),
    "maps": ("", "", MAPS),
    "last_axis": ("axis: -1", "normalization: BATCH_SIZE", [(2, 3, 4), labels((2, 3), 4)]),
    "hopeless_item_is_capped": ("", "", [[[0, 200, 1, 2]], [0]]),
} | {
    mode: ("", f"ignore_label: 2 normalization: {mode}", MAPS)
    for mode in ("FULL", "VALID", "BATCH_SIZE", "NONE")
}


@pytest.mark.parametrize("case", INFOGAIN)
def test_infogain(case, assert_matches_caffe):
    options, loss, bottoms = INFOGAIN[case]
    write_blob("h.binaryproto", StoredBlob(GAINS, legacy=True))
    param = f'infogain_loss_param {{ source: "h.binaryproto" {options} }} loss_param {{ {loss} }}'
    assert_matches_caffe(f'type: "InfogainLoss" {param}', bottoms)


def test_infogain_takes_its_matrix_from_a_bottom(assert_matches_caffe):
    layer = 'type: "InfogainLoss" propagate_down: [true, false, false]'
    assert_matches_caffe(layer, [*FLAT, GAINS], backward="loss")


def test_infogain_with_the_identity_is_softmax_with_loss():
    (loss, probabilities), (x, *_) = run_layer('type: "InfogainLoss"', [*FLAT, np.eye(4)], tops=2)
    expected = torch.nn.functional.cross_entropy(x, torch.tensor(FLAT[1]).long())
    assert_close([loss, probabilities], [expected, x.softmax(1)])
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize(
    ("layer", "bottoms", "message"),
    [
        ('type: "InfogainLoss"', FLAT, "Give `source`, or a third bottom"),
        ('type: "InfogainLoss" infogain_loss_param { source: "absent" }', FLAT, "absent"),
        ('type: "InfogainLoss"', [*FLAT, (3, 3)], "4 classes need 4 x 4 values"),
        ('type: "HingeLoss"', [(6, 4), (6, 4)], "need 6 labels"),
        ('type: "MultinomialLogisticLoss"', [(), ()], "axis 0 is out of range"),
    ],
)
def test_bad_losses_are_named(layer, bottoms, message):
    with refused("layer 'tested'", message):
        run_layer(layer, bottoms)
