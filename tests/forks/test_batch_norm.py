import copy
from functools import partial

import numpy as np
import pytest
import torch

import caffe_on_torch as cot
from caffe_on_torch.proto import binary, schema
from caffe_on_torch.proto.stored import SavedLayer, StoredBlob
from tests.compare import assert_close
from tests.forks.checks import assert_matches_loop, body
from tests.helpers import build, layer, refused, run_layer
from tests.parity import input_layer, one_layer, seed_weights
from tests.reference.packing import seeded

X = (3, 2, 4, 5)
bn = partial(body, "BN", "bn_param")
nvcaffe = partial(body, "BatchNorm", "batch_norm_param")


def statistics(x):
    channels = [x[:, c] for c in range(x.shape[1])]
    means = torch.stack([values.mean() for values in channels])
    return means, torch.stack([((v - v.mean()) ** 2).mean() for v in channels])


def normalised(x, scale, shift, mean, variance, eps):
    blobs = zip(*(blob.flatten() for blob in (scale, shift, mean, variance)), strict=True)
    return torch.stack(
        [a * (x[:, c] - m) / (v + eps).sqrt() + b for c, (a, b, m, v) in enumerate(blobs)], 1
    )


def by_batch(x, scale, shift, *_, eps):
    return normalised(x, scale, shift, *statistics(x), eps)


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_segnets_bn_matches_its_formula(phase, device):
    def with_statistics(x, *blobs):
        extra = (values.detach().reshape(1, -1, 1, 1) for values in statistics(x))
        return by_batch(x, *blobs, eps=1e-9), *extra

    assert_matches_loop(device, bn("scale_filler {}"), [X], with_statistics, 3, phase)
    inference = bn("bn_mode: INFERENCE")
    assert_matches_loop(device, inference, [X], lambda x, a, b: a * x + b, phase=phase)


def test_segnets_bn_adds_up_its_diffs(device):
    net = build(one_layer(bn("scale_filler {}"), [X])[0]).to(device)
    for _ in range(2):
        net(seeded(X, 0))["y0"].sum().backward()
    assert net.tested.bias.grad.unique().tolist() == [2 * 3 * 4 * 5]


@pytest.mark.parametrize(("phase", "options"), [("TEST", ""), ("TRAIN", "frozen: true")])
def test_stored_statistics_match_their_formula(phase, options, device):
    def pspnets(x, a, b, mean, variance):
        return normalised(x, a, b, mean.detach(), variance.detach(), 2)

    def nvcaffes(x, mean, variance, _, a, b):
        return pspnets(x, a, b, mean, variance)

    assert_matches_loop(device, bn(f"eps: 2 {options}"), [X], pspnets, phase=phase)
    text = nvcaffe(f"eps: 2 scale_bias: true {options.replace('frozen', 'use_global_stats')}")
    assert_matches_loop(device, text, [X], nvcaffes, phase=phase)


def test_batch_statistics_match_their_formula(device):
    def nvcaffes(x, *blobs):
        return by_batch(x, *blobs[3:], eps=1e-5)

    assert_matches_loop(device, bn("eps: 0.1"), [X], partial(by_batch, eps=0.1))
    assert_matches_loop(device, nvcaffe("bias_filler {} eps: 0"), [seeded(X, 0) / 100], nvcaffes)


@pytest.mark.parametrize(
    ("text", "first", "kept"),
    [
        (bn("momentum: 0.8"), 2, [0.8] * 4),
        (nvcaffe("scale_bias: false moving_average_fraction: 0.8"), 0, [0, 0, 0.8, 0.8]),
    ],
    ids=["pspnet", "nvcaffe"],
)
def test_moving_statistics_use_the_biased_variance(text, first, kept, device):
    net = build(one_layer(text, [X])[0]).to(device)
    expected = torch.zeros(2, 2)
    for share, shape in zip(kept, [X, X, (1, 2, 1, 1), X], strict=True):
        net(x := torch.randn(shape).to(device))
        expected = share * expected + (1 - share) * torch.stack(statistics(x.cpu()))
        assert_close(torch.stack(net.tested.blobs[first : first + 2]).reshape(2, 2), expected)


@pytest.mark.parametrize(
    ("text", "start", "rates"),
    [
        (
            bn("momentum: 0.9") + " param { lr_mult: 2 } param {} param {}",
            [0, 0, 0, 0],
            [2, 1, 0, 0],
        ),
        (body("BN") + " param {}" * 4, [0, 0, 0, 0], [1, 1, 0, 0]),
        (bn("frozen: true") + " param { lr_mult: 2 }", [0, 0, 0, 1], [0, 0, 0, 0]),
        (nvcaffe("scale_bias: true"), [0, 0, 1, 1, 0], [0, 0, 0, 1, 1]),
        (nvcaffe("scale_bias: false"), [0, 0, 1], [0, 0, 0]),
    ],
)
def test_blobs_start_and_learn_as_in_the_fork(text, start, rates):
    net = build(one_layer(text, [X])[0])
    assert [blob.unique().item() for blob in net.tested.blobs] == start
    assert [x.spec.lr_mult for x in net.learnables] == rates
    assert [x.spec.decay_mult for x in net.learnables] == [min(rate, 1) for rate in rates]


@pytest.mark.parametrize("shape", [(1, 2), (1, 2, 1, 1)], ids=["tsn", "pspnet"])
def test_bn_saves_its_blobs_in_the_shape_that_it_loaded(shape, device):
    blobs = [seeded(shape, seed, 0.5) for seed in range(4)]
    saved = SavedLayer(schema.LayerParameter(name="tested"), list(map(StoredBlob, blobs)), [])
    binary.write_weights("theirs", "", [saved])
    prototxt, inputs = one_layer(bn("eps: 0.5"), [X])
    (net := build(prototxt, "TEST").to(device)).load_weights("theirs")
    net.save("ours")
    assert_close(cot.read_weights("ours")["tested"], blobs, 0)
    expected = normalised(*map(torch.tensor, (inputs["x0"], *blobs)), 0.5)
    assert_close(copy.deepcopy(net).freeze()(**inputs)["y0"], expected)
    net.train()(**inputs)
    assert not np.array_equal(net.tested.mean.cpu(), blobs[2])


@pytest.mark.parametrize("options", ["", "scale_filler {} frozen: true"])
def test_a_bn_that_could_be_either_is_refused(options):
    with refused("one layer in SegNet and another in PSPNet", "two blobs", "If four"):
        run_layer(bn(options), [X])


@pytest.mark.parametrize("kind", ["Convolution", "DepthwiseConvolution", "ConvolutionDepthwise"])
@pytest.mark.parametrize(
    "norm", [bn("bn_mode: INFERENCE"), bn("eps: 2"), nvcaffe("eps: 2 scale_bias: true")]
)
def test_normalisation_folds_into_every_kind_of_convolution(kind, norm, device):
    prototxt = (
        input_layer({"x": X})
        + layer(kind, "x", "y", "convolution_param { num_output: 2 group: 2 kernel_size: 2 }")
        + f'layer {{ name: "norm" bottom: "y" top: "y" {norm} }}'
        + layer("ReLU", "y", "y")
    )
    net, x = seed_weights(build(prototxt, "TEST")).to(device), torch.randn(X, device=device)
    expected = net.norm(net.y(x)).relu()
    frozen = net.freeze()
    assert not hasattr(frozen, "norm")
    assert_close([net(x)["y"], frozen(x)["y"]], [expected, expected])
