"""Weights alone, between formats."""

import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import caffe_on_torch as cot
from caffe_on_torch.proto import binary, schema
from caffe_on_torch.proto.stored import SavedLayer, StoredBlob
from tests.compare import assert_close
from tests.export.cases import write_net
from tests.helpers import conv, layer, linear, refused
from tests.parity import input_layer
from tests.reference.packing import seeded

X = seeded((2, 3, 5, 5), 0)
INPUT = input_layer({"data": X})
NET = INPUT + conv("data", "a/b") + layer("PReLU", "a/b", "file") + linear("file", "ip")


@pytest.mark.parametrize(("name", "read"), [("w.npz", np.load), ("w.safetensors", load_file)])
def test_arrays_need_no_prototxt(name, read):
    shared_slope = "prelu_param { channel_shared: true }"
    net = write_net(NET + layer("PReLU", "ip", "y", shared_slope, name="ip"))
    cot.export_model(None, "net.caffemodel", name)
    keys = ["a/b.0", "a/b.1", "file.0", "ip.0", "ip.1", "ip_2.0"]
    assert sorted(read(name)) == keys
    assert_close([read(name)[key] for key in keys], list(net.parameters()), 0)


def test_caffes_two_formats_go_either_way_without_torch(live_caffe):
    net = write_net(NET)
    code = """
import sys, caffe_on_torch as cot
cot.export_model(None, "net.caffemodel", "w.caffemodel.h5")
cot.export_model(None, "w.caffemodel.h5", "w.caffemodel")
cot.export_model(None, "w.caffemodel", "w.safetensors")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_close(cot.load("net.prototxt", "w.caffemodel")(X), net(X), 0)
    write_net(plain := NET.replace("a/b", "conv"))  # Caffe's HDF5 reader skips names with slashes
    for source, target in ("net.caffemodel", "w.h5"), ("w.h5", "w.caffemodel"):
        path = str(cot.export_model(None, source, target).files[0].resolve())
        theirs = live_caffe("forks.forward", prototxt=plain, path=path, inputs={"data": X})
        assert_close(net(X), theirs)


def test_old_four_axis_blobs_need_the_prototxt_to_become_hdf5():
    write_net(INPUT + linear("data", "ip"))
    weight, bias = seeded((1, 1, 3, 75), 1), seeded((1, 1, 1, 3), 2)
    blobs = [StoredBlob(x, legacy=True) for x in (weight, bias)]
    layers = [SavedLayer(schema.LayerParameter(name=x), blobs, [True] * 2) for x in ("ip", "other")]
    binary.write_weights("old", "", layers[:1])
    with refused("old", "layer 'ip'", "needs the prototxt"):
        cot.export_model(None, "old", "w.h5")
    cot.export_model("net.prototxt", "old", "w.h5")
    assert_close(cot.read_weights("w.h5"), {"ip": [weight[0, 0], bias[0, 0, 0]]}, 0)
    binary.write_weights("old", "", layers)
    cot.export_model("net.prototxt", "old", "w.npz")
    assert np.load("w.npz")["other.0"].shape == weight.shape  # kept, though the net lacks it


def test_borrowed_blobs_are_restored_from_the_prototxt():
    shared = 'param { name: "w" }'
    net = write_net(
        INPUT + conv("data", "a", 3, options=shared) + conv("a", "b", 3, options=shared)
    )
    net.save("w.h5")
    with refused("layer 'b'", "borrows"):
        cot.export_model(None, "w.h5", "w.caffemodel")
    cot.export_model("net.prototxt", "w.h5", "w.caffemodel")
    assert_close(cot.read_weights("w.caffemodel"), cot.read_weights("net.caffemodel"), 0)


def test_the_prototxt_also_gives_the_shapes_of_a_side_branch():
    heads = {"main": "", "side": "loss_weight: 0.3"}
    net = write_net(
        input_layer({"data": X, "label": (2,)})
        + "".join(
            linear("data", name) + layer("SoftmaxWithLoss", f"{name} label", f"{name}_loss", weight)
            for name, weight in heads.items()
        )
    )
    expected = {x.spec.name: [b.detach() for b in x.blobs] for x in net.layers if x.blobs}
    old = [
        SavedLayer(
            schema.LayerParameter(name=name),
            [StoredBlob(np.array(blob.numpy(), ndmin=4), legacy=True) for blob in blobs],
            [True] * 2,
        )
        for name, blobs in expected.items()
    ]
    binary.write_weights("old", "", old)
    cot.export_model("net.prototxt", "old", "w.h5")
    assert_close(cot.read_weights("w.h5"), expected, 0)


def test_outputs_do_not_pass_for_a_choice_of_weights():
    write_net(NET)
    with refused("w.npz", "always gets every layer"):
        cot.export_model(None, "net.caffemodel", "w.npz", outputs=["file"])
