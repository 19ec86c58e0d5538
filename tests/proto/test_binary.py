"""Our wire code against the protobuf library."""

import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from caffe_on_torch import CaffeError
from caffe_on_torch.proto import binary, schema, snapshots, wire
from caffe_on_torch.proto.stored import SavedLayer, SolverState, StoredBlob
from tests.helpers import refused

one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4)
BLOBS = st.lists(
    arrays.arrays(np.float32, SHAPES, elements=st.floats(width=32, allow_nan=False)), max_size=3
)


def blob_proto(array):
    blob = schema.BlobProto(data=array.ravel().tolist())
    if array.ndim:
        blob.shape.dim.extend(array.shape)
    return blob


@one_folder
@given(st.text(), BLOBS)
def test_weights_have_protobufs_bytes_and_read_back(name, blobs):
    spec = schema.LayerParameter(name=name, top=["y"], phase="TEST", relu_param={})
    layer = SavedLayer(spec, [StoredBlob(blob) for blob in blobs], [True] * len(blobs))
    binary.write_weights("weights", "net", [layer])
    expected = schema.NetParameter(name="net", layer=[spec])
    expected.layer[0].blobs.extend(map(blob_proto, blobs))
    assert Path("weights").read_bytes() == expected.SerializeToString()
    (read,) = binary.read_weights("weights")
    assert read.name == name
    assert all(np.array_equal(a.data, b) for a, b in zip(read.blobs, blobs, strict=True))


@one_folder
@given(st.integers(0, 2**31 - 1), BLOBS)
def test_solver_state_has_protobufs_bytes(iteration, blobs):
    binary.write_solver_state("state", SolverState(iteration, "m", list(map(StoredBlob, blobs)), 0))
    history = map(blob_proto, blobs)
    expected = schema.SolverState(iter=iteration, learned_net="m", history=history, current_step=0)
    assert Path("state").read_bytes() == expected.SerializeToString()
    assert binary.read_solver_state("state").iter == iteration


def nvcaffe_blob(code, raw, **fields):
    """raw_data_type is field 10, and raw_data field 12."""
    header = schema.BlobProto(shape={"dim": [3]}, **fields).SerializeToString()
    return memoryview(b"".join([header, bytes([10 * 8, code]), *wire.delimited(12, [raw])]))


@pytest.mark.parametrize(("code", "letter"), [(0, "d"), (1, "f"), (2, "e")])
def test_nvcaffes_raw_values_are_read(code, letter):
    blob = binary.decode_blob(nvcaffe_blob(code, struct.pack(f"<3{letter}", 0.5, -2, 1024)))
    assert blob.data.dtype == np.float32 and blob.data.tolist() == [0.5, -2, 1024]


def test_ordinary_values_come_before_raw_ones():
    assert binary.decode_blob(nvcaffe_blob(1, bytes(12), data=[1, 2, 3])).data.tolist() == [1, 2, 3]


@pytest.mark.parametrize(("code", "phrase"), [(3, "raw_data_type is 3"), (2, "holds 6 values")])
def test_unusable_raw_values_are_refused(code, phrase):
    Path("blob").write_bytes(nvcaffe_blob(code, bytes(12)))
    with refused("blob: ", phrase):
        binary.read_blob("blob")


def test_values_may_be_unpacked_in_pieces_or_double():
    shape = schema.BlobProto(shape={"dim": [3]}).SerializeToString()
    packed = schema.BlobProto(data=[2, 3]).SerializeToString()
    double = schema.BlobProto(double_data=[1, 2, 3]).SerializeToString()
    for values in (b"\x2d" + struct.pack("<f", 1) + packed, double):
        assert binary.decode_blob(memoryview(values + shape)).data.tolist() == [1, 2, 3]


def test_a_forks_message_under_a_reused_number_is_skipped():
    layer = schema.LayerParameter(name="a", blobs=[{"data": [5]}]).SerializeToString()
    layer += b"\xca\x08\x02\xff\xff"  # field 137, which is no EmbedParameter
    Path("weights").write_bytes(b"\xa2\x06" + bytes([len(layer)]) + layer)
    assert binary.read_weights("weights")[0].blobs[0].data == 5


def test_file_past_the_limit_is_refused_unread():
    with Path("huge").open("wb") as file:
        file.truncate(2**31)
    with refused("huge", "larger than 2 GiB"):
        binary.read_weights("huge")


WHOLE = schema.NetParameter(
    layer=[{"name": "a", "blobs": [{"data": [1, 2], "diff": [3, 4], "shape": {"dim": [2, 1]}}]}],
    layers=[
        {
            "layer": {
                "name": "b",
                "blobs": [{"num": 0, "channels": 2**30, "height": 2**30, "width": 2**30}],
            }
        }
    ],
).SerializeToString()


@settings(one_folder, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(WHOLE) - 1), st.integers(0, 255)), max_size=3))
def test_damaged_file_is_read_or_raises_our_error(damage):
    content = bytearray(WHOLE)
    for position, byte in damage:
        content[position] = byte
    Path("file").write_bytes(content)
    for read in (snapshots.read_weights, snapshots.read_solver_state, binary.read_blob):
        try:
            read("file")
        except CaffeError as error:
            assert str(error).startswith("file: ")
