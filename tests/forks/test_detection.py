import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caffe_on_torch.layers.forks.boxes import suppress
from tests.compare import assert_close
from tests.forks.checks import as_ssd_lists_them, body, ours_and_opencvs
from tests.helpers import build, conv, layer, refused, run_layer
from tests.parity import input_layer
from tests.reference.packing import seeded

prior_box = partial(body, "PriorBox", "prior_box_param")
detection = partial(body, "DetectionOutput", "detection_output_param")
proposal = partial(body, "Proposal", "proposal_param")
MAP_AND_IMAGE = [(1, 2, 3, 4), (1, 1, 30, 50)]

PRIORS = {
    "one_size": "min_size: 10",
    "ratios": "min_size: [10, 20] max_size: [20, 30] aspect_ratio: [2, 1, 3, 0.5]",
    "no_flip": "min_size: 10 aspect_ratio: 2 flip: false",
    "step": "min_size: 10 step: 8 offset: 0.25",
    "unequal_steps": "min_size: 10 step_h: 8 step_w: 11",
    "several_offsets": "min_size: 10 aspect_ratio: 2 offset_h: [0.5, 1] offset_w: [0.5, 0.2]",
    "widths_and_heights": "width: [5, 9.5] height: [7, 3]",
}


@pytest.mark.parametrize("case", PRIORS)
def test_priors_match_opencv(case, opencv, device):
    for rest in "clip: false variance: [0.1, 0.1, 0.2, 0.3]", "clip: true variance: 0.2":
        text = prior_box(f"{PRIORS[case]} {rest}")
        assert_close(*ours_and_opencvs(opencv, device, "PriorBox", text, MAP_AND_IMAGE))


def test_the_image_size_may_be_given():
    (given,), _ = run_layer(prior_box("min_size: 9 img_h: 30 img_w: 50"), [(1, 2, 3, 4)] * 2)
    assert_close(given, run_layer(prior_box("min_size: 9"), MAP_AND_IMAGE)[0][0], 0)


def test_prior_sizes_are_truncated_as_in_ssd():
    (priors,), _ = run_layer(prior_box("min_size: 4.9 max_size: 9.9 img_size: 10"), [(1, 1, 1, 1)])
    assert_close(priors[0], np.array([[0.3, 0.3, 0.7, 0.7, 0.2, 0.2, 0.8, 0.8], [0.1] * 8]))


@pytest.mark.parametrize("outputs", [21 * 4, 3 * 4])
def test_faceboxes_priors_are_told_by_the_boxes_predicted(outputs):
    net = build(
        input_layer({"x": (1, 1, 1, 1), "image": (1, 1, 100, 100)})
        + conv("x", "loc", outputs, "kernel_size: 1")
        + layer("PriorBox", "x image", "dense", "prior_box_param { min_size: [32, 64, 128] }")
        + layer("PriorBox", "x image", "large", "prior_box_param { min_size: 256 }")
    )
    if outputs == 12:
        boxes = [(0, 0, size / 2) for size in (32, 64, 128, 256)]
    else:
        boxes = [(8 * j, 8 * i, 15.5) for i in range(-2, 2) for j in range(-2, 2)]
        boxes += [(16 * j, 16 * i, 31.5) for i in (-1, 0) for j in (-1, 0)]
        boxes += [(0, 0, 63.5), (0, 0, 127.5)]
    expected = (50 + np.array([[x - r, y - r, x + r, y + r] for x, y, r in boxes])) / 100
    tops = net.evaluate().outputs
    assert_close(torch.cat([tops["dense"], tops["large"]], 2)[0, 0], expected.ravel())


def overlap(a, b, pixel=0):
    width = min(a[2], b[2]) - max(a[0], b[0]) + pixel
    height = min(a[3], b[3]) - max(a[1], b[1]) + pixel
    if width <= 0 or height <= 0:
        return 0
    areas = sum((box[2] - box[0] + pixel) * (box[3] - box[1] + pixel) for box in (a, b))
    return width * height / (areas - width * height)


def greedy(boxes, threshold, eta=1, pixel=0):
    kept = []
    for index, box in enumerate(boxes):
        if all(overlap(box, boxes[other], pixel) <= threshold for other in kept):
            kept.append(index)
            threshold *= eta if threshold > 0.5 else 1
    return kept


@given(st.integers(0, 500), st.sampled_from([0, 0.25, 0.5, 1]), st.integers(0, 300), st.booleans())
def test_suppression_is_the_greedy_one(count, threshold, limit, pixel):
    # Whole numbers give exact ties, and empty and inverted boxes.
    corners = np.random.RandomState(count).randint([12, 12, 9, 9], size=(count, 4)).astype(float)
    corners[:, 2:] += corners[:, :2] - 2
    kept = suppress(corners, np.array([threshold]), limit, pixel=int(pixel))
    assert kept.tolist() == greedy(corners.tolist(), threshold, pixel=pixel)[:limit]


def ssd_bottoms(images=2, priors=60, classes=4, locations=1):
    corners = seeded((priors, 4), 0, [0, 0, 0.2, 0.2], 0.6)
    corners[:, 2:] += corners[:, :2]
    both = np.stack([corners.ravel(), np.tile([0.1, 0.1, 0.2, 0.3], priors)])[None]
    return [(images, priors * locations * 4), seeded((images, priors * classes), 1, 0, 1), both]


DETECTIONS = {
    "centre_size": "code_type: CENTER_SIZE nms_param { nms_threshold: 0.45 top_k: 20 }",
    "corner": "code_type: CORNER nms_param { nms_threshold: 0.3 }",
    "opencvs_spelling": "code_type: CENTER_SIZE nms_threshold: 0.4 top_k: 9 clip: true",
}


@pytest.mark.parametrize("case", DETECTIONS)
def test_detections_match_opencv(case, opencv, device):
    common = "num_classes: 4 share_location: true background_label_id: 0 confidence_threshold: 0.3"
    text = detection(f"{common} keep_top_k: 25 {DETECTIONS[case]}")
    ours, theirs = ours_and_opencvs(opencv, device, "DetectionOutput", text, ssd_bottoms())
    assert ours.shape[2] > 20
    assert_close(ours, as_ssd_lists_them(theirs))


def decode(prior, t, code):
    width, height = prior[2] - prior[0], prior[3] - prior[1]
    if code != "CENTER_SIZE":
        return prior + t * ([width, height] * 2 if code == "CORNER_SIZE" else 1)
    x, y = prior[0] + width * (0.5 + t[0]), prior[1] + height * (0.5 + t[1])
    width, height = width * math.exp(t[2]), height * math.exp(t[3])
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


@pytest.mark.parametrize(
    ("code", "shared", "background", "top_k", "keep_top_k", "eta"),
    [
        ("CORNER_SIZE", True, 0, -1, -1, 1),
        ("CENTER_SIZE", False, 2, 30, 40, 1),
        ("CENTER_SIZE", True, -1, -1, 70, 0.97),
        ("CORNER", False, -1, 1, -1, 0.5),
    ],
)
def test_detections_match_a_loop(code, shared, background, top_k, keep_top_k, eta, device):
    shape, scores, priors = ssd_bottoms(priors=220, locations=1 if shared else 4)
    scores = scores.round(2)  # many ties, and some at the threshold
    text = detection(
        f"num_classes: 4 code_type: {code} share_location: {shared} keep_top_k: {keep_top_k} "
        f"variance_encoded_in_target: {not shared} "
        f"background_label_id: {background} confidence_threshold: 0.25 "
        f"nms_param {{ nms_threshold: 0.7 top_k: {top_k} eta: {eta} }}"
    )
    (found,), _ = run_layer(text, [loc := seeded(shape, 2), scores, priors], device=device)
    corners, variances = priors.reshape(2, -1, 4)
    expected = []
    for image in range(2):
        rows = []
        for label in sorted({0, 1, 2, 3} - {background}):
            score = scores[image, label::4]
            order = sorted(np.flatnonzero(score > 0.25), key=lambda i: -score[i])
            order = order[:top_k] if top_k >= 0 else order
            offsets = loc[image].reshape(220, -1, 4)
            offsets = offsets[:, 0] * variances if shared else offsets[:, label]
            boxes = [decode(corners[i], offsets[i], code) for i in order]
            rows += [[image, label, score[order[i]], *boxes[i]] for i in greedy(boxes, 0.7, eta)]
        rows = sorted(rows, key=lambda row: -row[2])[: keep_top_k if keep_top_k >= 0 else None]
        expected += sorted(rows, key=lambda row: row[1])
    assert_close(found[0, 0], np.array(expected))


def test_no_detections_give_a_row_of_minus_ones_for_each_image(device):
    text = detection("num_classes: 4 confidence_threshold: 1")
    (found,), _ = run_layer(text, ssd_bottoms(), device=device)
    assert found.tolist() == [[[[0] + [-1] * 6, [1] + [-1] * 6]]]


def test_a_net_that_would_save_detections_is_told_that_it_does_not(caplog):
    run_layer(
        detection("num_classes: 4 save_output_param { output_directory: 'o' }"), ssd_bottoms()
    )
    assert "no files are written" in caplog.text


RPN = "ratio: [0.5, 1, 2] scale: [1, 3] base_size: 16 feat_stride: 12 pre_nms_topn: 150"


def rpn_bottoms(*info):
    return [seeded((1, 12, 5, 7), 0, 0, 1), seeded((1, 24, 5, 7), 1) / 2, [info]]


def test_proposals_match_opencv(opencv, device):
    text = proposal(f"{RPN} min_size: 0 post_nms_topn: 30 nms_thresh: 0.5")
    assert_close(*ours_and_opencvs(opencv, device, "Proposal", text, rpn_bottoms(60, 84, 1)))


@pytest.mark.parametrize("scale", [(1.5, 0.5), (2,)])
def test_proposals_match_a_loop(scale, device):
    scores, deltas, _ = bottoms = rpn_bottoms(60, 84, *scale)
    text = proposal(f"{RPN} min_size: 10 post_nms_topn: 70 nms_thresh: 0.6")
    (rois, roi_scores), _ = run_layer(text, bottoms, tops=2, device=device)
    found = []
    for y, x in np.ndindex(5, 7):
        for a, (ratio, factor) in enumerate(itertools.product([0.5, 1, 2], [1, 3])):
            width = int(math.sqrt(256 / ratio) + 0.5)
            half = (np.array([width, int(width * ratio + 0.5)]) * factor - 1) / 2
            centre = 7.5 + 12 * np.array([x, y])
            anchor = np.append(centre - half, centre + half + 1)
            box = np.clip(decode(anchor, deltas[0, 4 * a :, y, x], "CENTER_SIZE"), 0, [83, 59] * 2)
            large = box[2] - box[0] + 1 >= 10 * scale[-1] and box[3] - box[1] + 1 >= 10 * scale[0]
            found.append((scores[0, 6 + a, y, x] * large, box))
    found = sorted(found, key=lambda item: -item[0])[:150]
    found = [found[i] for i in greedy([box for _, box in found], 0.6, pixel=1)[:70]]
    assert_close(rois, np.array([[0, *box] for _, box in found]))
    assert_close(roi_scores, np.array([score for score, _ in found]))


def test_untrained_nets_may_give_values_that_are_not_finite():
    loc, scores, priors = ssd_bottoms()
    scores[0, 5:9] = np.nan
    text = detection("num_classes: 4 code_type: CENTER_SIZE nms_param { top_k: 10 }")
    (found,), _ = run_layer(text, [seeded(loc, 0) * 1e30, scores, priors])
    assert found[..., 2].isfinite().all()


@pytest.mark.parametrize(
    ("text", "bottoms", "phrase"),
    [
        (prior_box(""), MAP_AND_IMAGE, "at least one min_size"),
        (prior_box("min_size: 3 aspect_ratio: 0"), MAP_AND_IMAGE, "must be positive"),
        (prior_box("min_size: 3 max_size: [4, 5]"), MAP_AND_IMAGE, "for each min_size"),
        (prior_box("min_size: 3 variance: [1, 1]"), MAP_AND_IMAGE, "one or four"),
        (prior_box("min_size: 3 step_h: 2"), MAP_AND_IMAGE, "both step_h and step_w"),
        (prior_box("min_size: 3 offset_h: 1"), MAP_AND_IMAGE, "same number"),
        (prior_box("width: 3"), MAP_AND_IMAGE, "as many widths as heights"),
        (prior_box("min_size: 3"), MAP_AND_IMAGE[:1], "as a second bottom"),
        (prior_box("min_size: 3"), [(1, 2, 3, 4), (5,)], "N, C, H, W"),
        (prior_box("min_size: 3"), [(1, 2, 0, 4), (1, 1, 9, 9)], "is empty"),
        (detection(""), ssd_bottoms(), "num_classes is missing"),
        (detection("num_classes: 5"), ssd_bottoms(), "60 priors and 5 classes need 240 offsets"),
        (detection("num_classes: 4 nms_param { eta: 0 }"), ssd_bottoms(), "(0, 1]"),
        (detection("num_classes: 4"), [*ssd_bottoms()[:2], (1, 240)], "PriorBox gives"),
        (detection("num_classes: 4"), [*ssd_bottoms(), (2, 120)], "RefineDet"),
        (proposal(""), rpn_bottoms(1, 1, 1), "at least one `ratio`"),
        (proposal("ratio: 1 scale: 1"), rpn_bottoms(1, 1, 1), "need scores [1, 2, 5, 7]"),
    ],
)
def test_mistakes_are_refused(text, bottoms, phrase):
    with refused("layer 'tested'", phrase):
        run_layer(text, bottoms)
