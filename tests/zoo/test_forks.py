"""The whole zoo: its trained models against Caffe or OpenCV 4, and every net and solver."""

import csv
import re
from contextlib import chdir
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import caffe_on_torch as cot
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.text import format_prototxt
from tests.compare import assert_close
from tests.forks.checks import as_ssd_lists_them
from tests.helpers import layer
from tests.reference.packing import seeded
from tests.zoo.test_bvlc import each_in_the_zoo

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def index(zoo):
    with (zoo / "index.tsv").open() as file:
        return {row["path"]: row for row in csv.DictReader(file, delimiter="\t")}


def qr_image():
    """A grey picture with a QR code, and the code's corners as shares of the picture."""
    code = cv2.QRCodeEncoder.create().encode("Caffe on PyTorch")[2:-2, 2:-2]
    picture = np.full((384, 384), 255, np.uint8)
    picture[60:210, 170:320] = cv2.resize(code, (150, 150), interpolation=cv2.INTER_NEAREST)
    return picture[None, None].astype(np.float32) / 255, np.array([170, 60, 320, 210]) / 384


def test_the_qr_detector_finds_a_generated_code(zoo, device):
    folder, (image, corners) = zoo / "WeChatCV-opencv_3rdparty", qr_image()
    net = cot.load(folder / "detect.prototxt", folder / "detect.caffemodel").to(device).freeze()
    _, label, score, *box = net(image)["detection_output"][0, 0, 0].tolist()
    assert label == 1 and score > 0.9
    assert np.abs(box - corners).max() < 0.03
    assert net(np.ones_like(image))["detection_output"][0, 0, 0, 1] == -1


def test_segnet_learns_from_a_list_of_images(zoo, device):
    net = (
        zoo / "alexgkendall-SegNet-Tutorial/Models/bayesian_segnet_basic_train.prototxt"
    ).read_text()
    Path("net").write_text(net.replace("/SegNet/CamVid/", ""))
    Path("train.txt").write_text("image.png labels.png")
    labels = np.uint8(np.indices((24, 32))[1] // 16 * 3)
    cv2.imwrite("labels.png", labels)
    cv2.imwrite("image.png", labels * 80)
    param = schema.SolverParameter(
        net="net", base_lr=0.1, momentum=0.9, lr_policy="fixed", random_seed=0
    )
    (solver := cot.Solver(param, device)).step(1)
    first = solver.loss
    solver.step(25)
    assert solver.loss < first / 2


def deploy_net(zoo, row):
    """The NetParameter for a row of weights, with an input in place of any data layers."""
    if "lenet_image_memory" in row["pairs_with"]:  # BVLC's LeNet, with a fork's data layer
        return NetDefinition.from_file(zoo / "BVLC-caffe/examples/mnist/lenet.prototxt").param
    param = NetDefinition.from_file(zoo / row["pairs_with"]).param
    if row["caffe_1_0"] == "needs-data":
        data = schema.LayerParameter(name="data", type="Input", top=["data"])
        data.input_param.shape.add(dim=[2, 3, 32, 32])
        layers = [x for x in param.layer if x.bottom and "label" not in x.bottom]
        return schema.NetParameter(layer=[data, *layers])
    return param


def in_bvlc_layers(spec, top):
    """Text that computes the same as a layer, for real Caffe. `top` is the top's shape."""
    name, (x, *others) = spec.top[0], spec.bottom or [""]
    match spec.type:
        case "Upsample":
            size, channels = spec.upsample_param.scale, top[1]
            geometry = (
                f"kernel_size: {size} stride: {size} group: {channels} num_output: {channels}"
            )
            options = f"convolution_param {{ {geometry} weight_filler {{ value: 1 }} }}"
            return layer("Deconvolution", x, name, options, name=f"{name}/new")
        case "Axpy":
            return (
                layer("Flatten", x, f"{name}/a")
                + layer("Scale", f"{others[0]} {name}/a", f"{name}/ax", "scale_param { axis: 0 }")
                + layer("Eltwise", f"{name}/ax {others[1]}", name)
            )
        case "CropCenter":
            like = f"dummy_data_param {{ shape {{ dim: {list(top)} }} }}"
            offsets = f"crop_param {{ axis: 0 offset: {list(spec.crop_center_param.crop_size)} }}"
            return layer("DummyData", "", f"{name}/like", like) + layer(
                "Crop", f"{x} {name}/like", name, offsets
            )
    return f"layer {{ {format_prototxt(spec).replace('DepthwiseConvolution', 'Convolution')} }}"


@each_in_the_zoo(lambda row: row["kind"] == "weights")
def test_trained_models_match(path, zoo, index, live_caffe, live_opencv, device):
    row, param = index[path], deploy_net(zoo, index[path])
    detectors = [spec for spec in param.layer if spec.type == "DetectionOutput"]
    for spec in detectors:  # so that any picture gives several boxes
        spec.detection_output_param.confidence_threshold = 1e-5
    net = cot.load(param, zoo / path).to(device)
    inputs = {name: seeded(shape, 0, 0, 1) for name, shape in net.input_shapes.items()}
    if path.endswith("/detect.caffemodel"):
        inputs["data"] = qr_image()[0]
    if row["needs"] and row["opencv_4"] == "loads":
        for spec in param.layer:  # OpenCV would keep fractions of a pixel
            for sizes in spec.prior_box_param.min_size, spec.prior_box_param.max_size:
                for position, size in enumerate(sizes):
                    sizes[position] = int(size)
        layers = [[x.name for x in param.layer if name in x.top][-1] for name in net.output_names]
        arguments = {"prototxt": format_prototxt(param), "weights": (zoo / path).read_bytes()}
        tops = live_opencv("opencv.forward", inputs=inputs, layers=layers, **arguments)
        theirs = dict(zip(net.output_names, tops, strict=True))
    else:
        shapes = {value.name: value.shape for value in net.graph.values}
        prototxt = "".join(in_bvlc_layers(spec, shapes[spec.top[0]]) for spec in param.layer)
        theirs = live_caffe("forks.forward", prototxt=prototxt, path=str(zoo / path), inputs=inputs)
    for spec in detectors:
        theirs[spec.top[0]] = as_ssd_lists_them(theirs[spec.top[0]])
        assert theirs[spec.top[0]].shape[2] > 1
    for ours in net(**inputs), net.freeze()(**inputs):
        assert_close(ours, theirs, TOLERANCE)


def run_forward(path):
    """Run a deploy net once, on zeros. One image will do, unless a sequence is expected."""
    net = cot.load(path)
    for source in (x for x in net.layers if x.spec.type == "MemoryData"):
        source.set_arrays(*map(np.zeros, source.shapes))
    shapes = net.input_shapes
    if not any(x.spec.type == "LSTM" for x in net.layers):
        shapes = {name: (1, *shape[1:]) for name, shape in shapes.items()}
    with torch.no_grad():
        assert net.evaluate({name: torch.zeros(shape) for name, shape in shapes.items()}).outputs


# What an error must name: a type, a field, a Python module, a file, or a template's placeholder.
NAMES_WHAT_IS_MISSING = re.compile(
    r"unknown layer type '\w+'|has no field '\w+'|device_id takes one value|module '?[\w.]+"
    r"|\S+: cannot be read: No such file|there is no database folder '.+'|integer: cls\dx"
)


def test_every_net_and_solver_runs_or_names_what_is_missing(zoo, index):
    ran, needs_no_module = [], []
    for path, row in index.items():
        if row["kind"] not in ("deploy", "train", "solver"):
            continue
        text = (zoo / path).read_bytes()
        if row["kind"] == "deploy" and not re.search(rb"""["']Python["']""", text):
            needs_no_module.append(path)
        try:
            with chdir(zoo / Path(path).parts[0]):
                if row["kind"] == "deploy":
                    run_forward(zoo / path)
                    ran.append(path)
                elif row["kind"] == "solver":
                    cot.Solver.from_file(zoo / path, "cpu")
                else:
                    phase = "TRAIN" if re.search(rb"phase: *TRAIN", text) else "TEST"
                    cot.load(
                        zoo / path,
                        phase=phase,
                        stages=re.findall(r'stage: "(.*)"', text.decode("latin-1"))[:1],
                    )
        except cot.CaffeError as error:
            assert NAMES_WHAT_IS_MISSING.search(str(error)), f"{path}: {error}"
    print(f"{len(ran)} of {len(needs_no_module)} run; not", set(needs_no_module) - set(ran))
    assert len(set(ran) & set(needs_no_module)) >= 0.9 * len(needs_no_module) > 60
