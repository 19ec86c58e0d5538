"""`cot inspect` and `cot draw`, on nets and solvers."""

import json
import sys
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import pytest
from caffe_on_torch.cli import tables
from google.protobuf import text_format

from caffe import draw
from caffe.proto import caffe_pb2
from caffe_on_torch import CaffeError, NetBuilder
from caffe_on_torch.inspection import inspect
from caffe_on_torch.proto import binary
from caffe_on_torch.proto.stored import StoredBlob
from tests.helpers import conv, data_layer, images, layer, linear, make_lmdb, refused
from tests.project import NET, write_project
from tests.viewing.names import AWKWARD, written


def source(tops, *shapes):
    dims = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes)
    return layer("Input", "", tops, f"input_param {{ {dims} }}")


def described(prototxt, **options):
    Path("net").write_text(prototxt)
    report = inspect("net", **options)
    return report, {row["name"]: row for row in report["layers"]}


MIXED = (
    source("x cont", (2, 4, 9, 11), (2, 5))
    + conv("x", "grouped", 64, "kernel_h: 3 kernel_w: 5 stride: 2 group: 2")
    + layer("BatchNorm", "grouped", "grouped")
    + layer("Deconvolution", "grouped", "up", "convolution_param { num_output: 5 kernel_size: 2 }")
    + layer("Flatten", "up", "flat", "flatten_param { axis: 2 }")
    + layer("LSTM", "flat cont", "lstm", "recurrent_param { num_output: 7 }")
    + layer("InnerProduct", "lstm", "each", "inner_product_param { num_output: 200 axis: 2 }")
)
V1 = """input: "x" input_dim: 1 input_dim: 3 input_dim: 8 input_dim: 9
layers { name: "c" type: CONVOLUTION bottom: "x" top: "c" convolution_param { num_output: 2
kernel_size: 3 } }"""
V0 = """input: "x" input_dim: 1 input_dim: 3 input_dim: 8 input_dim: 9
layers { layer { name: "pad" type: "padding" pad: 2 } bottom: "x" top: "padded" }
layers { layer { name: "c" type: "conv" num_output: 2 kernelsize: 3 } bottom: "padded" top: "c" }"""


@pytest.mark.parametrize("prototxt", [MIXED, V1, V0], ids=["today's", "V1", "V0"])
def test_shapes_and_parameters_are_caffes(prototxt, caffe):
    theirs = caffe("viewing.sizes", prototxt=prototxt, phase="TEST")
    report, rows = described(prototxt)
    shapes = {
        t: list(s) for r in rows.values() for t, s in zip(r["tops"], r["shapes"], strict=True)
    }
    assert shapes == theirs["shapes"]
    assert {name: row["parameters"] for name, row in rows.items()} == theirs["parameters"]
    assert report["complete"] and not report["problems"]


def test_flops_and_memory_follow_their_formulas():
    report, rows = described(MIXED)
    multiply_adds = {
        "grouped": (2 * 64 * 4 * 4) * (2 * 3 * 5),
        "up": (2 * 64 * 4 * 4) * (5 * 2 * 2),
        "lstm": (2 * 5) * (4 * 7) * (25 + 7),
        "each": (2 * 5) * 7 * 200,
    }
    assert {name: row["flops"] / 2 for name, row in rows.items() if row["flops"]} == multiply_adds
    values = 2 * 4 * 9 * 11 + 2 * 5 + 2 * 64 * 4 * 4 + 2 * 5 * 5 * 5 + 2 * 5 * 7 + 2 * 5 * 200
    assert report["top_bytes"] == 4 * values


def test_shared_blobs_count_once_and_phases_can_be_chosen():
    write_project()
    test, train = (inspect("net.prototxt", phase=phase) for phase in (None, "TRAIN"))
    assert [report["layers"][0]["shapes"][0] for report in (test, train)] == [
        (5, 3, 6, 7),
        (4, 3, 6, 7),
    ]
    assert [row["parameters"] for row in test["layers"] if row["name"] in ("b", "scores")] == [
        12,
        3,
    ]
    only_train = data_layer(options="include { phase: TRAIN }") + linear("data", "y")
    assert described(only_train)[0]["phase"] == "TRAIN"


def test_large_weights_are_not_made():
    wide = source("x", (1, 40_000)) + linear("x", "a", 50_000) + linear("a", "b", 40_000)
    described(V1)  # imports are not counted
    tracemalloc.start()
    report, _ = described(wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (report["parameters"], report["problems"]) == (4_000_090_000, [])
    assert peak < 10**7


def test_without_its_database_a_net_shows_only_what_does_not_depend_on_it():
    prototxt = (
        data_layer() + conv("data", "a") + conv("a", "b") + linear("b", "c") + linear("c", "d")
    )
    report, rows = described(prototxt)
    assert [rows[name]["parameters"] for name in "abcd"] == [None, 4 * 4 * 9 + 4, None, 12]
    assert (rows["b"]["shapes"], rows["c"]["shapes"]) == ([(4, 4, None, None)], [(4, 3)])
    assert not report["complete"] and "no database folder 'db'" in report["problems"][0]
    assert "parameters:    at least 160" in tables.lines(report)
    given = described(prototxt, shapes={"data": (4, 3, 6, 7)})[0]
    make_lmdb("db", images(4))
    assert given["layers"] == described(prototxt)[0]["layers"]
    with refused("no blob 'dta'", "'data'"):
        described(prototxt, shapes={"dta": (1,)})


def test_a_crop_and_means_give_the_shape_of_absent_data():
    transform = "crop_size: 8 mean_value: [1, 2, 3]"
    report, rows = described(data_layer(transform=transform) + linear("data", "y"))
    assert rows["data"]["shapes"] == [(4, 3, 8, 8), (4,)] and report["complete"]
    binary.write_blob("mean", StoredBlob(images(1).astype("f4"), legacy=True))
    rows = described(data_layer(transform='mean_file: "mean"'))[1]
    assert rows["data"]["shapes"][0] == (4, 3, 6, 7)


def test_sizes_past_all_limits_after_an_unknown_layer_are_unknown():
    vast = conv("x", "y", 2**31, "kernel_size: 1000000")
    assert described(layer("Mine", "", "x") + vast)[1]["y"]["parameters"] is None


def test_python_layers_are_never_imported(monkeypatch, run):
    Path("trap.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    python = layer("Python", "x", "y", 'python_param { module: "trap" layer: "Trap" }')
    report, rows = described(source("x", (1, 2)) + python + linear("y", "a") + linear("a", "b"))
    run("draw", "net", "net.raw")
    assert not Path("imported").exists() and "trap" not in sys.modules
    assert (rows["y"]["shapes"], rows["b"]["parameters"]) == ([None], 12)
    assert "trap.Trap was not imported" in report["notes"][0]


@pytest.mark.parametrize(
    ("middle", "phrase"),
    [
        (layer("Yolov3", "x", "y", "yolov3_param { side: 1 }"), "net:2: unknown layer type"),
        (layer("Pooling", "x", "y", "pooling_param { depth: 2 }"), "has no field 'depth'"),
        (layer("Pooling", "x", "y", "pooling_param { pool: SUM }"), "SUM is not one of MAX"),
        (conv("x", "y", geometry="kernel_size: 30"), "net:2: layer 'y' (Convolution): the bottom"),
        (layer("ReLU", "typo", "y"), "no earlier layer has the top 'typo'"),
        (layer("ReLU", "x", "y") + layer("TanH", "x", "y"), "multiple sources"),
        (layer("ReLU", "x", "y", "loss_weight: [1, 2]"), "2 values of loss_weight"),
        (linear("x", "y", 5000).replace("xavier", "zavier"), "unknown filler type"),
    ],
)
def test_what_cannot_run_is_named_and_the_rest_is_still_described(middle, phrase):
    report, rows = described(
        source("x", (1, 3, 8, 8)) + middle + linear("y", "a") + linear("a", "b")
    )
    assert len(report["problems"]) == 1 and phrase in report["problems"][0]
    assert rows["b"]["parameters"] == 12
    with pytest.raises(CaffeError):
        NetBuilder("net").build()


def test_an_old_net_keeps_the_names_of_its_forks_types():
    report, rows = described(V1.replace("CONVOLUTION", "CONVOLUTION3D").replace("\n", "\r\n"))
    assert (rows["c"]["type"], rows["c"]["shapes"]) == ("CONVOLUTION3D", [None])
    assert "facebookarchive/C3D" in report["problems"][0]


def test_a_solver_shows_its_settings_and_its_train_net(run):
    write_project(type='"Adam"', test_iter=[1, 2])
    report = json.loads(run("inspect", "solver.prototxt", "--json").out)
    assert (report["kind"], report["type"], report["net"]["phase"]) == ("solver", "Adam", "TRAIN")
    assert [x["value"] for x in report["settings"] if x["field"] == "test_iter"] == ["1", "2"]
    write_project(net=None, net_param=f"{{ {NET} }}", lr_policy='"steep"', larc="true")
    report = inspect("solver.prototxt")
    assert report["net"]["complete"] and len(report["problems"]) == 2
    write_project(net='"absent"')
    assert "absent: cannot be read" in run("inspect", "solver.prototxt").out


def drawn(run, *options):
    run("draw", "net", "net.svg", *options)
    return [text.text for text in ElementTree.parse("net.svg").iterfind(".//{*}text")]


def test_a_solver_is_not_drawn_as_an_empty_net(run):
    write_project()
    assert "this is a solver" in run("draw", "solver.prototxt", "net.svg", status=1).err


def test_a_drawing_folds_in_place_layers_and_shows_shapes(run):
    write_project()
    Path("net").write_text(NET)
    text = drawn(run)
    assert {"Convolution 3x3 + BatchNorm", "+ Scale", "5x4x4x5", "AVE Pooling 2x2 /2"} <= set(text)
    assert "Accuracy" in text and "Accuracy" not in drawn(run, "-phase", "TRAIN")
    assert "2x4x7x7" in drawn(run, "-shape", "data=2,3,9,9")
    assert drawn(run, "--input-shape=data=2x3x9x9") == drawn(run, "-shape", "data=2,3,9,9")
    assert "(BatchNorm)" in drawn(run, "--blobs", "--rankdir", "LR")
    assert "end the name with a format" in run("draw", "net", "picture", status=1).err


@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text_in_tables_and_drawings(name, run):
    text = written(name)
    Path("net").write_text(f'name: "{text}"' + source("x", (1, 2)) + layer(text, "x", text))
    printed = run("inspect", "net").out
    assert printed.splitlines()[2].count(AWKWARD[name]) == 3
    assert printed.replace("\n", "").isprintable()
    assert json.loads(run("inspect", "net", "-json").out)["layers"][1]["name"] == name
    shown = name.split("\n")[0] if "\n" in name else AWKWARD[name]
    assert drawn(run).count(shown) == 3


LAYERS = [
    'type: "Convolution" convolution_param { num_output: 5 kernel_size: 3 stride: 2 pad: 1 }',
    'type: "Deconvolution" convolution_param { num_output: 6 kernel_size: 4 }',
    'type: "Pooling" pooling_param { pool: AVE kernel_size: 3 stride: 2 }',
    'type: "InnerProduct" inner_product_param { num_output: 7 }',
    'type: "Data" data_param { batch_size: 4 }',
    'type: "ReLU"',
]


def test_label_helpers_are_pycaffes(caffe):
    layers = [f'name: "a/b" {body}' for body in LAYERS]
    specs = [text_format.Parse(body, caffe_pb2.LayerParameter()) for body in layers]
    assert caffe("viewing.labels", layers=layers) == {
        "pooling": [list(item) for item in sorted(draw.get_pooling_types_dict().items())],
        "blob style": draw.BLOB_STYLE,
        "colours": [draw.choose_color_by_layertype(spec.type) for spec in specs],
        "edges": [draw.get_edge_label(spec) for spec in specs],
        "layers": [draw.get_layer_label(x, way) for x in specs for way in ("LR", "TB", "BT", "RL")],
    }


def test_a_label_has_every_size_of_a_window():
    body = 'name: "c" type: "Convolution" convolution_param { kernel_h: 3 kernel_w: 2 }'
    spec = text_format.Parse(body, caffe_pb2.LayerParameter())
    assert "kernel size: 3 x 2" in draw.get_layer_label(spec, "LR")


def test_every_file_of_the_zoo_is_described(zoo):
    others = (".jpg", ".png", ".txt", ".tsv", ".md")
    paths = [path for path in zoo.rglob("*") if path.is_file() and path.suffix not in others]
    assert len(paths) > 200
    for path in paths:
        report = inspect(path)
        assert json.dumps(report, allow_nan=False) and list(tables.lines(report))
        if path.suffix == ".prototxt":
            assert report["kind"] == ("solver" if "lr_policy" in path.read_text() else "net"), path


def test_googlenet_has_caffes_sizes(zoo, live_caffe):
    path = zoo / "BVLC-caffe/models/bvlc_googlenet/deploy.prototxt"
    theirs = live_caffe("viewing.sizes", prototxt=path.read_text(), phase="TEST")
    report = inspect(path)
    assert report["parameters"] == sum(theirs["parameters"].values())
    assert all(list(r["shapes"][0]) == theirs["shapes"][r["tops"][0]] for r in report["layers"])
