"""Which records each rank gets. No messages are needed for that, so one process plays all ranks."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from caffe_on_torch import Solver
from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.shards import Shard
from caffe_on_torch.data.stores import write_lmdb
from caffe_on_torch.distributed import Team
from caffe_on_torch.layers import LAYERS
from caffe_on_torch.layers.data import Source
from tests.compare import assert_close
from tests.data.samples import assert_copies_continue, batches, write_pictures
from tests.helpers import build, data_layer, images, layer, make_lmdb, refused
from tests.parity import input_layer


def solver_of(net):
    return f'net_param {{ {net} }} lr_policy: "fixed" random_seed: 3'


def net_of_rank(net, rank, ranks):
    Path("solver.prototxt").write_text(solver_of(net))
    return Solver.from_file("solver.prototxt", team=Team(Shard(rank, ranks))).net


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("kind", ["Data", "HDF5Data"])
def test_a_rank_gets_caffes_records_and_random_crops(kind, rank, caffe):
    if kind == "Data":
        make_lmdb("db", images(11, (1, 4, 4)), classes=11)
        net = data_layer(batch_size=2, transform="crop_size: 2 mirror: true")
    else:
        for name, rows in {"a.h5": range(7), "b.h5": range(7, 8), "c.h5": range(8, 13)}.items():
            with h5py.File(name, "w") as file:
                file["label"] = np.array(rows, np.float32)
        Path("files").write_text("a.h5 b.h5 c.h5")
        net = layer(kind, "", "label", 'hdf5_data_param { source: "files" batch_size: 2 }')
    job = {"solver": solver_of(net), "rank": rank, "count": 3, "iterations": 7}
    ours = net_of_rank(net, rank, 3)
    assert_close(batches(ours, 7), caffe("ranks.batches_of_rank", **job), 0)
    assert_copies_continue(ours)


def test_image_lists_are_sharded_without_reading_the_others_files():
    write_pictures([(4, 4, 3)] * 6)
    options = 'image_data_param { source: "list.txt" root_folder: "pictures/" batch_size: 2 }'
    net = net_of_rank(layer("ImageData", "", "data label", options), 1, 2)
    for other in (0, 2, 4):
        Path(f"pictures/{other}.png").unlink()
    assert [batch["label"].tolist() for batch in batches(net, 3)] == [[1, 3], [5, 1], [3, 5]]


def test_other_ranks_records_are_not_decoded():
    write_lmdb("db", [(b"a", encode_datum(images(1)[0], 7)), (b"b", b"\xff no datum")])
    assert net_of_rank(data_layer(batch_size=3), 0, 2)()["label"].tolist() == [7, 7, 7]


def test_every_data_layer_shards_or_needs_no_shards():
    random, given_by_the_caller = {"WindowData", "DummyData"}, {"MemoryData"}
    sources = {name for name, kind in LAYERS.items() if issubclass(kind, Source)}
    whole = {name for name in sources if not hasattr(LAYERS[name], "take_shard")}
    assert whole == random | given_by_the_caller


@pytest.mark.parametrize("rank", range(2))
def test_only_rank_0_writes_hdf5_output(rank):
    output = layer("HDF5Output", "x y", "", 'hdf5_output_param { file_name: "out.h5" }')
    net = build(input_layer({"x": (2, 3), "y": (2,)}) + output)
    Team(Shard(rank, 2)).share_out(net.layers)
    net.evaluate()
    assert Path("out.h5").exists() == (rank == 0)


def test_a_rank_beyond_the_count_is_refused():
    with refused("the rank is 2 and the number of solvers 2"):
        Team(Shard(2, 2))
