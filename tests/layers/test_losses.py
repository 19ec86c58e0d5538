import numpy as np
import pytest

from tests.compare import assert_close
from tests.helpers import refused, run_layer
from tests.parity import labels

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


@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "Accuracy"])
@pytest.mark.parametrize("label", [4, -1])
def test_label_out_of_range_is_named(kind, label):
    with refused(f"layer 'tested' ({kind})", f"label {label} is outside 0 to 3"):
        run_layer(f'type: "{kind}"', [(2, 4), [0, label]])


def test_one_hot_labels_are_refused():
    with refused("need 6 labels, but the labels have shape [6, 4]"):
        run_layer('type: "SoftmaxWithLoss"', [(6, 4), (6, 4)])
