import copy
from pathlib import Path

import lmdb
import numpy as np
import pytest
import torch

from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.writers import new_database
from tests.compare import assert_close
from tests.data.samples import encoded
from tests.helpers import build, images, layer, refused


def shuffled_net(backend="LMDB", seed=1):
    options = f"data_param {{ source: 'db' backend: {backend} batch_size: 4 shuffle: true }}"
    return build(layer("Data", "", "data label", options), seed=seed)


def write_database(backend="LMDB", count=10):
    with new_database("db", backend) as put:
        for index, image in enumerate(images(count)):
            put(b"%d #x" % index, encode_datum(image, index))


def labels_of(net, batches):
    return torch.cat([net()["label"] for _ in range(batches)]).int().tolist()


@pytest.mark.parametrize("backend", ["LMDB", "LEVELDB"])
def test_shuffle_reads_every_record_once_in_each_pass(backend, device):
    write_database(backend)
    batches = [net() for net in [shuffled_net(backend).to(device)] * 5]
    order = torch.cat([batch["label"] for batch in batches]).int().tolist()
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert list(range(10)) != order[:10] != order[10:]
    assert_close(torch.cat([batch["data"] for batch in batches]), images(10)[order])


def test_shuffle_follows_the_seed_and_goes_on_in_a_copy():
    write_database()
    order, net = labels_of(shuffled_net(), 8), shuffled_net()
    assert labels_of(net, 3) + labels_of(copy.deepcopy(net), 5) == order
    assert labels_of(shuffled_net(seed=2), 8) != order


def test_an_empty_database_cannot_be_shuffled():
    lmdb.open("db").close()
    with refused("no records"):
        shuffled_net()


PICTURES = images(3, (6, 8, 3))


def dense_net(options="", transform="", text=None):
    """Each pixel's label is its blue value."""
    Path("set").mkdir(exist_ok=True)
    for index, picture in enumerate(PICTURES):
        Path(f"set/{index}.png").write_bytes(encoded(picture))
        Path(f"set/{index}-labels.png").write_bytes(encoded(picture[..., :1]))
    Path("set/small.png").write_bytes(encoded(PICTURES[0, :2]))
    lines = "\ufeff" + "".join(f"{i}.png\t{i}-labels.png\r\n\r\n" for i in range(3))
    Path("list").write_text(text or lines, encoding="utf-8")
    param = f"source: 'list' root_folder: 'set/' batch_size: 4 {options}"
    blocks = f"dense_image_data_param {{ {param} }} transform_param {{ {transform} }}"
    return build(layer("DenseImageData", "", "data label", blocks), seed=0)


def test_dense_images_are_transformed_and_their_labels_are_not(device):
    batch = dense_net(transform="mean_value: 7 scale: 0.5").to(device)()
    expected = PICTURES[[0, 1, 2, 0]].transpose(0, 3, 1, 2).astype(np.float32)
    assert_close(batch, {"data": (expected - 7) / 2, "label": expected[:, :1]})


def test_labels_are_cropped_mirrored_and_shuffled_with_their_images():
    net = dense_net("crop_height: 4 crop_width: 5 mirror: true shuffle: true rand_skip: 2")
    windows = {
        picture[top : top + 4, left : left + 5, 0][:, ::step].tobytes(): (index, top, left, step)
        for index, picture in enumerate(PICTURES)
        for top, left in np.ndindex(3, 4)
        for step in (1, -1)
    }
    seen = []
    for batch in (net() for _ in range(15)):
        assert torch.equal(batch["data"][:, :1], batch["label"])
        seen += [windows[item.byte().numpy().tobytes()] for item in batch["label"]]
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [3, 3, 4, 2]


def test_resizing_makes_up_no_labels():
    batch = dense_net("new_height: 12 new_width: 16 is_color: false")()
    assert batch["data"].shape == (4, 1, 12, 16)
    assert_close(batch["label"][0, 0], PICTURES[0, ..., 0].repeat(2, 0).repeat(2, 1), 0)


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ({"text": "\n0.png"}, ["list:2", "1 words"]),
        ({"text": "0.png none.png"}, ["list:1", "none.png"]),
        ({"text": "0.png small.png"}, ["list:1", "but its labels [2, 8]"]),
        ({"options": "crop_height: 7 crop_width: 2"}, ["larger than the image"]),
        ({"options": "crop_height: 2"}, ["crop_height and crop_width are 2 and 0"]),
        ({"transform": "mirror: true"}, ["would not move the labels"]),
        ({"transform": "mean_value: [1, 2]"}, ["2 mean_values"]),
    ],
)
def test_dense_mistakes_are_refused(arguments, phrases):
    with refused("DenseImageData", *phrases):
        dense_net(**arguments)
