import sys
from pathlib import Path

import numpy as np
import pytest

from caffe_on_torch.data import parallel
from caffe_on_torch.data.lists import read_image_list
from tests.data.samples import assert_copies_continue, batches, write_mean, write_pictures
from tests.helpers import build, layer, refused

SAME = [(6, 7, 3), (6, 7, 1), (6, 7, 4), (6, 7, 3), (6, 7, 3)]
MIXED = [(6, 7, 3), (9, 5, 3), (16, 12, 1), (5, 21, 3), (8, 8, 3)]
CASES = {
    "plain": (SAME, "batch_size: 3", ""),
    "gray": (SAME, "batch_size: 3 is_color: false", "mean_value: 9 scale: 0.5"),
    "shuffle": (SAME, "batch_size: 7 shuffle: true", "crop_size: 1"),
    "rand_skip": (SAME, "batch_size: 2 rand_skip: 5", "crop_size: 1"),
    "everything": (
        SAME,
        "batch_size: 3 shuffle: true rand_skip: 4",
        'crop_size: 4 mirror: true mean_file: "mean"',
    ),
    "resize": (MIXED, "batch_size: 2 new_height: 8 new_width: 6", ""),
    "resize_gray": (MIXED, "batch_size: 2 new_height: 4 new_width: 9 is_color: false", ""),
    "one_size_each": (MIXED, "", ""),
    "cropped_sizes": (MIXED, "batch_size: 3", "crop_size: 4"),
}


def image_data(options="", transform=""):
    param = f'image_data_param {{ source: "list.txt" root_folder: "pictures/" {options} }}'
    return layer("ImageData", "", "data label", f"{param} transform_param {{ {transform} }}")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_batches_equal_caffes(case, phase, assert_batches_match_caffe):
    shapes, options, transform = CASES[case]
    write_pictures(shapes)
    write_mean((3, 6, 7))
    assert_batches_match_caffe(image_data(options, transform), phase)


def test_threads_keep_the_order(monkeypatch, assert_batches_match_caffe):
    monkeypatch.setattr(parallel, "_SECONDS_WORTH_A_THREAD", 0)
    write_pictures(MIXED)
    assert_batches_match_caffe(image_data("batch_size: 9 shuffle: true", "crop_size: 2"))


def test_a_list_long_enough_for_boost_to_draw_again(assert_batches_match_caffe):
    write_pictures([(1, 1, 3)])
    Path("list.txt").write_text("".join(f"0.png {i}\n" for i in range(300_000)))
    assert_batches_match_caffe(image_data("batch_size: 5 shuffle: true"))


def test_a_copy_continues_from_the_same_place():
    write_pictures(SAME)
    assert_copies_continue(build(image_data("batch_size: 3 shuffle: true", "mirror: true")))


def test_rand_skip_past_the_end_wraps_round():
    write_pictures(SAME)
    (batch,) = batches(build(image_data("batch_size: 5 rand_skip: 1000000"), seed=1), 1)
    labels = batch["label"].tolist()
    assert labels == np.roll(range(5), -int(labels[0])).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "a b.png 3\né.png -1",
        "\ufeffa b.png 3\r\né.png -1\r\n",
        "\n  a b.png\t3 \n\n\té.png   -1\n \n",
        "a b.png 3.0\ré.png -1.000e+00\r",
    ],
)
def test_lists_as_people_save_them(text):
    Path("list.txt").write_bytes(text.encode())
    assert [item[:2] for item in read_image_list("list.txt")] == [("a b.png", 3), ("é.png", -1)]


def test_a_list_without_labels():
    Path("list.txt").write_text("a.png\n12.png\n")
    assert [item[:2] for item in read_image_list("list.txt")] == [("a.png", 0), ("12.png", 0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "list.txt: the list is empty"),
        ("0.png 1".encode("utf-16"), "list.txt: this is a binary or UTF-16 file"),
        (b"path label\n0.png 1", "list.txt:1: the line ends in 'label'"),
        (b"0.png 1\n\n0.png 0.5", "list.txt:3: the line ends in '0.5'"),
        (b"0.png 1\n0.png", "list.txt:2: the line ends in '0.png'"),
        (b"0.png 4294967296", "list.txt:1: the line ends in '4294967296'"),
        (b"0.png 1\nabsent.png 1", "list.txt:2: pictures/absent.png: cannot be read"),
        (b"0.png 1\n../list.txt 1", "list.txt:2: pictures/../list.txt: OpenCV cannot decode"),
        (b"0.png 1\n3.png 1", "list.txt:2: 3.png: the image has shape [3, 5, 21]"),
    ],
)
def test_bad_line_is_named(content, message):
    write_pictures(MIXED)
    Path("list.txt").write_bytes(content)
    with refused("layer 'data' (ImageData)", message):
        build(image_data("batch_size: 2"))()


def test_half_a_new_size_is_refused():
    with refused("new_height and new_width are 4 and 0"):
        build(image_data("new_height: 4"))


def test_missing_opencv_names_its_extra(monkeypatch):
    write_pictures(SAME)
    monkeypatch.setitem(sys.modules, "cv2", None)
    with refused("layer 'data'", "cv2", "pip install 'caffe-on-torch[images]'"):
        build(image_data())
