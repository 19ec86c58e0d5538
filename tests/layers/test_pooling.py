import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.compare import assert_close
from tests.helpers import refused, run_layer
from tests.parity import labels
from tests.reference.packing import seeded

IMAGE = (2, 3, 6, 7)
GEOMETRY = {
    "exact_fit": "kernel_h: 2 kernel_w: 7 stride: 2",
    "stride_defaults_to_one": "kernel_size: 3",
    "last_window_overhangs": "kernel_size: 3 stride: 2",
    "padded": "kernel_size: 3 stride: 2 pad: 1",
    "padded_window_dropped": "kernel_size: 2 stride: 2 pad: 1",
    "pad_over_half_the_kernel": "kernel_size: 3 stride: 2 pad: 2",
    "pad_on_one_axis": "kernel_h: 1 kernel_w: 3 stride_h: 2 stride_w: 3 pad_h: 0 pad_w: 2",
    "stride_over_kernel": "kernel_size: 2 stride: 5",
    "kernel_over_input": "kernel_size: 7 stride: 2",
    "global": "global_pooling: true",
}


def pooling(options):
    return f'type: "Pooling" pooling_param {{ {options} }}'


@pytest.mark.parametrize("case", GEOMETRY)
@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_pooling(method, case, assert_matches_caffe):
    assert_matches_caffe(pooling(f"pool: {method} {GEOMETRY[case]}"), [IMAGE])


@pytest.mark.parametrize("case", ["padded", "pad_over_half_the_kernel", "global"])
def test_mask_names_the_first_of_equal_maxima(case, assert_matches_caffe):
    assert_matches_caffe(pooling(GEOMETRY[case]), [labels(IMAGE, 3)], tops=2)


def windows_by_loop(x, kernel, stride, pad, rounding):
    """Each output's index, its values, and its area on the padded map."""
    counts = []
    for size, k, s, p in zip(x.shape, kernel, stride, pad, strict=True):
        count = rounding((size + 2 * p - k) / s) + 1
        counts.append(count - (any(pad) and (count - 1) * s >= size + p))
    for index in itertools.product(*map(range, counts)):
        starts = [i * s - p for i, s, p in zip(index, stride, pad, strict=True)]
        ends = np.minimum(np.add(starts, kernel), np.add(x.shape, pad))
        values = x[max(starts[0], 0) : ends[0], max(starts[1], 0) : ends[1]]
        yield counts, index, values, np.prod(ends - starts)


def pair(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pair(1, 9), pair(1, 5), pair(1, 5), pair(0, 4), st.booleans(), st.booleans())
def test_any_geometry_matches_a_plain_loop(device, size, kernel, stride, pad, floor, average):
    """Covers what Caffe 1.0 cannot judge: round_mode, and empty windows, which give 0."""
    pad = tuple(p % k for p, k in zip(pad, kernel, strict=True))
    x = seeded(size, 0)
    windows = list(windows_by_loop(x, kernel, stride, pad, math.floor if floor else math.ceil))
    assume(windows)
    expected = np.zeros(windows[0][0])
    for _, index, values, area in windows:
        if values.size:
            expected[index] = values.sum() / area if average else values.max()
    options = f"pool: {'AVE' if average else 'MAX'} round_mode: {'FLOOR' if floor else 'CEIL'}"
    for name, (h, w) in {"kernel": kernel, "stride": stride, "pad": pad}.items():
        options += f" {name}_h: {h} {name}_w: {w}"
    (y,), _ = run_layer(pooling(options), [x[None, None]], device=device)
    assert_close(y[0, 0], expected)


STOCHASTIC = pooling("pool: STOCHASTIC kernel_size: 3 stride: 2")


def test_stochastic_pooling_in_test_is_the_weighted_mean(device):
    x = seeded((6, 7), 0, low=0)
    x[:3, :3] = 0
    (y,), _ = run_layer(STOCHASTIC, [x[None, None]], phase="TEST", device=device)
    windows = [values for _, _, values, _ in windows_by_loop(x, (3, 3), (2, 2), (0, 0), math.ceil)]
    expected = [(values**2).sum() / values.sum() if values.any() else 0 for values in windows]
    assert_close(y.flatten(), np.array(expected))


def test_stochastic_pooling_in_train_draws_in_proportion(device):
    window = np.arange(9, dtype=np.float32).reshape(3, 3)
    (y,), (x,) = run_layer(STOCHASTIC, [np.tile(window, (200, 100, 1, 1))], device=device)
    y.sum().backward()
    assert torch.equal(x.grad, (x == y).float())
    assert np.abs(x.grad.mean((0, 1)).cpu().numpy() - window / 36).max() < 0.01


@pytest.mark.parametrize(
    ("options", "bottom", "tops", "message"),
    [
        ("kernel_size: 2", (2, 3, 4), 1, "needs N, C, H, W"),
        ("kernel_size: 2 pad: 2", IMAGE, 1, "must be less than the kernel"),
        ("global_pooling: true kernel_size: 2", IMAGE, 1, "takes no kernel size"),
        ("kernel_size: 9", IMAGE, 1, "too small for a kernel of [9, 9]"),
        ("pool: AVE kernel_size: 2", IMAGE, 2, "only MAX pooling has a second top"),
        ("pool: MAX", IMAGE, 1, "kernel_size is [0, 0]"),
    ],
)
def test_bad_options_are_named(options, bottom, tops, message):
    with refused("layer 'tested' (Pooling)", message):
        run_layer(pooling(options), [bottom], tops)


SPP = {
    "one_level": ("pyramid_height: 1", (2, 3, 4, 5)),
    "even": ("pyramid_height: 3", (2, 2, 8, 12)),
    "padded": ("pyramid_height: 3", (2, 2, 7, 10)),
    "average": ("pyramid_height: 3 pool: AVE", (1, 2, 9, 13)),
    "one_side_padded": ("pyramid_height: 2 pool: AVE", (2, 2, 4, 5)),
}


@pytest.mark.parametrize("case", SPP)
def test_spp(case, assert_matches_caffe):
    options, bottom = SPP[case]
    assert_matches_caffe(f'type: "SPP" spp_param {{ {options} }}', [bottom])


def test_stochastic_spp_gives_expectations_in_test(device):
    layer = 'type: "SPP" spp_param { pyramid_height: 2 pool: STOCHASTIC }'
    (y,), _ = run_layer(layer, [[[[[1, 2], [3, 4]]]]], phase="TEST", device=device)
    assert y.tolist() == [[3, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "pyramid_height is missing"),
        ("pyramid_height: 4000000000", "too small for 4 x 4 bins"),
        ("pyramid_height: 2 pool: STOCHASTIC", "must be multiples of 2"),
    ],
)
def test_bad_spp_is_named(options, message):
    with refused("layer 'tested' (SPP)", message):
        run_layer(f'type: "SPP" spp_param {{ {options} }}', [(1, 2, 5, 5)])
