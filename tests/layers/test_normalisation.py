import numpy as np
import pytest

from tests.compare import assert_close
from tests.helpers import refused, run_layer

IMAGE = (2, 7, 4, 5)
LRN = {
    "defaults": "",
    "alexnet": "local_size: 5 alpha: 0.0001 beta: 0.75",
    "other_beta_and_k": "local_size: 3 alpha: 2 beta: 0.4 k: 2",
    "one_channel_wide": "local_size: 1",
    "wider_than_the_channels": "local_size: 15",
    "within_channel": "norm_region: WITHIN_CHANNEL local_size: 3 alpha: 3",
    "within_channel_ignores_k": "norm_region: WITHIN_CHANNEL local_size: 5 k: 9 beta: 0.6",
}


@pytest.mark.parametrize("case", LRN)
def test_lrn(case, assert_matches_caffe):
    assert_matches_caffe(f'type: "LRN" lrn_param {{ {LRN[case]} }}', [IMAGE])


BATCH_NORM = {
    "train": ("", IMAGE, "TRAIN"),
    "test": ("", IMAGE, "TEST"),
    "stored_statistics_in_train": ("use_global_stats: true", IMAGE, "TRAIN"),
    "batch_statistics_in_test": ("use_global_stats: false", IMAGE, "TEST"),
    "fraction_and_eps": ("moving_average_fraction: 0.7 eps: 0.1", IMAGE, "TRAIN"),
    "two_axes": ("", (6, 3), "TRAIN"),
    "five_axes": ("", (2, 3, 2, 3, 2), "TRAIN"),
    "one_value_a_channel": ("", (1, 4), "TRAIN"),
}


@pytest.mark.parametrize("case", BATCH_NORM)
def test_batch_norm(case, assert_matches_caffe):
    options, bottom, phase = BATCH_NORM[case]
    layer = f'type: "BatchNorm" batch_norm_param {{ {options} }}'
    assert_matches_caffe(layer, [bottom], phase=phase, repeats=3)


def test_untrained_batch_norm_divides_by_the_root_of_eps():
    (y,), (x,) = run_layer(
        'type: "BatchNorm" batch_norm_param { eps: 0.25 }', [IMAGE], phase="TEST"
    )
    assert_close(y, x * 2)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ('type: "LRN" lrn_param { local_size: 4 }', "must be odd"),
        ('type: "BatchNorm" param { lr_mult: 1 }', "cannot be learned"),
    ],
)
def test_bad_options_are_named(layer, message):
    with refused("layer 'tested'", message):
        run_layer(layer, [IMAGE])


MVN = {
    "defaults": ("", IMAGE),
    "across_channels": ("across_channels: true", IMAGE),
    "mean_only": ("normalize_variance: false", IMAGE),
    "large_eps_keeps_caffes_gradient": ("eps: 0.5", IMAGE),
    "constant_map": ("eps: 0.001", np.ones((1, 2, 2, 4))),
    "two_axes_become_four": ("across_channels: true", (3, 5)),
    "three_axes_become_four": ("", (2, 3, 5)),
}


@pytest.mark.parametrize("case", MVN)
def test_mvn(case, assert_matches_caffe):
    options, bottom = MVN[case]
    assert_matches_caffe(f'type: "MVN" mvn_param {{ {options} }}', [bottom])
