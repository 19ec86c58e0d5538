import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from caffe_on_torch.data import hdf5
from tests.compare import assert_close
from tests.data.samples import assert_copies_continue, batches
from tests.helpers import build, layer, linear, refused
from tests.parity import as_arrays, input_layer
from tests.reference.packing import seeded


def hdf5_data(batch_size=4, options="", tops="data label", source="list.txt"):
    param = f'hdf5_data_param {{ source: "{source}" batch_size: {batch_size} {options} }}'
    return layer("HDF5Data", "", tops, param)


def write(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def write_files(counts, kind="f4", **storage):
    """Labels count the rows of all the files, and each row of data holds its label."""
    for index, rows in enumerate(np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])):
        with h5py.File(f"{index}.h5", "w") as file:
            data = rows[:, None, None] + np.arange(6).reshape(2, 3) / 7
            file.create_dataset("data", data=data.astype(kind), **storage)
            file["label"] = rows
    Path("list.txt").write_text(" \n".join(f"{index}.h5" for index in range(len(counts))))


def labels(net, count):
    found = batches(net, count)
    for batch in found:
        assert torch.equal(batch["data"][:, 0, 0], batch["label"])
    return torch.cat([batch["label"] for batch in found]).int().tolist()


@pytest.fixture
def small_parts(monkeypatch):
    """Eight rows to a part, in blocks of one row or one chunk, and copied three at a time."""
    monkeypatch.setattr(hdf5, "PART_BYTES", 8 * 40)
    monkeypatch.setattr(hdf5, "_BYTES_FOR_A_THREAD", 3 * 24)


@pytest.mark.parametrize("kind", ["f4", "f8", ">f4", "u1", "i2", "u8"])
def test_batches_equal_caffes(kind, assert_batches_match_caffe):
    write_files([5, 1, 3], kind, compression="gzip")
    assert_batches_match_caffe(hdf5_data())


def test_batch_larger_than_the_file(assert_batches_match_caffe):
    write_files([3])
    assert_batches_match_caffe(hdf5_data(7, tops="label"))


def test_files_read_in_parts(small_parts, assert_batches_match_caffe):
    write_files([21, 10], chunks=(3, 1, 3))
    assert_batches_match_caffe(hdf5_data(11))


@pytest.mark.parametrize("counts", [[8], [6, 7, 5], [50], [30, 3, 27]])
def test_shuffle_gives_every_row_once_a_cycle(counts, small_parts):
    write_files(counts)
    total = sum(counts)
    cycles = np.reshape(labels(build(hdf5_data(2, "shuffle: true"), seed=1), 2 * total), (4, -1))
    assert (np.sort(cycles) == np.arange(total)).all()
    assert len({tuple(cycle) for cycle in cycles}) == 4
    # As in Caffe, one file is finished before the next begins.
    files = np.searchsorted(np.cumsum(counts), cycles, side="right")
    assert ((np.diff(files) != 0).sum(1) == len(counts) - 1).all()


def test_shuffle_follows_the_seed_and_moves_no_other_random_number(caffe, caplog):
    write_files([9, 9])
    prototxt = hdf5_data(options="shuffle: true")
    first, again, other = (labels(build(prototxt, seed=seed), 5) for seed in (1, 1, 2))
    assert first == again != other
    assert "shuffle follows random_seed" in caplog.text
    prototxt += linear("data", "y")
    expected = caffe("nets.filled", prototxt=prototxt, seed=4)
    assert_close([layer.blobs for layer in build(prototxt, seed=4).layers], expected, 0)


@pytest.mark.parametrize("options", ["", "shuffle: true"])
@pytest.mark.parametrize("after", [0, 2, 5, 9])
def test_a_copy_continues_from_the_same_place(options, after, small_parts):
    write_files([20, 3])
    assert_copies_continue(build(hdf5_data(options=options)), after)


def test_writing_to_a_batch_leaves_later_ones_alone():
    write_files([4])
    net = build(hdf5_data())
    for _ in range(8):
        assert net()["data"].add_(1)[0, 0, 0] == 1


@pytest.mark.parametrize("options", ["", "shuffle: true"])
def test_a_file_of_a_terabyte_streams(options, monkeypatch):
    monkeypatch.setattr(hdf5, "PART_BYTES", 2**24)
    shape = (2**26, 2**12)
    with h5py.File("0.h5", "w") as file:
        file.create_dataset("data", shape, "f4", chunks=(64, shape[1]), fillvalue=3)[1] = 5
    Path("list.txt").write_text("0.h5")
    tracemalloc.start()
    try:
        data = build(hdf5_data(2, options, "data"), seed=1)()["data"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data.mean(1).tolist() == ([3, 3] if options else [3, 5])
    assert peak < 2**26


def test_rows_past_two_to_the_31_are_reached():
    rows = 2**31 + 2
    with h5py.File("0.h5", "w") as file:
        file.create_dataset("data", (rows,), "u1", chunks=(2**16,))[-2:] = [7, 8]
    source = hdf5.HDF5Batches(["0.h5"], ["data"], [()], 3, None)
    starts, per_part = source._layout("0.h5")
    part, row = divmod(rows - 2, starts.step * per_part)
    (data,), _ = next(source.batches(hdf5.Position(0, 0, part, row)))
    assert data.tolist() == [7, 8, 0]


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"Data": np.ones((2, 2, 3)), "label": [1, 2]}, "no dataset 'data'|Did you mean 'Data'"),
        ({"data": np.ones((2, 2, 3)), "label": [1]}, "'label' has shape [1]|same number of rows"),
        ({"data": np.ones((2, 3, 2)), "label": [1, 2]}, "[2, 3, 2]|first file|[[2, 3], []]"),
        ({"data": np.ones((1, 2, 3)), "label": [b"cat"]}, "'label'|must hold numbers"),
        ({"data": np.ones((0, 2, 3)), "label": []}, "'data'|at least one row"),
    ],
)
def test_bad_file_is_named(datasets, message):
    write_files([2, 2])
    write("1.h5", **datasets)
    with refused("layer 'data' (HDF5Data)", "1.h5", *message.split("|")):
        build(hdf5_data())()


def test_bad_source_is_named():
    write_files([2])
    with refused("0.h5: this is a binary", "a list of files was expected"):
        build(hdf5_data(source="0.h5"))
    with refused("does not transform"):
        build(hdf5_data().replace("hdf5_data_param", "transform_param {} hdf5_data_param"))
    Path("0.h5").write_text("text")
    with refused("0.h5: cannot be read"):
        build(hdf5_data())


def output_net(inputs, path="out.h5"):
    options = f'hdf5_output_param {{ file_name: "{path}" }}'
    return input_layer(inputs) + layer("HDF5Output", " ".join(inputs), "", options)


def read(path):
    with h5py.File(path) as file:
        return {name: file[name][...] for name in file}


def test_output_equals_caffes(caffe, device):
    inputs = as_arrays({"x": (3, 2, 5), "y": (3,)})
    prototxt = output_net(inputs)
    expected = caffe("data.hdf5_output", prototxt=prototxt, inputs=inputs, path="out.h5")
    assert build(prototxt).to(device)(**inputs) == {}
    assert_close(read("out.h5"), expected["datasets"], 0)


def test_output_keeps_every_batch(assert_batches_match_caffe):
    x, y = seeded((7, 2, 3, 4), 0), seeded((7, 2), 1)
    Path("out.h5").write_text("an earlier result")
    net = build(output_net({"x": x, "y": y}))
    assert Path("out.h5").read_text() == "an earlier result"
    for rows in (slice(0, 3), slice(3, 3), slice(3, 7)):
        net(x[rows], y[rows])
    with refused("'label' has rows of shape [2, 1, 1], but this batch has [1, 1, 1]"):
        net(x, y[:, :1])
    assert_close(read("out.h5"), {"data": x, "label": y[..., None, None]}, 0)
    Path("list.txt").write_text("out.h5")
    assert_batches_match_caffe(hdf5_data(2))


def test_bad_output_is_named():
    with refused("(HDF5Output)", "[[3, 2], [2]]"):
        build(output_net({"x": (3, 2), "y": (2,)}))
    with refused("(HDF5Output)", "absent/out.h5: cannot be written"):
        build(output_net({"x": (3, 2), "y": (3,)}, "absent/out.h5")).evaluate()


def test_a_batch_spans_files_of_several_types(assert_batches_match_caffe):
    write_files([3, 2, 2], "u1")
    write("1.h5", data=seeded((2, 2, 3), 0), label=[0.5, -1.5])
    assert_batches_match_caffe(hdf5_data(6))
