"""A small use of every layer type that can be exported, and ways to run what was exported."""

import importlib.util
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import caffe_on_torch as cot
from tests.layer_cases import CASES as COMMON
from tests.layer_cases import CONT, HIDDEN, IMAGE, STEPS, type_of
from tests.parity import labels, one_layer, seed_weights
from tests.reference.packing import seeded
from tools.layer_table import NOT_EXPORTED

_ROIS = np.float32([[0, 0, 0, 5, 5], [1, 1.5, 2, 9, 3], [1, 7, 7, 9, 9], [0, -3, 1, 2.5, 4]])
_CORNERS = seeded((40, 2), 1, 0, 0.6)
_PRIORS = np.float32([np.c_[_CORNERS, _CORNERS + 0.3], np.full((40, 4), 0.2)]).reshape(1, 2, -1)


def _detection(options, kinds=1):
    bottoms = [(2, 160 * kinds), seeded((2, 120), 2, 0, 1), _PRIORS]
    return f"detection_output_param {{ num_classes: 3 {options} }}", bottoms


def _pooling(options, tops=1):
    return f"pooling_param {{ {options} }}", [(2, 3, 6, 7)], tops


def _filters(options, shape):
    return f"convolution_param {{ num_output: 4 {options} }}", [shape]


_GEOMETRY = {
    "overhanging": "kernel_size: 3 stride: 2",
    "padded": "kernel_size: 3 stride: 2 pad: 1",
    "window dropped": "kernel_size: 2 stride: 2 pad: 1",
    "large pad": "kernel_size: 3 stride: 2 pad: 2",
    "one pad": "kernel_h: 1 kernel_w: 3 stride_h: 2 stride_w: 3 pad_h: 0 pad_w: 2",
    "large stride": "kernel_size: 2 stride: 5",
    "large kernel": "kernel_size: 7 stride: 2",
    "global": "global_pooling: true",
}
_MORE = {
    **{
        f"Pooling, {method} {name}": _pooling(f"pool: {method} {options}")
        for method in ("MAX", "AVE")
        for name, options in _GEOMETRY.items()
    },
    "Pooling, mask and large pad": _pooling(_GEOMETRY["large pad"], 2),
    "Convolution, 1-D": _filters("kernel_size: 3 dilation: 2 group: 2", (2, 4, 9)),
    "Convolution, 3-D": _filters("kernel_size: 2 pad: 1 bias_term: false", (2, 2, 3, 4, 5)),
    "Convolution, 4-D": _filters("kernel_size: 2", (2, 2, 3, 3, 3, 3)),
    "Convolution, later axis": _filters("kernel_size: 2 axis: 2", (2, 3, 2, 4, 5)),
    "Convolution, short input": _filters("kernel_size: 3 stride: 2", (2, 3, 2, 5)),
    "Deconvolution, grouped": _filters("kernel_size: 4 stride: 2 pad: 1 group: 2", IMAGE),
    "Im2col, 3-D": _filters("kernel_size: 2", (2, 2, 3, 4, 5)),
    "InnerProduct, transposed": ("inner_product_param { num_output: 3 transpose: true }", [IMAGE]),
    "InnerProduct, later axis": ("inner_product_param { num_output: 3 axis: 2 }", [IMAGE]),
    "BatchNorm, of the batch": ("batch_norm_param { use_global_stats: false }", [IMAGE]),
    "BN, frozen": ("bn_param { bn_mode: INFERENCE }", [IMAGE]),
    "LSTM, exposed": (
        "recurrent_param { num_output: 4 expose_hidden: true }",
        [STEPS, CONT, (1, 2, 4), (1, 2, 4)],
        3,
    ),
    "RNN, static": (HIDDEN, [STEPS, CONT, (2, 3)]),
    "PReLU, shared": ("prelu_param { channel_shared: true }", [IMAGE]),
    "ReLU, leaky": ("relu_param { negative_slope: 0.1 }", [IMAGE]),
    "ReLU6, leaky": ("relu6_param { negative_slope: 0.1 }", [IMAGE]),
    "Scale, by a bottom": ("scale_param { axis: 0 }", [IMAGE, IMAGE[:2]]),
    "Softmax, last axis": ("softmax_param { axis: -1 }", [IMAGE]),
    "Tile, often": ("tile_param { tiles: 17 }", [IMAGE]),
    "Upsample, by 3": ("upsample_param { scale: 3 }", [IMAGE]),
    "Interp, cropped": ("interp_param { height: 4 width: 9 pad_beg: -1 }", [IMAGE]),
    "Filter": ("", [IMAGE, labels((2,), 2)]),
    "ROIPooling": ("roi_pooling_param { pooled_h: 2 pooled_w: 3 }", [IMAGE, _ROIS]),
    "PSROIPooling": (
        "psroi_pooling_param { spatial_scale: 0.5 output_dim: 1 group_size: 2 }",
        [IMAGE, _ROIS],
    ),
    "Proposal": (
        "proposal_param { ratio: [0.5, 1] scale: 2 feat_stride: 8 pre_nms_topn: 40 "
        "post_nms_topn: 12 nms_thresh: 0.5 min_size: 12 }",
        [seeded((1, 4, 5, 6), 0, 0, 1), (1, 8, 5, 6), np.float32([[40, 48, 1]])],
        2,
    ),
    "DetectionOutput": _detection(
        "code_type: CENTER_SIZE keep_top_k: 9 confidence_threshold: 0.3 nms_param { top_k: 20 }"
    ),
    "DetectionOutput, no limits": _detection("background_label_id: -1"),
    "DetectionOutput, by class": _detection("share_location: false code_type: CORNER_SIZE", 3),
    "DetectionOutput, nothing found": _detection("confidence_threshold: 2"),
}
CASES = {
    case: value for case, value in (COMMON | _MORE).items() if type_of(case) not in NOT_EXPORTED
}


def write_case(case):
    """Write net.prototxt and net.caffemodel. Gives the net and arrays for its inputs."""
    options, bottoms, *tops = CASES[case]
    prototxt, inputs = one_layer(f'type: "{type_of(case)}" {options}', bottoms, *tops)
    return write_net(prototxt), inputs


def write_net(prototxt):
    Path("net.prototxt").write_text(prototxt, encoding="utf-8")
    seed_weights(cot.load("net.prototxt")).save("net.caffemodel")
    return cot.load("net.prototxt", "net.caffemodel")


def export(suffix, **options):
    return cot.export_model("net.prototxt", "net.caffemodel", f"out{suffix}", **options)


def imported(path="out.py"):
    spec = importlib.util.spec_from_file_location("exported", path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(Path(path).read_text(encoding="utf-8"), path, "exec"), vars(module))
    return module


def runner(path):
    """A function from arrays by name to the outputs by name, in the format's own runtime."""
    path = str(path)
    if path.endswith(".onnx"):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))
    net = imported(path).load() if path.endswith(".py") else torch.export.load(path).module()
    return torch.no_grad()(lambda inputs: net(*map(torch.from_numpy, inputs.values())))
