"""`cot compare`, on dumps that the docs' script makes under real Caffe."""

import json
from pathlib import Path

import numpy as np
import pytest

from caffe_on_torch import load
from tests.helpers import conv, data_layer, layer, linear
from tests.test_docs import ROOT, blocks
from tests.viewing.names import AWKWARD, written

SCRIPT = next(code for _, code in blocks(ROOT / "docs/inspect.md") if "savez" in code)
WEIGHTS = "fashion_iter_600.caffemodel"
SOURCE = layer(
    "Input", "", "data label", "input_param { shape { dim: [2, 3, 6, 7] } shape { dim: 2 } }"
)
BODY = (
    layer("Power", "data", "data", "power_param { shift: -0.5 }")
    + conv("data", "a/1x1")
    + layer("BatchNorm", "a/1x1", "a/1x1", name="bn")
    + layer("ReLU", "a/1x1", "a/1x1", name="relu")
    + linear("a/1x1", "left")
    + linear("a/1x1", "right")
    + layer("Reshape", "right", "view", "reshape_param { shape { dim: [0, -1] } }")
    + layer("Scale", "view", "view", name="through_a_view")
    + layer("Eltwise", "left view", "sum")
    + layer("SoftmaxWithLoss", "sum label", "loss")
)


@pytest.fixture
def blobs(caffe):
    Path("deploy.prototxt").write_text(SOURCE + BODY)
    answer = caffe("viewing.dump", prototxt=SOURCE + BODY, script=SCRIPT, weights=WEIGHTS)
    Path(WEIGHTS).write_bytes(answer["weights"])
    return {name: np.array(array) for name, array in answer["blobs"].items()}


@pytest.fixture
def compare(run, device):
    def compare(blobs, *options, status=0, weights=WEIGHTS):
        if blobs is not None:
            np.savez("dump.npz", **blobs)
        gpu = ["-gpu", "0"] if device.type == "cuda" else []
        files = ["dump.npz", "-model", "deploy.prototxt", "-weights", weights]
        out, err = run("compare", *files, *gpu, *options, status=status)
        return err if status == 1 else json.loads(out) if "--json" in options else out

    return compare


def test_caffes_dump_agrees(blobs, compare):
    report = compare(blobs, "--json")
    assert any("_split_" in name for name in blobs)
    assert {row["blob"] for row in report["blobs"]} == {
        *("a/1x1", "left", "right", "view", "sum", "loss")
    }
    assert (report["agrees"], report["not_in_dump"]) == (True, [])
    assert "Every compared blob agrees" in compare(blobs).splitlines()[-1]


@pytest.mark.parametrize(
    ("changed", "left_out", "layers"),
    [
        ("left", [], ["left"]),
        ("bn", [], ["power_data", "a/1x1", "bn", "relu"]),
        ("through_a_view", [], ["right", "view", "through_a_view"]),
        ("left", ["left"], ["left", "sum"]),
    ],
)
def test_the_layer_that_departs_is_named(changed, left_out, layers, blobs, compare):
    net = load("deploy.prototxt", WEIGHTS)
    next(x for x in net.layers if x.spec.name == changed).blobs[0].data.mul_(1.01)
    net.save("changed")
    blobs = {name: array for name, array in blobs.items() if name not in left_out}
    report = compare(blobs, "--json", status=2, weights="changed")
    assert (report["first_layers"], report["not_in_dump"]) == (layers, left_out)
    assert repr(layers[-1]) in compare(blobs, status=2, weights="changed").splitlines()[-1]
    compare(blobs, "--tolerance", "0.5", weights="changed")


def test_the_error_is_relative_to_the_blobs_largest_value(blobs, compare):
    blobs["left"].flat[abs(blobs["left"]).argmin()] += 0.01 * abs(blobs["left"]).max()
    rows = {row["blob"]: row for row in compare(blobs, "--json", status=2)["blobs"]}
    assert rows["left"]["error"] == pytest.approx(0.01, rel=0.02) and rows["sum"]["agrees"]


def test_data_layers_are_fed_from_the_dump_at_its_batch_size(blobs, compare):
    Path("deploy.prototxt").write_text(data_layer("absent", 64) + BODY)
    compare(blobs)
    report = compare({name: blobs[name][:1] for name in ("data", "sum")} | {"loss": 1}, "--json")
    assert "['loss'] cannot be compared" in report["notes"][0]
    assert "It lacks the inputs ['data', 'label']" in compare({"sum": blobs["sum"]}, status=1)


def test_shapes_may_differ_only_by_axes_of_one(blobs, compare):
    compare(blobs | {"sum": blobs["sum"][..., None, None], "loss": blobs["loss"].reshape(1)})
    printed = compare(blobs | {"a/1x1": blobs["a/1x1"].transpose(0, 3, 1, 2)}, status=2)
    assert "the dump has shape [2, 5, 4, 4]" in printed


def test_nans_agree_only_in_the_same_places(blobs, compare):
    blobs["left"][0, 0] = np.nan
    assert "NaN or inf: 0 here, 1 in the dump" in compare(blobs, status=2)
    Path("deploy.prototxt").write_text(SOURCE + layer("Log", "data", "y"))
    data, expected = np.float32([-1, 0, 1]), np.float32([np.nan, -np.inf, 0])
    compare({"data": data, "y": expected}, weights="")
    compare({"data": data, "y": abs(expected)}, weights="", status=2)


@pytest.mark.parametrize("name", [*AWKWARD, "/a/../b.npy"])
def test_names_stay_text(name, compare):
    Path("deploy.prototxt").write_text(SOURCE + layer("AbsVal", "data", written(name)))
    printed = compare({"data": [-1], name: [2], f"{name}!": [0]}, weights="", status=2)
    assert printed.splitlines()[1].count(AWKWARD.get(name, name)) == 2
    assert "The net has no blob" in printed and printed.replace("\n", "").isprintable()


def test_channels_last_is_blamed_on_the_dump_and_missing_weights_are_not(compare):
    Path("deploy.prototxt").write_text(SOURCE + conv("data", "y"))
    load("deploy.prototxt").save(WEIGHTS)
    blobs = {"data": np.zeros((2, 3, 6, 7)), "y": np.zeros((2, 4, 4, 5))}
    error = compare(blobs | {"data": np.zeros((2, 6, 7, 3))}, status=1)
    assert "{'data': [2, 6, 7, 3]} of dump.npz, taken as N, C, H, W" in error
    assert "] absent: cannot be read" in compare(blobs, weights="absent", status=1)


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_bad_input_gets_a_message_and_nothing_is_unpickled(blobs, compare):
    assert "'sum' cannot be read" in compare(blobs | {"sum": np.array([Trap()])}, status=1)
    assert not Path("unpickled").exists()
    assert "it holds <U1" in compare(blobs | {"data": ["a"]}, status=1)
    assert "this net has weights" in compare(blobs, weights="", status=1)
    assert "the tolerance is nan" in compare(blobs, "-tolerance=nan", status=1)
    assert "'data': [2, 3, 2, 7]" in compare(blobs | {"data": blobs["data"][:, :, :2]}, status=1)
    Path("dump.npz").write_bytes(Path("dump.npz").read_bytes()[:-30])
    assert "not a whole .npz" in compare(None, status=1)
