import gc
import math
import threading
from pathlib import Path

import cv2
import lmdb
import numpy as np
import pytest
import torch
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from caffe_on_torch.data.datum import decode_datum
from caffe_on_torch.data.stores import write_lmdb
from caffe_on_torch.proto import binary, schema
from caffe_on_torch.proto.stored import StoredBlob
from tests.compare import assert_close
from tests.data.samples import assert_copies_continue, batches, encoded, picture, write_mean
from tests.helpers import build, data_layer, images, make_lmdb, refused
from tests.reference.packing import seeded

TRANSFORMS = {
    "none": "",
    "scale": "scale: 0.00390625",
    "one_mean_value": "mean_value: 100 scale: 0.3",
    "mean_values": "mean_value: [104, 117.5, 123]",
    "mean_file": 'mean_file: "mean"',
    "crop": "crop_size: 4",
    "mirror": "mirror: true",
    "mirrored_mean_file": 'mirror: true mean_file: "mean"',
    "everything": 'crop_size: 3 mirror: true mean_file: "mean" scale: 0.1',
}


@pytest.fixture
def database():
    make_lmdb("db", images(10))
    write_mean((3, 6, 7))


@pytest.mark.parametrize("case", TRANSFORMS)
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_batches_equal_caffes(case, phase, database, assert_batches_match_caffe):
    assert_batches_match_caffe(data_layer(transform=TRANSFORMS[case]), phase)


def test_float_records_without_labels(assert_batches_match_caffe):
    make_lmdb("db", seeded((5, 2, 3, 4), 0))
    assert_batches_match_caffe(data_layer(transform="mirror: true scale: 2", tops="data"))


def test_batch_larger_than_the_database(database, assert_batches_match_caffe):
    assert_batches_match_caffe(data_layer(batch_size=23))


@pytest.mark.parametrize(("batch_size", "transform"), [(1, ""), (2, "crop_size: 4 mirror: true")])
def test_images_of_several_sizes(batch_size, transform, assert_batches_match_caffe):
    make_lmdb("db", [images(1, (2, 5 + i, 9 - i), i)[0] for i in range(3)])
    assert_batches_match_caffe(data_layer(batch_size=batch_size, transform=transform))


def test_we_read_caffes_mean_file_and_write_its_bytes(database, caffe):
    Path("theirs").write_bytes(caffe("files.image_mean", database="db"))
    mean = binary.read_blob("theirs")
    assert_close(mean.data, images(10).mean(0)[None])
    binary.write_blob("ours", mean)
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()


def test_two_layers_read_one_read_only_database(database):
    Path("db/data.mdb").chmod(0o444)
    first, second = build(data_layer()), build(data_layer(), "TEST")
    assert_close(batches(first, 3), batches(second, 3), 0)
    assert [path.name for path in Path("db").iterdir()] == ["data.mdb"]


def test_rand_skip_starts_within_that_many_records():
    make_lmdb("db", images(10), classes=10)
    prototxt = data_layer(batch_size=2).replace("batch_size", "rand_skip: 5 batch_size")
    starts = {tuple(build(prototxt, seed=seed)()["label"].tolist()) for seed in range(30)}
    assert starts == {(i, i + 1) for i in range(5)}


def test_a_copy_continues_from_the_same_place(database):
    assert_copies_continue(build(data_layer(transform=TRANSFORMS["everything"])))


def test_the_thread_ends_with_its_net(database):
    gc.collect()
    before = threading.active_count()
    net = build(data_layer())
    net()
    assert threading.active_count() == before + 1
    del net
    gc.collect()
    assert threading.active_count() == before


@pytest.mark.parametrize(
    ("prototxt", "message"),
    [
        (data_layer("nowhere"), "no database folder 'nowhere'. Relative paths start from"),
        (data_layer("."), "is not an LMDB"),
        (data_layer().replace("backend: LMDB", ""), "is an LMDB, but is opened as LevelDB"),
        (data_layer(transform="force_color: true force_gray: true"), "Keep one"),
        (data_layer(batch_size=0), "batch_size is 0"),
        (data_layer(transform="crop_size: 7"), "crop_size 7 is larger than the image, [3, 6, 7]"),
        (data_layer(transform="mean_value: [1, 2]"), "2 mean_values for an image with 3 channels"),
        (data_layer(transform='mean_file: "absent"'), "absent: cannot be read"),
        (data_layer(transform='mean_file: "mean" mean_value: 1'), "both mean_file and mean_value"),
    ],
)
def test_bad_source_is_named(prototxt, message, database):
    with refused("layer 'data' (Data)", message):
        build(prototxt)


def test_mean_of_another_shape_is_refused(database):
    binary.write_blob("mean", StoredBlob(np.zeros((1, 3, 4, 4), np.float32)))
    with refused("the image has shape [3, 6, 7], but mean_file has [3, 4, 4]"):
        build(data_layer(transform='mean_file: "mean" crop_size: 4'))


def test_empty_database_is_refused():
    write_lmdb("db", [])
    with refused("db: the database has no records"):
        build(data_layer())


def test_database_cut_short_is_refused():
    make_lmdb("db", images(500))
    file = Path("db/data.mdb")
    file.write_bytes(file.read_bytes()[:30000])
    with refused("db", "cut short"):
        build(data_layer())


def test_bad_record_is_named_when_its_batch_is_reached():
    make_lmdb("db", images(5))
    write_lmdb("db", [(b"00000005", b"\xff\xff")])
    net = build(data_layer())
    net()
    for _ in range(2):
        with refused("layer 'data'", "db, record '00000005'", "not a Datum"):
            net()


def test_mixed_sizes_in_a_batch_are_refused():
    make_lmdb("db", [*images(2), *images(2, (3, 7, 6))])
    with refused("record '00000002'", "shape [3, 7, 6], but its batch began with [3, 6, 7]"):
        build(data_layer())()


def make_encoded(contents):
    datums = [schema.Datum(data=c, label=i, encoded=True) for i, c in enumerate(contents)]
    write_lmdb("db", [(b"%d" % i, datum.SerializeToString()) for i, datum in enumerate(datums)])


@pytest.mark.parametrize(
    ("channels", "transform"),
    [
        ([3, 3, 3], TRANSFORMS["everything"]),
        ([1, 1, 1], "mirror: true"),
        ([4, 4, 4], "crop_size: 5"),
        ([1, 3, 4], "force_color: true"),
        ([1, 3, 4], "force_gray: true"),
    ],
    ids=["color", "gray", "alpha", "force_color", "force_gray"],
)
def test_encoded_records(channels, transform, assert_batches_match_caffe):
    make_encoded([encoded(picture((6, 7, c), seed)) for seed, c in enumerate(channels)])
    write_mean((3, 6, 7))
    assert_batches_match_caffe(data_layer(batch_size=2, transform=transform))


def test_jpeg_records(assert_batches_match_caffe):
    # Builds of libjpeg differ in how they enlarge subsampled colour, so this has none.
    full = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
    make_encoded([encoded(picture((9, 12, 3), seed), ".jpg", *full) for seed in range(2)])
    assert_batches_match_caffe(data_layer(batch_size=1))


def test_force_encoded_color_acts_though_caffe_ignores_it(caffe, caplog):
    gray = picture((6, 7, 1))
    make_encoded([encoded(gray)])
    prototxt = data_layer(batch_size=1).replace("backend", "force_encoded_color: true backend")
    theirs = caffe("nets.batches", prototxt=prototxt, phase="TEST", seed=1, count=1)
    assert theirs["batches"][0]["data"].shape == (1, 1, 6, 7)
    assert_close(build(prototxt)()["data"][0], gray.transpose(2, 0, 1).repeat(3, 0), 0)
    assert "force_encoded_color acts as force_color" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"not an image", "cannot decode"),
        (b"", "cannot decode"),
        (encoded(picture((6, 7, 3)).astype(np.uint16)), "uint16 values. Set force_color"),
        (encoded(picture((6, 7, 1))), "began with [3, 6, 7]. For encoded images, set force_color"),
    ],
    ids=["text", "empty", "16_bits", "gray_among_color"],
)
def test_bad_encoded_record_is_named(content, message):
    make_encoded([encoded(picture((6, 7, 3))), content])
    with refused("db, record '1'", message):
        build(data_layer())()


@pytest.mark.parametrize("side", [80, 203], ids=["several_at_a_time", "one_at_a_time"])
def test_large_batches_equal_caffes_while_all_are_held(side, live_caffe, device):
    make_lmdb("db", images(9, (3, side + 4, side + 9)))
    write_mean((3, side + 4, side + 9))
    transform = f'crop_size: {side} mirror: true mean_file: "mean" scale: 0.1'
    prototxt = data_layer(batch_size=14, transform=transform)
    expected = live_caffe("nets.batches", prototxt=prototxt, phase="TRAIN", seed=1, count=7)
    assert_close(batches(build(prototxt, seed=1).to(device), 7), expected["batches"], 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_batches_follow_the_nets_dtype(dtype, database, device):
    prototxt = data_layer(transform=TRANSFORMS["everything"])
    batch = build(prototxt, seed=1).to(device, dtype)()
    assert {top.dtype for top in batch.values()} == {dtype}
    assert_close(batch, build(prototxt, seed=1)(), max(2 * torch.finfo(dtype).eps, 1e-6))


@given(st.permutations(range(7)), st.integers(-(2**31), 2**31 - 1))
def test_float_records_with_their_fields_in_any_order(order, label):
    fields = {"channels": 1, "height": 2, "width": 1, "label": label, "encoded": False}
    pieces = [schema.Datum(**{name: value}) for name, value in fields.items()]
    pieces += [schema.Datum(float_data=[value]) for value in (0.5, -3)]
    for chosen in (order, sorted(order), [0, 1, 2, 3, 5, 6, 4]):
        value = b"".join(pieces[index].SerializeToString() for index in chosen)
        image, found = decode_datum(value)
        assert (image.ravel().tolist(), found) == (schema.Datum.FromString(value).float_data, label)


@given(
    st.tuples(*[st.integers(-1, 6)] * 3),
    st.integers(-1, 1),
    st.none() | st.integers(-(2**31), 2**31 - 1),
    st.sampled_from([b"", b"\x38\x00", b"\x28\x07", b"\x08\x01", b"\x28"]),
    st.integers(0, 2),
)
def test_records_are_read_as_protobuf_reads_them(shape, spare, label, appended, cut):
    pixels = bytes(range(max(math.prod(shape) + spare, 0)))
    fields = dict(zip(("channels", "height", "width"), shape, strict=True))
    value = schema.Datum(**fields, data=pixels, label=label).SerializeToString() + appended
    value = value[: len(value) - cut]
    try:
        datum = schema.Datum.FromString(value)
    except DecodeError:
        datum = schema.Datum()
    shape = (datum.channels, datum.height, datum.width)
    if min(shape) > 0 and len(datum.data) >= math.prod(shape):
        image, label = decode_datum(value)
        assert (image.shape, label) == (shape, datum.label)
        assert image.tobytes() == datum.data[: image.size]
    else:
        with refused("the record"):
            decode_datum(value)


def test_a_database_that_the_script_holds_open_is_explained(database):
    with lmdb.open("db"), refused("already open", "Close your own lmdb.open()"):
        build(data_layer())
