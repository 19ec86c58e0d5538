from functools import partial

import numpy as np
import pytest
import torch

from tests.compare import assert_close
from tests.forks.checks import assert_matches_loop, body, tabulate
from tests.helpers import build, refused, run_layer
from tests.parity import labels, one_layer, seed_weights
from tests.reference.packing import seeded

X = (2, 3, 4, 2)
MASK = labels(X, 2)
LABELS = labels((2, 1, 4, 2), 3)
smooth = partial(body, "SmoothL1Loss")


def f(gap, sigma=1):
    def value(*index):
        d = gap[index]
        return (sigma * d) ** 2 / 2 if abs(d) < 1 / sigma**2 else abs(d) - 1 / (2 * sigma**2)

    return tabulate(gap.shape, value)


SMOOTH = {
    "two_bottoms": (smooth(), [(5, 4), (5, 4)], lambda a, b: f(a - b).sum() / 5),
    "ssd": (
        smooth(),
        [(2, 24), (2, 24), MASK.reshape(2, 24)],
        lambda a, b, w: f(w.detach() * (a - b)).sum() / 2,
    ),
    "sigma": (
        smooth("smooth_l1_loss_param", "sigma: 2"),
        [X, X],
        lambda a, b: f(a - b, 2).sum() / 2,
    ),
    "faster_rcnn": (
        smooth("smooth_l1_loss_param", "sigma: 3"),
        [X] * 4,
        lambda a, b, inner, outer: (outer.detach() * f(inner.detach() * (a - b), 3)).sum() / 2,
    ),
    "trailing_axes": (smooth(), [(5, 4), (5, 4, 1, 1)], lambda a, b: f(a - b[..., 0, 0]).sum() / 5),
}


@pytest.mark.parametrize("case", SMOOTH)
def test_smooth_l1_matches_its_formula(case, device):
    assert_matches_loop(device, *SMOOTH[case])


DIVISORS = {
    "normalization: FULL": 16,
    "normalization: VALID": 16,
    "normalization: BATCH_SIZE": 2,
    "normalization: NONE": 1,
    "normalization: PRE_FIXED pre_fixed_normalizer: 7.5": 7.5,
}


@pytest.mark.parametrize("kind", ["SmoothL1Loss", "SmoothL1LossOHEM"])
@pytest.mark.parametrize("options", DIVISORS)
def test_rfcns_smooth_l1_matches_its_formula(kind, options, device):
    def loop(a, b, w):
        terms = f(w.detach() * (a - b))
        return terms.sum() / DIVISORS[options], terms.sum(1, keepdim=True).detach()

    text = body(kind, "loss_param", options)
    assert_matches_loop(device, text, [X, X, MASK], loop, tops=2)


def test_a_lone_weight_is_left_out_of_the_gradient_as_in_the_forks():
    (loss,), (x, *_) = run_layer(smooth(), [[[0.5, 3]], [[0, 0]], [[0.5, 0.5]]])
    loss.backward()
    assert loss.item() == 0.25**2 / 2 + 1 and x.grad.tolist() == [[0.25, 1]]


def cross_entropy(x, y, weights=(1, 1, 1), ignored=None):
    def value(n, _, h, w):
        label = int(y[n, 0, h, w])
        probability = x[n, label, h, w].exp() / x[n, :, h, w].exp().sum()
        return 0 if label == ignored else -weights[label] * probability.log()

    return tabulate(y.shape, value)


@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "SoftmaxWithLossOHEM"])
def test_softmax_loss_gives_each_positions_loss(kind, device):
    options = "ignore_label: 1 normalization: PRE_FIXED pre_fixed_normalizer: 5"
    text = body(kind, "loss_param", options)
    (loss, probabilities, each), (x, y) = run_layer(text, [X, LABELS], 3, device=device)
    expected = cross_entropy(x.cpu(), y, ignored=1)
    assert_close([loss, probabilities, each], [expected.sum() / 5, x.softmax(1), expected])
    assert_matches_loop(
        device, text, [X, LABELS], lambda *b: cross_entropy(*b, ignored=1).sum() / 5
    )


def test_class_weights_leave_the_divisor_alone(device):
    options = "ignore_label: 2 weight_by_label_freqs: true class_weighting: [0.5, 3, 9]"

    def loop(x, y):
        return cross_entropy(x, y, (0.5, 3, 9), 2).sum() / (y != 2).sum()

    assert_matches_loop(device, body("SoftmaxWithLoss", "loss_param", options), [X, LABELS], loop)


def test_center_loss_moves_centres_by_the_papers_step(device):
    text = body("CenterLoss", "center_loss_param", "num_output: 4") + " loss_weight: 0.3"
    prototxt, inputs = one_layer(text, [(5, 3), classes := [2, 0, 2, 2, 1]])
    net = seed_weights(build(prototxt)).to(device)
    x = torch.tensor(inputs["x0"], device=device, requires_grad=True)
    loss, outputs = net.evaluate({"x0": x, "x1": torch.tensor(inputs["x1"], device=device)})
    loss.backward()
    centres, step = net.tested.centres.detach().cpu().numpy(), np.zeros((4, 3))
    gaps = inputs["x0"] - centres[classes]
    for gap, label in zip(gaps, classes, strict=True):
        step[label] -= gap / (1 + classes.count(label))
    found = [outputs["y0"], x.grad, net.tested.centres.grad]
    assert_close(found, [(gaps**2).sum() / 10, 0.3 * gaps / 5, step])


CENTER = body("CenterLoss", "center_loss_param", "num_output: 2")


@pytest.mark.parametrize(
    ("text", "bottoms", "phrase"),
    [
        (smooth(), [X, X, X], "nothing here says which is meant"),
        (smooth(), [(2, 3), (3, 2)], "must be equal"),
        (smooth("smooth_l1_loss_param", "sigma: 0"), [X, X], "sigma is 0"),
        (
            body("SoftmaxWithLoss", "loss_param", "weight_by_label_freqs: true"),
            [X, LABELS],
            "0 values of class_weighting for 3",
        ),
        (body("CenterLoss"), [(2, 3), (2,)], "num_output is 0"),
        (CENTER, [(2, 3), (3,)], "one label for every 3 features"),
        (CENTER, [seeded((2, 3), 0), [0, 2]], "label 2 is outside 0 to 1"),
    ],
)
def test_mistakes_are_refused(text, bottoms, phrase):
    with refused("layer 'tested'", phrase):
        run_layer(text, bottoms)
