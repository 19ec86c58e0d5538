import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caffe_on_torch import Blob
from caffe_on_torch.proto import schema
from tests.helpers import build, conv, refused
from tests.parity import input_layer

VALUES = np.arange(-5, 19, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def blob(device):
    blob = Blob(torch.tensor(VALUES, device=device))
    blob.diff = torch.tensor(2 * VALUES, device=device)
    return blob


def test_shapes_counts_and_offsets(blob):
    assert (blob.count(), blob.count(1), blob.count(0, 2), blob.count(3)) == (24, 12, 6, 1)
    assert (blob.shape_string(), Blob().shape_string()) == ("2 3 4 (24)", "(1)")
    assert blob.legacy_shape() == (2, 3, 4, 1)
    assert blob.offset(1, 2, 3, 0) == np.ravel_multi_index((1, 2, 3), VALUES.shape)
    assert blob.offset(1) == 12
    assert (blob.data_at(1, 0, 2), blob.diff_at(0, 1)) == (VALUES[1, 0, 2], 2 * VALUES[0, 1, 0])


@pytest.mark.parametrize(
    ("misuse", "phrase"),
    [
        (lambda blob: blob.count(2, 1), "no axes 2:1"),
        (lambda blob: blob.offset(2), "outside"),
        (lambda blob: blob.data_at(0, 0, 0, 0, 0), "outside"),
        (lambda blob: blob.reshape(-1, 4), "negative"),
        (lambda blob: blob.reshape(2**16, 2**15), "2^31"),
        (lambda blob: blob.copy_from(Blob([24])), "Reshape first"),
        (lambda blob: blob.share_data(Blob([23])), "equal counts"),
        (lambda blob: setattr(blob, "diff", torch.zeros(3)), "Reshape first"),
        (lambda blob: blob.from_proto(Blob([4]).to_proto(), reshape=False), "Reshape first"),
        (lambda blob: blob.from_proto(schema.BlobProto(shape={"dim": [2]})), "holds 0 values"),
        (lambda _: Blob([1] * 5).legacy_shape(), "over 4 axes"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(blob, misuse, phrase):
    with refused(phrase):
        misuse(blob)
    np.testing.assert_array_equal(blob.data_view(), VALUES)


def test_sums_scaling_and_update(blob):
    assert (blob.asum_data(), blob.asum_diff()) == (abs(VALUES).sum(), abs(2 * VALUES).sum())
    assert (blob.sumsq_data(), blob.sumsq_diff()) == ((VALUES**2).sum(), (4 * VALUES**2).sum())
    blob.scale_data(3)
    blob.scale_diff(0.25)
    blob.update()
    np.testing.assert_array_equal(blob.data_view(), 2.5 * VALUES)


def test_copies_are_independent_and_shares_are_not(blob):
    copy, sharer = Blob(), Blob([24])
    copy.copy_from(blob, reshape=True)
    assert not copy.asum_diff()
    copy.copy_from(blob, diff=True)
    sharer.share_data(blob)
    sharer.share_diff(blob)
    sharer.data_view()[0], sharer.diff_view()[1] = 100, 200
    assert (blob.data_at(0), blob.diff_at(0, 0, 1)) == (100, 200)
    np.testing.assert_array_equal([copy.data_view(), copy.diff_view()], [VALUES, 2 * VALUES])


def test_protos(blob):
    assert blob.to_proto() == schema.BlobProto(shape={"dim": [2, 3, 4]}, data=VALUES.flat)
    loaded = Blob()
    loaded.from_proto(blob.to_proto(with_diff=True))
    np.testing.assert_array_equal([loaded.data_view(), loaded.diff_view()], [VALUES, 2 * VALUES])
    old = schema.BlobProto(num=1, channels=2, height=3, width=4, double_data=range(24))
    assert blob.shape_equals(old)
    assert blob.shape_equals(blob.to_proto())
    assert not Blob([2, 3, 4, 1]).shape_equals(old)
    assert not Blob([1]).shape_equals(Blob().to_proto())
    blob.from_proto(old, reshape=False)
    assert (blob.shape, blob.data_at(1, 2, 3)) == ((2, 3, 4), 23)


def test_views_have_caffes_order_whatever_the_layout(device):
    tensor = torch.rand(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    blob = Blob(tensor)
    assert blob.data_at(1, 1, 2, 3) == tensor[1, 1, 2, 3]
    blob.reshape(7)
    assert blob.data_view().tolist() == tensor.flatten()[:7].tolist()


# float64 cannot be viewed as float32, so it takes the path that a GPU takes.
@given(
    st.lists(st.tuples(st.sampled_from(["edit", "write", "double", "reshape"]), st.integers(0, 6)))
)
def test_any_history_matches_a_plain_array(steps):
    blob, model = Blob([3]), np.zeros(3)
    for number, (step, size) in enumerate(steps, 1):
        if step == "edit":
            blob.data_view()[size:] = model[size:] = number
        elif step == "reshape":
            model = model[:size]
            blob.reshape(len(model))
        else:
            model = np.arange(size) + 0.5 * number
            blob.data = torch.tensor(model, dtype=torch.double if step == "double" else torch.float)
        assert blob.data.tolist() == model.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_layers_blobs_are_its_tensors(device, dtype):
    net = build(input_layer({"x": (1, 2, 3, 3)}) + conv("x", "y", 1))
    weight, bias = net.y.blob(0), net.y.blob(1)
    bias.diff_view()[0] = 10
    net.to(device, dtype)
    held = weight.data_view()
    bias.data_view()[0] = 1
    held[...] = 2
    net(np.ones((1, 2, 3, 3)))["y"].sum().backward()
    assert net(np.ones((1, 2, 3, 3)))["y"].item() == 37
    assert bias.diff_view().tolist() == [11]
    weight.diff_view()[0, 0] = 3
    net.update()
    assert net.y.weight.sum().item() == 9 * (2 - 3) + 9 * (2 - 1)
    net.clear_param_diffs()
    assert not weight.diff_view().any()
