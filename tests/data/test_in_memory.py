import numpy as np
import pytest
import torch

from tests.compare import assert_close
from tests.data.samples import assert_copies_continue, batches
from tests.helpers import build, layer, refused
from tests.reference.packing import seeded

UNIFORM = 'data_filler { type: "uniform" min: -2 }'
DUMMY = {
    "zeros": "shape { dim: [2, 3] }",
    "one_filler": f"shape {{ dim: [2, 3] }} shape {{ dim: 4 }} {UNIFORM}",
    "a_filler_each": f"shape {{ dim: [2, 3] }} data_filler {{ value: 3 }} {UNIFORM}",
    "no_axes": f"shape {{ }} {UNIFORM} data_filler {{ value: 3 }}",
    "old_sizes": 'num: [2, 3] channels: 1 height: [4, 1] width: 2 data_filler { type: "xavier" }',
}
MEMORY = layer(
    "MemoryData",
    "",
    "data label",
    "memory_data_param { batch_size: 2 channels: 3 height: 4 width: 5 }",
)
DATA, LABELS = seeded((6, 3, 4, 5), 0), seeded((6, 1, 1, 1), 1)


def dummy_data(options):
    return layer("DummyData", "", "a b", f"dummy_data_param {{ {options} }}")


@pytest.mark.parametrize("case", DUMMY)
def test_dummy_data_equals_caffes(case, assert_batches_match_caffe):
    assert_batches_match_caffe(dummy_data(DUMMY[case]))


@pytest.mark.parametrize("seed", [None, 1])
def test_gaussian_dummy_data_is_new_at_each_pass(seed, device):
    options = 'shape { dim: [100, 200] } data_filler { type: "gaussian" mean: 3 std: 2 }'
    first, second = batches(build(dummy_data(options), seed=seed).to(device), 2)
    values = torch.stack([first["a"], first["b"], second["a"]]).reshape(3, -1).cpu().numpy()
    # Five standard errors.
    assert abs(values.mean(1) - 3).max() < 0.071
    assert abs(np.cov(values) - 4 * np.eye(3)).max() < 0.2


def test_what_is_written_to_a_constant_top_stays():
    net = build(dummy_data(DUMMY["a_filler_each"]))
    for top in net().values():
        top.fill_(9)
    assert (net()["a"] == 9).all() and (net()["b"] <= 1).all()


def test_dummy_data_copies_and_converts():
    net = build(dummy_data(DUMMY["a_filler_each"]), seed=1).double()
    assert_copies_continue(net)
    assert {top.dtype for top in net().values()} == {torch.float64}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "0 shapes for 2 tops"),
        ("shape { dim: 1 } num: 1", "both `shape` and the old"),
        ("num: 1 channels: 1 height: 1", "0 values of width for 2 tops"),
        ("shape { dim: 1 }" + UNIFORM * 3, "3 data_fillers for 2 tops"),
        ('shape { dim: 1 } data_filler { type: "normal" }', "normal"),
        ("shape { dim: [65536, 65536] }", "fewer than 2^31 values"),
    ],
)
def test_bad_dummy_data_is_refused(options, message):
    with refused("layer 'a' (DummyData)", message):
        build(dummy_data(options))


def memory_net(data=DATA, labels=LABELS):
    net = build(MEMORY)
    net.layers[0].set_arrays(data, labels)
    return net


def test_memory_data_equals_caffes(caffe, device):
    prototxt = MEMORY.replace("memory_data_param", "transform_param { scale: 2 } memory_data_param")
    expected = caffe("data.memory_batches", prototxt=prototxt, data=DATA, labels=LABELS, count=4)
    net = build(prototxt).to(device)
    assert [list(value.shape) for value in net.graph.values] == expected["shapes"]
    net.layers[0].set_arrays(DATA, LABELS)
    assert_close(batches(net, 4), expected["batches"], 0)


def test_memory_data_sees_edits_and_restarts_on_new_arrays():
    data = DATA.copy()
    net = memory_net(data)
    net()
    data[2:] = 7
    assert (net()["data"] == 7).all()
    net.layers[0].set_arrays(DATA, LABELS)
    assert_close(net()["data"], DATA[:2], 0)
    assert_copies_continue(net)


def test_memory_data_takes_any_numeric_array():
    data = DATA.astype(">f8")[::-1]
    data.flags.writeable = False
    batch = memory_net(data, range(6))()
    assert_close(batch, {"data": DATA[:3:-1], "label": np.arange(2).reshape(2, 1, 1, 1)}, 0)
    assert {top.dtype for top in batch.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (DATA[:5], LABELS[:5], "multiple of the batch size, 2"),
        (DATA[:0], LABELS[:0], "shape [0, 3, 4, 5]"),
        (DATA.transpose(0, 2, 3, 1), LABELS, "shape [6, 4, 5, 3]. Give N images of shape [3, 4,"),
        (DATA, np.ones((6, 2)), "labels have shape [6, 2]"),
        (DATA, list("abcdef"), "Give numbers"),
    ],
)
def test_bad_arrays_are_refused(data, labels, message):
    with refused("layer 'data' (MemoryData)", message):
        memory_net(data, labels)


def test_memory_data_without_arrays_says_what_to_call():
    with refused("layer 'data' (MemoryData)", "set_arrays"):
        build(MEMORY)()
