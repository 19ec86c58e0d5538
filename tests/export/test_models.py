"""The deploy form, names, training the source, refusals, and the command."""

import ast
import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import caffe_on_torch as cot
from caffe_on_torch.export import onnx_graph, onnx_images  # noqa: F401
from caffe_on_torch.layers import LAYERS
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.text import format_prototxt
from tests import helpers
from tests.compare import assert_close
from tests.export.cases import export, imported, runner, write_case, write_net
from tests.helpers import conv, data_layer, images, layer, linear, make_lmdb, refused
from tests.parity import input_layer, one_layer
from tests.reference.packing import seeded

X = seeded((3, 3, 6, 7), 0)
INPUT = input_layer({"data": X})
SMALL = INPUT + conv("data", "conv") + layer("ReLU", "conv", "conv") + linear("conv", "ip")
SCORING = layer("SoftmaxWithLoss", "ip label", "loss") + layer("Accuracy", "ip label", "accuracy")
FORMATS = [".onnx", ".py", ".pt2"]


def folder():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_a_train_net_is_exported_as_its_deploy_form():
    make_lmdb("db", images(4))
    side = linear("conv", "side") + layer(
        "SoftmaxWithLoss", "side label", "aux", "loss_weight: 0.3"
    )
    write_net(data_layer(transform="scale: 0.5") + SMALL.removeprefix(INPUT) + side + SCORING)
    report = export(".onnx")
    assert report.inputs == {"data": ("batch", 3, 6, 7)} and report.outputs == ("prob",)
    assert "scale: 0.5" in str(report) and "'aux', 'loss', 'accuracy'" in str(report)
    Path("deploy").write_text(SMALL + layer("Softmax", "ip", "prob"))
    assert_close(runner("out.onnx")({"data": X}), cot.load("deploy", "net.caffemodel")(X))
    assert export(".py", outputs=["side", "conv"]).outputs == ("side", "conv")


def test_the_data_need_not_be_there():
    write_net(SMALL)
    Path("net.prototxt").write_text(data_layer() + SMALL.removeprefix(INPUT) + SCORING)
    with refused("net.prototxt:1", "shape of 'data' is unknown", "--input_shape", "db"):
        export(".onnx")
    assert export(".onnx", input_shapes={"data": (1, 3, 6, 7)}).outputs == ("prob",)
    write_net(INPUT + conv("data", "ip"))
    cropped = data_layer(transform="crop_size: 5") + conv("data", "ip")
    Path("net.prototxt").write_text(cropped + layer("EuclideanLoss", "ip label", "loss"))
    report = export(".onnx")
    assert (report.inputs["data"], report.outputs) == (("batch", 3, "height", "width"), ("ip",))


NAMES = [
    "a\"b'\\",
    "x/y.z",
    "one\ntwo\r",
    "class",
    "training",
    "self",
    "F",
    "__x",
    "1",
    "层",
    "x_y_z",
]
NAMES += ['"""\nraise SystemExit #', "{inputs}", "forward"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_names_stay_text(suffix):
    net = schema.NetParameter(name=NAMES[-3])
    net.layer.add(type="Input", top=NAMES[:1], input_param={"shape": [{"dim": [2, 3]}]})
    for bottom, name in pairwise(NAMES):
        net.layer.add(name=name, type="Scale", bottom=[bottom], top=[name])
    net.layer.add(name=NAMES[1], type="TanH", bottom=NAMES[2:3], top=["import\n'"])
    source, x = write_net(format_prototxt(net)), seeded((4, 3), 0)
    assert_close(runner(export(suffix).files[0])({NAMES[0]: x}), source(x))
    if suffix == ".py":
        assert not any(isinstance(x, ast.Raise) for x in ast.walk(ast.parse(folder()["out.py"])))
    if suffix == ".onnx":
        assert {node.name for node in onnx.load("out.onnx").graph.node} >= set(NAMES[1:])


def test_source_has_an_attribute_and_a_line_for_each_layer():
    write_net(SMALL + layer("Dropout", "ip", "ip", name="drop"))
    export(".py")
    lines = [line.strip() for line in Path("out.py").read_text().splitlines()]
    assert {"self.conv = nn.Conv2d(3, 4, 3)", "self.drop = nn.Dropout(0.5)"} <= set(lines)
    assert lines[lines.index("def forward(self, data):") + 1 :][:5] == [
        "conv = self.conv(data)",
        "conv = self.relu_conv(conv)",
        "ip = self.ip(conv.flatten(1))",
        "ip = self.drop(ip)",
        "return {'ip': ip}",
    ]


def test_source_has_our_gradients_sharing_and_frozen_blobs():
    shared = 'param { name: "w" } param { lr_mult: 0 }'
    net = write_net(
        INPUT
        + conv("data", "a", 3, options=shared)
        + layer("BatchNorm", "a", "a")
        + layer("Scale", "a", "a", "scale_param { bias_term: true }")
        + conv("a", "b", 3, options=shared)
    )
    export(".py")
    source = imported().load().train()
    for module in source, net.train():
        module(torch.from_numpy(X))["b"].square().sum().backward()
    assert source.a.weight is source.b.weight and not source.a.bias.requires_grad
    assert_close([x.grad for x in source.parameters()], [x.grad for x in net.parameters()])


def test_a_layer_that_differs_in_training_keeps_both_ways():
    write_case("Dropout, unscaled")
    export(".py")
    net, x = imported().load(), torch.ones(1, 4, 6, 6)
    assert net(x)["y0"].unique().tolist() == [0.5]
    assert net.train()(x)["y0"].unique().tolist() == [0, 1]


@pytest.mark.parametrize("suffix", FORMATS)
def test_writing_in_place_shows_in_an_alias(suffix):
    aliases = layer("TanH", "data", "a") + layer("Split", "a", "b c") + layer("Flatten", "b", "d")
    net = write_net(INPUT + aliases + layer("ReLU", "d", "d"))
    assert net(X)["c"].min() == 0
    assert_close(runner(export(suffix).files[0])({"data": X}), net(X))


def test_a_net_whose_layer_needs_a_fixed_size_says_so():
    write_case("SPP")
    report = export(".onnx")
    assert report.inputs == {"x0": ("batch", 4, 6, 6)} and "(SPP)" in report.notes[0]


@pytest.fixture
def own_layer(monkeypatch):
    def add(forward):
        kind = type("Own", (cot.Layer,), {"forward": lambda self, x: forward(x)})
        monkeypatch.setitem(LAYERS._entries, "Own", kind)
        return write_net(SMALL + layer("Own", "ip", "mine"))

    return add


@pytest.mark.parametrize("suffix", [".onnx", ".py"])
def test_your_own_layer_is_exported_from_its_forward(suffix, own_layer):
    net = own_layer(lambda x: -((x - (1 - x)) ** 2) / (2 + torch.cos(x)) * torch.arange(3))
    assert_close(runner(export(suffix).files[0])({"data": X}), net(X))


@pytest.mark.parametrize(
    ("forward", "phrase"),
    [
        (lambda x: x * x.sum().item(), "reads a tensor's values"),
        (lambda x: x.erfinv(), "erfinv"),
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: x * (2 if x.is_cpu else 3), "differs from it by"),
    ],
)
def test_a_refusal_names_the_layer_and_touches_no_file(forward, phrase, own_layer):
    own_layer(forward)
    Path("out.onnx").write_text("an earlier export")
    before = folder()
    with refused("layer 'mine' (Own)", phrase):
        export(".onnx")
    assert folder() == before


@pytest.mark.parametrize(
    ("body", "bottoms", "tops", "phrase"),
    [
        ('"Dropout" dropout_param { sample_weights_test: true }', [X], 1, "random"),
        ('"BN" bn_param { bn_mode: LEARN }', [X], 3, "further tops"),
        ('"Deconvolution" convolution_param { num_output: 1 kernel_size: 1 }', [(1,) * 6], 1, ""),
        (
            '"DetectionOutput" detection_output_param { num_classes: 2 '
            "nms_param { nms_threshold: 0.7 eta: 0.9 } }",
            [(1, 8), (1, 4), (1, 2, 8)],
            1,
            "eta",
        ),
    ],
)
def test_options_without_an_exported_form_are_refused(body, bottoms, tops, phrase):
    write_net(one_layer(f"type: {body}", bottoms, tops)[0])
    with refused("layer 'tested'", phrase):
        export(".onnx")


def test_weights_that_one_onnx_file_cannot_hold_are_refused(monkeypatch):
    size = sum(4 * blob.numel() for blob in write_net(SMALL).parameters())
    monkeypatch.setattr(onnx_graph, "_MOST_WEIGHT_BYTES", size - 1)
    with refused(f"weights take {size} bytes", "2 GiB", ".pt2"):
        export(".onnx")
    assert sorted(folder()) == ["net.caffemodel", "net.prototxt"]
    monkeypatch.setattr(onnx_graph, "_MOST_WEIGHT_BYTES", size)
    assert export(".onnx").outputs == ("ip",)


def test_a_net_that_ends_in_hdf5_output_gives_what_it_would_store():
    write_net(SMALL)
    store = layer("HDF5Output", "ip data", "", 'hdf5_output_param { file_name: "stored.h5" }')
    Path("net.prototxt").write_text(SMALL + store)
    assert export(".onnx").outputs == ("ip",) and not Path("stored.h5").exists()


def test_an_output_named_like_an_input_is_renamed_in_onnx():
    write_net(INPUT + layer("AbsVal", "data", "data"))
    assert "number after its name" in export(".onnx").notes[0]
    assert_close(runner("out.onnx")({"data": X}), {"data_2": abs(X)})


def test_a_python_layer_is_refused_unless_the_outputs_come_before_it(monkeypatch):
    Path("mine.py").write_text("import caffe\nclass Same(caffe.Layer): pass")
    monkeypatch.syspath_prepend(".")
    write_net(SMALL)
    options = 'python_param { module: "mine" layer: "Same" }'
    Path("net.prototxt").write_text(SMALL + layer("Python", "ip", "y", options))
    with refused("layer 'y' (Python)", "NumPy"):
        export(".py")
    assert not list(Path().glob("*out*")) and not list(Path().glob(".*partial"))
    assert export(".py", outputs="ip").outputs == ("ip",)


def test_a_flipped_tie_is_told_from_a_wrong_export(monkeypatch):
    write_net(
        INPUT
        + layer("TanH", "data", "a")
        + layer("Power", "a", "b", "power_param { scale: 1e-9 shift: 0.5 }")
        + layer("Threshold", "b", "y", "threshold_param { threshold: 0.5 }")
    )
    add = onnx_graph.CONVERTERS["add"]  # a runtime that rounds the other way
    monkeypatch.setitem(onnx_graph.CONVERTERS, "add", lambda g, a, b: add(g, a, b + 1e-7))
    report = export(".onnx")
    assert "near-ties" in report.notes[0] and report.error < 1e-5


def test_layers_without_weights_are_an_error_unless_not_strict():
    write_net(SMALL)
    Path("net.prototxt").write_text(SMALL + linear("ip", "new"))
    with refused("no weights for 'new'"):
        export(".onnx")
    with refused("'conv' needs weights", "--nostrict"):
        cot.export_model("net.prototxt", None, "out.onnx")
    assert not Path("out.onnx").exists()
    assert export(".onnx", strict=False).error < 1e-5
    for suffix in ".onnx", ".npz":
        assert (
            "Untrained, as no weights were given for them: 'new'."
            in export(suffix, strict=False).notes
        )


def test_source_does_not_replace_weights_that_are_not_its_own():
    write_net(SMALL)
    export(".safetensors")
    before = folder()
    with refused("out.safetensors", "not from a .py export"):
        export(".py")
    assert folder() == before
    os.remove("out.safetensors")
    assert export(".py") == export(".py")


def test_source_does_not_replace_a_script_and_weights_do_not_replace_its_own():
    write_net(SMALL)
    Path("out.py").write_text("print('a training script')")
    before = folder()
    with refused("out.py", "not from a .py export"):
        export(".py")
    assert folder() == before
    Path("out.py").write_text("")  # as mktemp leaves it
    export(".py")
    before = folder()
    with refused("out.safetensors", "out.py loads its weights from this file"):
        export(".safetensors")
    assert folder() == before


def test_a_program_that_a_map_of_one_pixel_fixes_says_how_to_open_it():
    write_net(input_layer({"data": (1, 3, 3, 3)}) + conv("data", "a") + layer("Softmax", "a", "b"))
    report = export(".pt2")
    assert report.inputs["data"] == ("batch", 3, 3, 3) and "larger --input_shape" in report.notes[0]
    report = export(".pt2", input_shapes={"data": (1, 3, 9, 9)})
    assert report.inputs["data"] == ("batch", 3, "height", "width")


def test_bad_output_names():
    write_net(SMALL)
    for name, phrase in {
        "out.onx": "Did you mean '.onnx'",
        "net.caffemodel": "the file being read",
        "missing/out.onnx": "cannot be written",
    }.items():
        with refused(name, phrase):
            cot.export_model("net.prototxt", "net.caffemodel", name)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_the_command_prints_the_error_and_nothing_else(suffix):
    write_net(SMALL)
    files = ("-model", "net.prototxt", "--weights=net.caffemodel", "--output", f"out{suffix}")
    done = helpers.cot("export", *files, "--input_shape", "data=2,3,6,7", "--nostrict")
    assert (done.returncode, done.stderr) == (0, "")
    *lines, last = done.stdout.splitlines()
    assert lines == [f"Wrote out{suffix}", "Input 'data': [batch, 3, 6, 7]", "Outputs: 'ip'"]
    assert np.float32(last.split("relative error ")[1]) < 1e-5
