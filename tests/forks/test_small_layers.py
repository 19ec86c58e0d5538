from functools import partial

import numpy as np
import pytest
import torch

from tests.compare import assert_close
from tests.forks.checks import assert_matches_loop, body, ours_and_opencvs, tabulate
from tests.helpers import build, layer, refused, run_layer
from tests.parity import compare_net, input_layer, one_layer
from tests.reference.packing import seeded

X = (2, 4, 5, 6)
WIDE = seeded(X, 1) * 9
DEPTHWISE = "num_output: 4 group: 4 kernel_size: 3 stride: 2 pad: 1"
permute = partial(body, "Permute", "permute_param")
normalize = partial(body, "Normalize", "norm_param")
interp = partial(body, "Interp", "interp_param")
upsample = partial(body, "Upsample", "upsample_param")
reorg = partial(body, "Reorg", "reorg_param")
shuffle = partial(body, "ShuffleChannel", "shuffle_channel_param")
crop = partial(body, "CropCenter", "crop_center_param")

IN_OPENCV = {
    "Permute": (permute("order: [0, 2, 3, 1]"), [X]),
    "Normalize-by_position": (normalize("across_spatial: false channel_shared: false"), [X]),
    "Normalize-by_image": (normalize("across_spatial: true channel_shared: true"), [X]),
    "NormalizeBBox": (
        body(
            "NormalizeBBox", "normalize_bbox_param", "across_spatial: false channel_shared: false"
        ),
        [X],
    ),
    "ReLU6": (body("ReLU6"), [WIDE]),
    "ShuffleChannel": (shuffle("group: 2"), [(2, 6, 3, 2)]),
    "ConvolutionDepthwise": (body("ConvolutionDepthwise", "convolution_param", DEPTHWISE), [X]),
    "Interp-zoom": (interp("zoom_factor: 3"), [X]),
    "Interp-size": (interp("height: 7 width: 4"), [X]),
}


@pytest.mark.parametrize("case", IN_OPENCV)
def test_layer_matches_opencv(case, opencv, device):
    assert_close(*ours_and_opencvs(opencv, device, case.split("-")[0], *IN_OPENCV[case]))


@pytest.mark.parametrize(
    ("kind", "text", "section"),
    [
        ("Reorg", reorg("stride: 2"), "[reorg]\nstride=2"),
        ("Upsample", upsample("scale: 3"), "[upsample]\nstride=3"),
    ],
    ids=["Reorg", "Upsample"],
)
def test_darknets_layer_matches_opencv(kind, text, section, opencv, device):
    (y,), _ = run_layer(text, [x := seeded((1, 8, 4, 6), 0)], device=device)
    assert_close(y, opencv("opencv.darknet_layer", kind=kind, section=section, x=x)["top"])


def test_axpy_matches_opencv_which_swaps_two_bottoms(opencv, device):
    a, x, b = seeded((1, 4, 1, 1), 0), seeded((1, 4, 5, 6), 1), seeded((1, 4, 5, 6), 2)
    _, theirs = ours_and_opencvs(opencv, device, "Axpy", body("Axpy"), [a, b, x])
    assert_close(run_layer(body("Axpy"), [a, x, b], device=device)[0][0], theirs)


def test_depthwise_convolution_is_caffes_convolution(caffe, device):
    def renamed(job, prototxt, **arguments):
        return caffe(job, prototxt=prototxt.replace("DepthwiseConv", "Conv"), **arguments)

    text = body("DepthwiseConvolution", "convolution_param", DEPTHWISE + " dilation: 2")
    compare_net(renamed, device, *one_layer(text, [X]))


def depthwise_loop(x, weight, bias):
    def value(n, c, h, w):
        return (x[n, c, 2 * h : 2 * h + 3, 2 * w : 2 * w + 3] * weight[c, 0]).sum() + bias[c]

    return tabulate((2, 4, 2, 2), value)


def reorg_places(channels, height, width, s):
    """For each value of the small maps, in order, its index in the large ones."""
    planes = channels // s**2
    for c, h, w in np.ndindex(channels, height, width):
        q, plane = divmod(c, planes)
        yield (plane * height * s + h * s + q // s) * width * s + w * s + q % s


def reorg_loop(x):
    return x.flatten(1)[:, list(reorg_places(*x.shape[1:], 2))].reshape(2, 32, 2, 3)


def reverse_reorg_loop(x):
    return x.flatten(1)[:, np.argsort(list(reorg_places(*x.shape[1:], 2)))].reshape(2, 2, 6, 10)


def interp_loop(size, before=0, after=0):
    def taps(index, old, new):
        source = index * (old - 1) / (new - 1) if new > 1 else 0
        low = int(source)
        return [(before + low, 1 - source + low), (before + min(low + 1, old - 1), source - low)]

    def loop(x, *_):
        height, width = (n - before - after for n in x.shape[2:])
        return tabulate(
            (*x.shape[:2], *size),
            lambda n, c, h, w: sum(
                x[n, c, i, j] * a * b
                for i, a in taps(h, height, size[0])
                for j, b in taps(w, width, size[1])
            ),
        )

    return loop


SMALL = (1, 2, 5, 6)
LOOPS = {
    "permute_unlisted_axes_follow": (
        permute("order: 2"),
        [(2, 3, 4)],
        lambda x: tabulate((4, 2, 3), lambda k, i, j: x[i, j, k]),
    ),
    "normalize_shared_scale": (
        normalize("eps: 0.1"),
        [X],
        lambda x, s: torch.stack([s * item / (item.square().sum() + 0.1).sqrt() for item in x]),
    ),
    "relu6_with_slope": (
        body("ReLU6", "relu6_param", "negative_slope: 0.1"),
        [np.append(WIDE, [0, 6])],
        lambda x: tabulate(x.shape, lambda i: 6 if x[i] >= 6 else x[i] * (1 if x[i] > 0 else 0.1)),
    ),
    "relu6_at_its_corners": (
        body("ReLU6"),
        [[-1, 0, 3, 6, 7]],
        lambda x: tabulate(x.shape, lambda i: x[i] if 0 < x[i] < 6 else 6 * (x[i] >= 6)),
    ),
    "axpy": (
        body("Axpy"),
        [(2, 4), X, X],
        lambda a, x, b: tabulate(X, lambda n, c, *at: a[n, c] * x[n, c, *at] + b[n, c, *at]),
    ),
    "shuffle_channel": (
        shuffle("group: 2"),
        [(2, 6, 3, 2)],
        lambda x: x[:, [i * 3 + j for j in range(3) for i in range(2)]],
    ),
    "convolution_depthwise_ignores_num_output_and_group": (
        body("ConvolutionDepthwise", "convolution_param", "num_output: 9 kernel_size: 3 stride: 2"),
        [X],
        depthwise_loop,
    ),
    "crop_center": (crop("crop_size: [0, 1, 2, 1]"), [X], lambda x: x[:, 1:3, 2:3, 1:5]),
    "reorg": (reorg("stride: 2"), [(2, 8, 4, 6)], reorg_loop),
    "reorg_reverse": (reorg("stride: 2 reverse: true"), [(2, 8, 3, 5)], reverse_reorg_loop),
    "upsample_scale_defaults_to_1": (upsample(""), [X], lambda x: x),
    "upsample": (
        upsample("scale: 41"),
        [(1, 1, 2, 3)],
        lambda x: x[:, :, np.arange(82) // 41][..., np.arange(123) // 41],
    ),
    "interp_shrink": (interp("shrink_factor: 2"), [SMALL], interp_loop((3, 3))),
    "interp_to_one_row": (interp("height: 1 width: 9"), [SMALL], interp_loop((1, 9))),
    "interp_factor_beats_size": (
        interp("zoom_factor: 2 height: 3 width: 3"),
        [SMALL],
        interp_loop((9, 11)),
    ),
    "interp_both_factors": (
        interp("zoom_factor: 3 shrink_factor: 2"),
        [SMALL],
        interp_loop((7, 7)),
    ),
    "interp_crops": (
        interp("zoom_factor: 2 pad_beg: -1 pad_end: -2"),
        [SMALL],
        interp_loop((3, 5), 1, 2),
    ),
    "interp_blob_size": (
        interp("use_blob_size: true zoom_factor: 2"),
        [SMALL, (1, 1, 4, 7)],
        interp_loop((4, 7)),
    ),
}


@pytest.mark.parametrize("case", LOOPS)
def test_layer_matches_its_formula(case, device):
    assert_matches_loop(device, *LOOPS[case])


def test_normalize_has_ssds_gradient_for_unequal_scales(device):
    filler = 'channel_shared: false scale_filler { type: "uniform" }'
    prototxt, inputs = one_layer(normalize(f"across_spatial: false {filler}"), [X])
    net = build(prototxt).to(device)
    x = torch.tensor(inputs["x0"], device=device, requires_grad=True)
    net(x)["y0"].backward(dy := torch.tensor(seeded(X, 5), device=device))
    scale, root = net.tested.weight.view(-1, 1, 1), x.square().sum(1, keepdim=True).sqrt()
    assert_close(x.grad, scale * (dy - x * (x * dy).sum(1, keepdim=True) / root**2) / root)
    assert_close(net.tested.weight.grad, (dy * x / root).sum((0, 2, 3)))


def test_shuffle_channel_takes_channels_last(device):
    net = build(one_layer(shuffle("group: 2"), [(2, 6, 3, 2)])[0]).to(device)
    x = torch.randn(2, 6, 3, 2, device=device)
    assert torch.equal(net(x.to(memory_format=torch.channels_last))["y0"], x[:, [0, 3, 1, 4, 2, 5]])


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ("", (6, 8)),
        ("pad_out_h: true", (5, 8)),
        ("scale_h: 1 scale_w: 3 pad_out_w: true", (3, 11)),
        ("upsample_h: 4 upsample_w: 5 scale: 2", (4, 5)),
    ],
)
def test_unpooling_matches_its_formula(options, size, device):
    def loop(x, mask):
        y = torch.zeros(2, 2, size[0] * size[1], dtype=x.dtype)
        for n, c, h, w in np.ndindex(*x.shape):
            place = n, c, int(mask[n, c, h, w])
            # The last value stays, and every one gets the diff.
            y[place] = y[place] - y[place].detach() + x[n, c, h, w]
        return y.reshape(2, 2, *size)

    mask = np.random.RandomState(0).randint(20, size=(2, 2, 3, 4))
    assert_matches_loop(device, upsample(options), [(2, 2, 3, 4), mask], loop)


def test_unpooling_undoes_pooling_at_any_size(device):
    net = build(
        input_layer({"x": (1, 2, 4, 4)})
        + layer("Pooling", "x", "small mask", "pooling_param { kernel_size: 2 stride: 2 }")
        + layer("Upsample", "small mask", "y")
    ).to(device)
    for shape in (1, 2, 4, 4), (2, 2, 6, 8):
        x = torch.randn(shape, device=device)
        largest = torch.max_pool2d(x, 2).repeat_interleave(2, 2).repeat_interleave(2, 3)
        assert torch.equal(net(x)["y"], x * (x == largest))


@pytest.mark.parametrize(
    ("text", "bottoms", "phrase"),
    [
        (permute("order: [1, 1]"), [X], "at most once"),
        (permute("order: 4"), [X], "order is [4]"),
        (normalize(""), [(3,)], "axis 1 is out of range"),
        (body("Axpy"), [X, X, X], "the first must be their N, C"),
        (shuffle("group: 3"), [X], "must divide"),
        (shuffle("group: 0"), [X], "group is 0"),
        (crop("crop_size: 1"), [X], "one for each axis"),
        (crop("crop_size: [1, 0, 0, 0]"), [X], "less than half"),
        (reorg(""), [X], "stride is 0"),
        (reorg("stride: 2"), [X], "its sides of 2"),
        (upsample("upsample_h: 4 upsample_w: 4"), [X], "needs a pooling mask"),
        (upsample("scale: 100000"), [X], "2^31"),
        (upsample("upsample_h: 4"), [X, X], "upsample_w is 0"),
        (upsample(""), [X, SMALL], "must be equal"),
        (upsample(""), [X, np.full(X, 120)], "the mask holds 120"),
        (interp(""), [X], "nothing gives the top's size"),
        (interp("zoom_factor: 2 pad_beg: 1"), [X], "0 or negative"),
        (interp("zoom_factor: 2 pad_beg: -5"), [X], "cropped to nothing"),
        (interp("zoom_factor: 2"), [(2, 3)], "N, C, H, W"),
    ],
)
def test_mistakes_are_refused(text, bottoms, phrase):
    with refused("layer 'tested'", phrase):
        run_layer(text, bottoms)
