import numpy as np
import pytest

from tests.helpers import refused, run_layer
from tests.parity import labels
from tests.reference.packing import seeded

X = (4, 3, 2)
PAIRS = [(6, 3), (6, 3), labels(6, 2)]
EUCLIDEAN, SIGMOID = 'type: "EuclideanLoss"', 'type: "SigmoidCrossEntropyLoss"'
CONTRASTIVE = 'type: "ContrastiveLoss"'
CASES = {
    "euclidean": (EUCLIDEAN, [X, X]),
    "euclidean_weighted": (f"{EUCLIDEAN} loss_weight: 0.3", [X, (4, 6)]),
    "euclidean_does_not_broadcast": (EUCLIDEAN, [(5,), (5, 1)]),
    "sigmoid": (SIGMOID, [X, seeded(X, 1, 0, 1)]),
    "sigmoid_needs_only_the_count": (SIGMOID, [X, labels((4, 6), 2)]),
    "sigmoid_of_large_scores": (SIGMOID, [[[-200, 200, 0, 90]], [[1, 1, 1, 0]]]),
    "sigmoid_truncates_to_ignore": (
        f"{SIGMOID} loss_param {{ ignore_label: 0 }}",
        [(1, 3), [[0.7, 1, 0]]],
    ),
    "sigmoid_all_ignored": (
        f"{SIGMOID} loss_param {{ ignore_label: 255 normalization: VALID }}",
        [(1, 2), [[255, 255]]],
    ),
    "sigmoid_normalize": (f"{SIGMOID} loss_param {{ normalize: true }}", [X, labels(X, 2)]),
    "contrastive": (CONTRASTIVE, PAIRS),
    "contrastive_margin": (f"{CONTRASTIVE} contrastive_loss_param {{ margin: 1.7 }}", PAIRS),
    "contrastive_legacy": (
        f"{CONTRASTIVE} contrastive_loss_param {{ margin: 2 legacy_version: true }}",
        PAIRS,
    ),
    "contrastive_near_pairs": (CONTRASTIVE, [np.zeros((2, 2)), [[0, 0], [1e-4, 2e-4]], [0, 0]]),
    "contrastive_truncates_labels": (CONTRASTIVE, [(3, 2, 1, 1), (3, 2), [0.9, -1, 2]]),
} | {
    f"sigmoid_{mode}": (
        f"{SIGMOID} loss_param {{ ignore_label: -1 normalization: {mode} }}",
        [X, labels(X, 3) - 1],
    )
    for mode in ("FULL", "VALID", "BATCH_SIZE", "NONE")
}


@pytest.mark.parametrize("case", CASES)
def test_loss(case, assert_matches_caffe):
    assert_matches_caffe(*CASES[case])


@pytest.mark.parametrize(
    ("layer", "bottoms", "message"),
    [
        (EUCLIDEAN, [(4, 3), (4, 1)], "shapes [4, 3] and [4, 1]"),
        (EUCLIDEAN, [(4, 3), (3, 4)], "the same batch size"),
        (SIGMOID, [(), ()], "the same batch size"),
        (CONTRASTIVE, [(4, 3), (4, 3), (4, 3)], "one label for each item"),
    ],
)
def test_bottoms_that_do_not_pair_up_are_named(layer, bottoms, message):
    with refused("layer 'tested'", message):
        run_layer(layer, bottoms)
