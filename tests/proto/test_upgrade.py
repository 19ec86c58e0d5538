import re
from pathlib import Path

import pytest

import caffe_on_torch as cot
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.text import format_prototxt, parse_prototxt
from caffe_on_torch.proto.upgrade import upgrade_solver
from tests.compare import assert_close
from tests.helpers import build, conv, linear, refused
from tests.parity import input_layer, seed_weights, weights_of
from tests.training import RULES, caffe_snapshots, our_solver, solver_text

V1 = schema.NetParameter().layers.add().DESCRIPTOR
DIMS = "input: 'x' input_dim: [2, 3, 6, 7]\n"
FILLERS = "weight_filler { type: 'gaussian' std: 0.1 } bias_filler { value: 1 }"
V0_TRANSFORM = "scale: 0.5 meanfile: 'mean' cropsize: 3 mirror: true"
V1_TRANSFORM = "scale: 0.5 mean_file: 'mean' crop_size: 3 mirror: true"


def v0(kind, fields="", bottoms="x", tops="y"):
    wiring = [f"bottom: '{n}'" for n in bottoms.split()] + [f"top: '{n}'" for n in tops.split()]
    return f"layers {{ layer {{ name: '{tops}' type: '{kind}' {fields} }} {' '.join(wiring)} }}\n"


def upgraded(text):
    return format_prototxt(NetDefinition.from_text(text).param)


V0_PLAIN = """accuracy bnll euclidean_loss flatten im2col multinomial_logistic_loss relu sigmoid
    softmax softmax_loss split tanh"""
NETS = {
    "v0_plain_types": DIMS + "".join(map(v0, V0_PLAIN.split())),
    "v0_learning": "name: 'old' force_backward: true "
    + DIMS
    + v0("conv", f"num_output: 4 biasterm: false {FILLERS} pad: 1 kernelsize: 3 group: 2 stride: 2")
    + v0("innerproduct", f"num_output: 4 biasterm: true {FILLERS} blobs_lr: [1, 2] weight_decay: 0")
    + v0("innerproduct", "blobs { num: 1 channels: 1 height: 1 width: 2 data: [1, 2] }"),
    "v0_options": DIMS
    + v0("pool", "pool: AVE kernelsize: 3 stride: 2 pad: 1")
    + v0("pool", "pool: STOCHASTIC")
    + v0("dropout", "dropout_ratio: 0.25")
    + v0("lrn", "local_size: 3 alpha: 0.1 beta: 0.5 k: 2")
    + v0("concat", "concat_dim: 0", "x y", "z")
    + v0("infogain_loss", "source: 'h'")
    + v0("hdf5_output", "hdf5_output_param { file_name: 'out' }"),
    "v0_data": v0("data", f"source: 'db' batchsize: 2 rand_skip: 3 {V0_TRANSFORM}", "")
    + v0("hdf5_data", "source: 'list' batchsize: 2", "")
    + v0("images", "source: 'list' batchsize: 2 rand_skip: 3 shuffle_images: true", "")
    + v0("images", f"new_height: 4 new_width: 5 {V0_TRANSFORM}", "")
    + v0("window_data", f"source: 'w' batchsize: 2 det_fg_threshold: 0.6 {V0_TRANSFORM}", "")
    + v0("window_data", "det_bg_threshold: 0.4 det_fg_fraction: 0.3 det_context_pad: 2", "")
    + v0("window_data", "det_crop_mode: 'square'", ""),
    "v0_padding": DIMS
    + v0("padding", "pad: 2", "x", "padded")
    + v0("conv", "num_output: 2 kernelsize: 3 pad: 7", "padded", "a")
    + v0("pool", "kernelsize: 3", "padded", "b")
    + v0("padding", "pad: 1", "a", "a")
    + v0("conv", "num_output: 2 kernelsize: 3", "a", "c"),
    "v1_types": "".join(f"layers {{ type: {name} }}" for name in V1.enum_types[0].values_by_name),
    "v1_option_blocks": "layers {{ {} }}".format(
        " ".join(f"{name} {{}}" for name in V1.fields_by_name if name.endswith("_param"))
    ),
    "v1_params": """layers { name: 'a' type: INNER_PRODUCT param: 'w' blobs_lr: [1, 2] }
        layers { type: CONVOLUTION blob_share_mode: [STRICT, PERMISSIVE] weight_decay: [0, 1, 2]
                 param: ['', 'b'] blobs { num: 1 channels: 1 height: 1 width: 1 data: 3 } }""",
    "v1_rules": """state { stage: 'a' } debug_info: true
        layers { bottom: ['a', 'b'] top: 'c' type: EUCLIDEAN_LOSS loss_weight: 0.5
                 include { phase: TEST } include { stage: 's' } }
        layers { type: RELU exclude { min_level: 1 } }""",
    "v1_transforms": f"""layers {{ type: DATA data_param {{ source: 'db' {V1_TRANSFORM} }} }}
        layers {{ type: IMAGE_DATA image_data_param {{ {V1_TRANSFORM} }} }}
        layers {{ type: WINDOW_DATA window_data_param {{ {V1_TRANSFORM} }} }}
        layers {{ type: DATA data_param {{ scale: 2 }} transform_param {{ scale: 3 }} }}
        layers {{ type: DATA }}""",
    "v1_without_transforms": "layers { type: DATA }",
    "modern_transforms_stay": f"layer {{ type: 'Data' data_param {{ {V1_TRANSFORM} }} }}",
    "input_dim": DIMS + "input: 'y' input_dim: [1, 2, 3, 4] layer { type: 'ReLU' }",
    "input_shape": "input: ['x', 'y'] input_shape { dim: [2, 3] } input_shape { }",
    "input_shape_beats_input_dim": DIMS + "input_shape { dim: 5 }",
    "spare_input_dims": DIMS + "input_dim: [1, 1]",
    "input_without_a_shape": "input: 'x' layers { type: RELU bottom: 'x' }",
    "batch_norm": """layer { type: 'BatchNorm' param { lr_mult: 1 name: 'm' } param {} param {} }
        layer { type: 'BatchNorm' param { lr_mult: 0 } }""",
}


@pytest.mark.parametrize("case", NETS)
def test_nets_upgrade_to_caffes_text(case, caffe):
    assert upgraded(NETS[case]) == caffe("files.upgrade", kind="net", text=NETS[case])


def test_v0_fields_that_do_not_fit_their_type_are_dropped_aloud(caffe, caplog):
    text = DIMS + v0("relu", "num_output: 3 hdf5_output_param {}") + v0("pool", "group: 2")
    assert upgraded(text) == caffe("upgrades.in_part", text=text)
    assert all(f"no use for {x}" in caplog.text for x in ("num_output", "group", "hdf5_output"))


def test_the_zoos_nets_upgrade_to_caffes_text(zoo, live_caffe):
    ours = {}
    for path in sorted(zoo.rglob("*.prototxt")):
        if re.search(rb"(?m)^\s*(layers|input)\b", path.read_bytes()) and path.stat().st_size < 3e4:
            ours[str(path)] = path
    compared = 0
    for path, theirs in zip(ours, live_caffe("upgrades.texts", paths=list(ours)), strict=True):
        if "Failed to parse" not in theirs:  # a fork's net
            assert format_prototxt(NetDefinition.from_file(path).param) == theirs, path
            compared += 1
    assert compared >= 20


MISTAKES = {
    "both_formats": ("layers { type: RELU } layer { type: 'ReLU' }", "mixes `layer`"),
    "unknown_v0_type": (DIMS + v0("maxout"), "unknown V0 layer type 'maxout'"),
    "padding_before_relu": (
        DIMS + v0("padding", "pad: 1") + v0("relu", "", "y", "z"),
        "feed only conv or pool",
    ),
    "three_input_dims": ("input: 'x' input_dim: [1, 2, 3]", "four `input_dim`"),
    "too_few_shapes": ("input: ['x', 'y'] input_shape { dim: 1 }", "2 inputs but 1"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistakes_are_refused(case):
    text, phrase = MISTAKES[case]
    with refused(phrase):
        upgraded(text)


def test_errors_give_the_line_in_the_old_file():
    Path("old.prototxt").write_text(
        DIMS + v0("padding", "pad: 1") + v0("conv", "num_output: 1 kernelsize: 30", "y", "z")
    )
    with refused("old.prototxt:3", "layer 'z'"):
        cot.load("old.prototxt")


RUNNABLE = {
    "v0": DIMS
    + v0("padding", "pad: 1", "x", "padded")
    + v0("conv", "num_output: 4 kernelsize: 3 stride: 2", "padded", "conv")
    + v0("pool", "pool: AVE kernelsize: 2", "conv", "pool")
    + v0("innerproduct", "num_output: 3 blobs_lr: [1, 0]", "pool", "fc"),
    "v1": DIMS
    + """layers { name: 'conv' type: CONVOLUTION bottom: 'x' top: 'conv'
                  convolution_param { num_output: 4 kernel_size: 3 } }
         layers { name: 'fc' type: INNER_PRODUCT bottom: 'conv' top: 'fc'
                  inner_product_param { num_output: 3 } }""",
}


@pytest.mark.parametrize("version", RUNNABLE)
def test_old_nets_run_as_in_caffe(version, assert_net_matches_caffe):
    assert_net_matches_caffe(RUNNABLE[version], {"x": (2, 3, 6, 7)})


def legacy_blob(array):
    num, channels, height, width = (1,) * (4 - array.ndim) + tuple(array.shape)
    values = array.flatten().tolist()
    return schema.BlobProto(num=num, channels=channels, height=height, width=width, data=values)


def write_old_weights(path, version, net):
    model = schema.NetParameter(input=["x"])
    for layer in filter(lambda layer: layer.blobs, net.layers):
        old = model.layer.add() if version == "today" else model.layers.add()
        old = old.layer if version == "v0" else old
        old.name = layer.spec.name
        old.blobs.extend(map(legacy_blob, layer.blobs))
    Path(path).write_bytes(model.SerializeToString())


MODERN = input_layer({"x": (2, 3, 6, 7)}) + conv("x", "conv") + linear("conv", "fc")


@pytest.mark.parametrize("version", ["v0", "v1", "today"])
def test_old_weights_with_four_axes_load_as_in_caffe(version, caffe):
    write_old_weights("old.caffemodel", version, seed_weights(build(MODERN)))
    net = build(MODERN)
    net.load_weights("old.caffemodel")
    assert_close(weights_of(net), caffe("nets.loaded", prototxt=MODERN, path="old.caffemodel"), 0)


def test_old_weights_of_another_shape_are_refused():
    write_old_weights("old.caffemodel", "v1", build(MODERN))
    with refused("layer 'fc'", "[1, 1, 3, 80]", "[80, 3]"):
        build(MODERN.replace("num_output: 3", "num_output: 3 transpose: true")).load_weights(
            "old.caffemodel"
        )


@pytest.mark.parametrize("rule", RULES)
def test_solver_type_upgrades_to_caffes_text(rule, caffe):
    text, param = f"net: 'n' solver_type: {rule.upper()} base_lr: 0.1", schema.SolverParameter()
    parse_prototxt(text, param)
    upgrade_solver(param)
    assert format_prototxt(param) == caffe("files.upgrade", kind="solver", text=text)


def test_solver_type_picks_the_rule_and_may_not_come_with_type():
    Path("old").write_text(solver_text("Adam", "x").replace('type: "Adam"', "solver_type: ADAM"))
    assert type(cot.Solver.from_file("old").optimizer) is cot.solvers.Adam
    with refused("solver.prototxt:", "both `type` and the old `solver_type`"):
        our_solver("cpu", "SGD", "solver_type: SGD")


def test_an_old_solver_state_resumes_as_in_caffe(caffe, device):
    """It has history with four axes, V1 weights, and no current_step."""
    source = our_solver("cpu", "SGD")
    write_old_weights("old.caffemodel", "v1", seed_weights(source.net))
    history = [legacy_blob(item.tensor.detach() / 100) for item in source.net.learnables]
    state = schema.SolverState(iter=10, learned_net="old.caffemodel", history=history)
    Path("old.solverstate").write_bytes(state.SerializeToString())
    (expected,) = caffe_snapshots(caffe, "SGD", "", [15], restore="old.solverstate")
    solver = our_solver(device, "SGD")
    solver.restore("old.solverstate")
    solver.step(5)
    assert_close(weights_of(solver.net), expected, 1e-4)
