import numpy as np
import pytest

from caffe_on_torch.rng import RandomStream
from tests.compare import assert_close
from tests.helpers import build, layer, refused
from tests.parity import input_layer, weights_of


def net(filler, geometry="kernel_h: 3 kernel_w: 2", bottom=(1, 4, 8, 8), outputs=6):
    fillers = f'weight_filler {{ {filler} }} bias_filler {{ type: "uniform" }}'
    options = f"convolution_param {{ num_output: {outputs} {geometry} {fillers} }}"
    return input_layer({"x": bottom}) + layer("Convolution", "x", "y", options)


EXACT = {
    "constant": net("value: 0.3"),
    "uniform": net('type: "uniform" min: -2 max: 0.7'),
    # So narrow that rounding often lands on the open end, and Boost draws again.
    "uniform_redraws": net('type: "uniform" min: 1000 max: 1000.0003'),
    "xavier": net('type: "xavier"'),
    "xavier_fan_out": net('type: "xavier" variance_norm: FAN_OUT'),
    "xavier_average_with_groups": net(
        'type: "xavier" variance_norm: AVERAGE', "kernel_size: 3 group: 2"
    ),
    "positive_unitball": net('type: "positive_unitball"'),
    "bilinear_4": net('type: "bilinear"', "kernel_size: 4"),
    "bilinear_5": net('type: "bilinear"', "kernel_size: 5"),
}


@pytest.mark.parametrize("case", EXACT)
def test_seeded_filler_gives_caffes_bits(case, caffe):
    expected = caffe("nets.filled", prototxt=EXACT[case], seed=1701)
    # Only bilinear has no random numbers, and Caffe works it out in double.
    tolerance = 1e-6 if case.startswith("bilinear") else 0
    assert_close(weights_of(build(EXACT[case], seed=1701)), expected, tolerance)


def weight(filler, **options):
    return build(net(filler, **options), seed=1).y.weight.detach().numpy()


@pytest.mark.parametrize(
    ("filler", "mean", "std"),
    [
        ('type: "gaussian" mean: 1 std: 0.3', 1, 0.3),
        ('type: "msra"', 0, (2 / (100 * 6)) ** 0.5),
        ('type: "msra" variance_norm: FAN_OUT', 0, (2 / (300 * 6)) ** 0.5),
        ('type: "msra" variance_norm: AVERAGE', 0, (2 / (200 * 6)) ** 0.5),
    ],
)
def test_gaussian_fillers_have_the_right_distribution(filler, mean, std):
    z = (weight(filler, bottom=(1, 100, 3, 3), outputs=300) - mean) / std
    assert abs(z.mean()) < 0.01
    assert z.std() == pytest.approx(1, abs=0.01)
    assert (abs(z) > 2).mean() == pytest.approx(0.0455, abs=0.002)


def test_sparse_keeps_that_many_in_each_column():
    values = weight('type: "gaussian" sparse: 15', bottom=(1, 100, 3, 3), outputs=300)
    assert np.count_nonzero(values, axis=0).mean() == pytest.approx(15, abs=0.5)


def test_bilinear_is_symmetric_as_in_caffe_master():
    kernel = weight('type: "bilinear"', geometry="kernel_size: 3")[2, 1]
    assert_close(kernel, np.outer([0.5, 1, 0.5], [0.5, 1, 0.5]))


def test_words_are_those_of_mt19937():
    # The C++ standard fixes the 10,000th output for the seed 5489.
    assert RandomStream(5489).words(10_000)[-1] == 4123659995


@pytest.mark.parametrize(
    ("filler", "message"),
    [
        ('type: "xaiver"', "unknown filler type 'xaiver'. Did you mean 'xavier'?"),
        ('type: "uniform" min: 2', "min is 2 and its max 1"),
        ('type: "gaussian" std: 0', "must be positive"),
        ('type: "xavier" sparse: 2', "`sparse` is for the gaussian filler"),
        ('type: "bilinear"', "needs square 2-D kernels"),
    ],
)
def test_bad_filler_is_named(filler, message):
    with refused("layer 'y'", message):
        build(net(filler))
