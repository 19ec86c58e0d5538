import math
from functools import partial

import numpy as np
import pytest
import torch

from tests.compare import assert_close
from tests.forks.checks import assert_matches_loop, body, ours_and_opencvs, tabulate
from tests.helpers import build, refused, run_layer
from tests.parity import one_layer
from tests.reference.packing import seeded

roi_pooling = partial(body, "ROIPooling", "roi_pooling_param")
ROI = roi_pooling("pooled_h: 2 pooled_w: 3 spatial_scale: 0.5")
PSROI = body(
    "PSROIPooling", "psroi_pooling_param", "group_size: 2 output_dim: 2 spatial_scale: 0.5"
)
OHEM = body("BoxAnnotatorOHEM", "box_annotator_ohem_param", "roi_per_img: 2 ignore_label: -7")
X = (2, 8, 7, 9)
REGIONS = np.float32(
    [
        [0, 0, 0, 17, 13],
        [1, 1, 5, 9, 9],  # halves, once scaled
        [1, 2.5, 0.5, 12.5, 8.4],
        [0, 4, 4, 4, 4],
        [0, 10, 8, 3, 2],  # inside out
        [1, -7, -5, 6, 30],
        [0, 40, 40, 50, 50],  # outside
    ]
)


@pytest.mark.parametrize("kind", ["ROIPooling", "PSROIPooling"])
def test_region_pooling_matches_opencv(kind, opencv, device):
    text = ROI if kind == "ROIPooling" else PSROI
    assert_close(*ours_and_opencvs(opencv, device, kind, text, [X, REGIONS]))


def rounded(value):
    return math.copysign(math.floor(abs(value) + 0.5), value)


def window(first, last):
    return slice(max(math.floor(first), 0), max(math.ceil(last), 0))


def roi_loop(x, rois):
    def value(r, c, i, j):
        image, *corners = rois[r].flatten().tolist()
        x1, y1, x2, y2 = (rounded(corner / 2) for corner in corners)
        height, width = max(y2 - y1 + 1, 1) / 2, max(x2 - x1 + 1, 1) / 3
        rows = window(y1 + i * height, y1 + (i + 1) * height)
        pixels = x[int(image), c, rows, window(x1 + j * width, x1 + (j + 1) * width)].flatten()
        return max(pixels, default=0)  # the first of equals

    return tabulate((len(rois), x.shape[1], 2, 3), value)


def psroi_loop(x, rois):
    def value(r, d, i, j):
        image, x1, y1, x2, y2 = map(rounded, rois[r].flatten().tolist())
        height, width = (max((b + 1 - a) / 2, 0.1) / 2 for a, b in ((y1, y2), (x1, x2)))
        rows = window(y1 / 2 + i * height, y1 / 2 + (i + 1) * height)
        columns = window(x1 / 2 + j * width, x1 / 2 + (j + 1) * width)
        pixels = x[int(image), (d * 2 + i) * 2 + j, rows, columns]
        return pixels.mean() if pixels.numel() else 0

    return tabulate((len(rois), 2, 2, 2), value)


@pytest.mark.parametrize(
    ("text", "loop"), [(ROI, roi_loop), (PSROI, psroi_loop)], ids=["roi", "ps"]
)
def test_region_pooling_matches_a_loop(text, loop, device):
    tied = seeded(X, 0).round(1)
    assert_matches_loop(device, text, [tied, REGIONS[..., None, None]], loop)


@pytest.mark.parametrize("text", [ROI, PSROI], ids=["roi", "ps"])
def test_there_may_be_no_regions(text, device):
    net = build(one_layer(text, [X, REGIONS])[0]).to(device)
    assert len(net(seeded(X, 0), REGIONS[:0])["y0"]) == 0


def test_the_hardest_regions_of_each_image_are_kept(device):
    def loop(rois, losses, labels, weights):
        labels, weights = labels.detach().clone(), weights.detach().clone()
        for image in 0, 1:
            members = [r for r in range(len(rois)) if rois[r, 0] == image]
            for easy in sorted(members, key=lambda r: -losses[r].item())[2:]:
                labels[easy], weights[easy] = -7, 0
        return labels, weights

    bottoms = [REGIONS, (7, 1, 1, 1), np.arange(7).reshape(7, 1, 1, 1), (7, 8, 1, 1)]
    assert_matches_loop(device, OHEM, bottoms, loop, tops=2)


@pytest.mark.parametrize(
    ("text", "bottoms", "phrase"),
    [
        (roi_pooling("pooled_h: 2"), [X, REGIONS], "pooled_w is 0"),
        (ROI, [X, REGIONS[:, 1:]], "a row of image, x1"),
        (ROI, [X, REGIONS + 1], "not in one of the 2 images"),
        (ROI, [X, [[0, 0, 0, torch.nan, 1]]], "not finite"),
        (PSROI, [(2, 9, 7, 9), REGIONS], "then 8 channels"),
    ],
)
def test_mistakes_are_refused(text, bottoms, phrase):
    with refused("layer 'tested'", phrase):
        run_layer(text, bottoms)


def test_each_region_needs_a_loss():
    with refused("Each region needs one loss"):
        run_layer(OHEM, [REGIONS, (6,), (7,), (7, 4)], tops=2)
