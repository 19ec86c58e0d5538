from pathlib import Path

import numpy as np
import pytest

from tests.compare import assert_close
from tests.data.samples import assert_copies_continue, batches, write_mean, write_pictures
from tests.helpers import build, layer, refused

SHAPES = [(20, 27, 3), (5, 5, 3), (31, 18, 1), (16, 16, 3)]
CASES = {
    "warp": ("", ""),
    "mirror_and_mean_values": ("scale: 0.5", "mirror: true mean_value: [1, 20, 300]"),
    "context": ("context_pad: 2", 'mirror: true mean_file: "mean"'),
    "square": ('crop_mode: "square" cache_images: true', "mirror: true mean_value: 7"),
    "square_context": ('crop_mode: "square" context_pad: 1', ""),
    "thresholds": ("fg_threshold: 0.7 bg_threshold: 0.3 fg_fraction: 0.7", ""),
}


def window_data(options="", transform="", size=7):
    param = f'source: "windows.txt" root_folder: "pictures/" batch_size: 6 {options}'
    transform = f"transform_param {{ crop_size: {size} {transform} }}"
    return layer("WindowData", "", "data label", f"window_data_param {{ {param} }} {transform}")


@pytest.fixture(autouse=True)
def windows():
    write_pictures(SHAPES)
    write_mean((3, 12, 10))
    random, lines = np.random.RandomState(0), []
    for index, image in enumerate([0, 2, 3]):
        height, width, _ = SHAPES[image]
        lines += [f"# {index}", f"{image}.png", 3, height, width, 10]
        for tenths in range(10):
            (x1, x2), (y1, y2) = (sorted(random.randint(n, size=2)) for n in (width, height))
            lines.append(f"{random.randint(1, 21)} {tenths / 10} {x1} {y1} {x2} {y2}")
    Path("windows.txt").write_text("".join(f"{line}\n" for line in lines))


@pytest.mark.parametrize("case", CASES)
def test_batches_equal_caffes(case, assert_batches_match_caffe):
    assert_batches_match_caffe(window_data(*CASES[case]))


def test_the_test_phase_draws_fewer_random_numbers(assert_batches_match_caffe):
    assert_batches_match_caffe(window_data(), "TEST")


@pytest.mark.parametrize("options", ["context_pad: 16", 'context_pad: 5 crop_mode: "square"'])
def test_rounding_at_full_size(options, live_caffe, device):
    prototxt = window_data(options, "mirror: true mean_value: 100", size=227)
    expected = live_caffe("nets.batches", prototxt=prototxt, phase="TRAIN", seed=2, count=8)
    assert_close(batches(build(prototxt, seed=2).to(device), 8), expected["batches"], 0)


def test_the_scale_of_transform_param_applies(caplog):
    ours = build(window_data("", "scale: 0.25"), seed=1)
    assert "the scale in transform_param applies here" in caplog.text
    assert_close(ours(), build(window_data("scale: 0.25"), seed=1)(), 0)


def test_windows_belong_to_the_image_that_they_are_listed_under(caplog):
    expected = batches(build(window_data(), seed=1), 3)
    file = Path("windows.txt")
    file.write_text(file.read_text().replace("# 2", "# 0"), newline="\r\n", encoding="utf-8-sig")
    assert_close(batches(build(window_data(), seed=1), 3), expected, 0)
    assert "not numbered 0, 1, 2" in caplog.text


def test_a_copy_continues_from_the_same_place():
    assert_copies_continue(build(window_data(*CASES["context"])))


@pytest.mark.parametrize(
    ("prototxt", "message"),
    [
        (window_data(size=0), "crop_size is 0"),
        (window_data("context_pad: 4"), "context_pad is 4"),
        (window_data('crop_mode: "Square"'), "crop_mode is 'Square'"),
        (window_data("fg_fraction: 2"), "fg_fraction is 2"),
        (window_data("fg_threshold: 1"), "there is no foreground window"),
        (window_data("", "mean_value: [1, 2]"), "2 mean_values"),
        (window_data("", 'mean_file: "mean"', 11), "mean_file has shape [3, 12, 10]"),
    ],
)
def test_bad_option_is_named(prototxt, message):
    with refused("layer 'data' (WindowData)", message):
        build(prototxt)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.png 3", ":1: found '0.png', where `#` was expected"),
        ("# 0 0.png 3 20 27 2\n1 1 0 0 5 5", ":2: found the end of the file"),
        ("# 0 0.png 3 20 27 1\n1 0,9 0 0 5 5", ":2: found '0,9', where an overlap"),
        ("# 0 0.png 3 20 27 1\n1 1 0 0.5 5 5", ":2: found '0.5', where a whole number for y1"),
        ("# 0 0.png 1 20 27 0", ":1: the image has 1 channels"),
        ("# 0 0.png 3 20 27 1\n0 1 0 0 5 5", ":2: a foreground window has label 0"),
        ("# 0 0.png 3 20 27 1\n1 1 6 0 5 5", ":2: the window [6, 0, 5, 5] is empty"),
        ("# 0 0.png 3 20 27 1\n1 1 0 0 27 5", ": pictures/0.png: the window [0, 0, 27, 5] lies"),
        ("# 0 absent 3 20 27 1\n1 1 0 0 5 5", ": pictures/absent: cannot be read"),
    ],
)
def test_bad_file_is_named(text, message):
    Path("windows.txt").write_text(text)
    with refused(f"windows.txt{message}"):
        build(window_data("fg_fraction: 1"))()
