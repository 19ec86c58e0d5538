"""One small use of every layer type that can run without the host, for checks on all of them."""

import numpy as np

from caffe_on_torch import NetBuilder
from tests.parity import labels, one_layer, seed_weights

IMAGE, ROWS, STEPS = (2, 4, 6, 6), (4, 5), (3, 2, 5)
CLASSES, CONT = labels((4,), 5), np.ones(STEPS[:2])
FILTERS = "convolution_param { num_output: 4 kernel_size: 3 stride: 2 }"
IGNORING = "loss_param { ignore_label: 1 }"
HIDDEN = "recurrent_param { num_output: 4 }"

# By "Type" or "Type, remark": the options, the bottoms, and the number of tops if it is not 1.
CASES = {
    **{
        kind: ("", [IMAGE])
        for kind in (
            *("AbsVal", "BNLL", "BatchNorm", "Bias", "Dropout", "ELU", "Exp", "Flatten", "LRN"),
            *("MVN", "PReLU", "ReLU", "Reduction", "Sigmoid", "Softmax", "Swish", "TanH"),
            *("Threshold", "Normalize", "NormalizeBBox", "ReLU6", "Upsample"),
        )
    },
    **{
        kind: (FILTERS, [IMAGE])
        for kind in (
            *("Convolution", "Deconvolution", "Im2col"),
            *("ConvolutionDepthwise", "DepthwiseConvolution"),
        )
    },
    "Accuracy": ("accuracy_param { top_k: 2 ignore_label: 1 }", [ROWS, CLASSES], 2),
    "ArgMax": ("argmax_param { top_k: 2 out_max_val: true }", [IMAGE]),
    "ArgMax, along an axis": ("argmax_param { axis: 1 }", [IMAGE]),
    "BatchNorm, stored": ("batch_norm_param { use_global_stats: true }", [IMAGE]),
    "BatchReindex": ("", [ROWS, labels((6,), 4)]),
    "Clip": ("clip_param { min: 0 max: 0.5 }", [IMAGE]),
    "Concat": ("", [IMAGE, IMAGE]),
    "ContrastiveLoss": ("", [ROWS, ROWS, labels((4,), 2)]),
    "Crop": ("", [IMAGE, (2, 4, 3, 3)]),
    "Eltwise": ("eltwise_param { coeff: 2 coeff: -1 }", [IMAGE, IMAGE]),
    "Eltwise, MAX": ("eltwise_param { operation: MAX }", [IMAGE, IMAGE]),
    "Eltwise, PROD": ("eltwise_param { operation: PROD }", [IMAGE, IMAGE]),
    "Embed": ("embed_param { input_dim: 5 num_output: 3 }", [CLASSES]),
    "EuclideanLoss": ("", [ROWS, ROWS]),
    "HingeLoss": ("", [ROWS, CLASSES]),
    "InfogainLoss": (IGNORING, [ROWS, CLASSES, (5, 5)]),
    "InnerProduct": ("inner_product_param { num_output: 3 }", [IMAGE]),
    "LRN, within": ("lrn_param { norm_region: WITHIN_CHANNEL }", [IMAGE]),
    "LSTM": (HIDDEN, [STEPS, CONT]),
    "LSTMUnit": ("", [(1, 2, 3), (1, 2, 12), CONT[:1]], 2),
    "Log": ("log_param { shift: 3 }", [IMAGE]),
    "MultinomialLogisticLoss": ("", [np.full(ROWS, 0.2), CLASSES]),
    "Parameter": ("parameter_param { shape { dim: 3 } }", []),
    "Pooling": ("pooling_param { kernel_size: 3 stride: 2 pad: 1 }", [IMAGE]),
    "Pooling, with a mask": ("pooling_param { kernel_size: 3 stride: 2 }", [IMAGE], 2),
    "Pooling, AVE": ("pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }", [IMAGE]),
    "Pooling, STOCHASTIC": ("pooling_param { pool: STOCHASTIC kernel_size: 2 }", [np.ones(IMAGE)]),
    "Power": ("power_param { power: 0.5 shift: 3 }", [IMAGE]),
    "RNN": (HIDDEN, [STEPS, CONT]),
    "Reshape": ("reshape_param { shape { dim: -1 } }", [IMAGE]),
    "SPP": ("spp_param { pyramid_height: 2 }", [IMAGE]),
    "Scale": ("scale_param { bias_term: true }", [IMAGE]),
    "SigmoidCrossEntropyLoss": (IGNORING, [ROWS, labels(ROWS, 2)]),
    "Silence": ("", [IMAGE], 0),
    "Slice": ("", [IMAGE], 2),
    "SoftmaxWithLoss": (IGNORING, [ROWS, CLASSES], 2),
    "Split": ("", [IMAGE], 2),
    "Tile": ("tile_param { tiles: 2 }", [IMAGE]),
    "Axpy": ("", [(2, 4, 1, 1), IMAGE, IMAGE]),
    "BN": ("bn_param { bn_mode: LEARN }", [IMAGE]),
    "BN, moving": ("bn_param { momentum: 0.9 slope_filler { value: 1 } }", [IMAGE]),
    "BatchNorm, scaled": ("batch_norm_param { scale_bias: true }", [IMAGE]),
    "BoxAnnotatorOHEM": (
        "box_annotator_ohem_param { roi_per_img: 2 }",
        [labels(ROWS, 2), (4,), CLASSES, ROWS],
        2,
    ),
    "CenterLoss": ("center_loss_param { num_output: 5 }", [ROWS, CLASSES]),
    "CropCenter": ("crop_center_param { crop_size: [0, 0, 1, 1] }", [IMAGE]),
    "Dropout, unscaled": ("dropout_param { scale_train: false }", [IMAGE]),
    "Interp": ("interp_param { zoom_factor: 2 }", [IMAGE]),
    "Permute": ("permute_param { order: 1 }", [IMAGE]),
    "PriorBox": ("prior_box_param { min_size: 2 }", [IMAGE, IMAGE]),
    "Reorg": ("reorg_param { stride: 2 }", [IMAGE]),
    "ShuffleChannel": ("shuffle_channel_param { group: 2 }", [IMAGE]),
    "SmoothL1Loss": ("", [ROWS] * 4),
    "SmoothL1LossOHEM": ("", [IMAGE] * 3, 2),
    "SoftmaxWithLossOHEM": (IGNORING, [ROWS, CLASSES], 3),
    "Upsample, with a mask": ("upsample_param { scale: 2 }", [IMAGE, labels(IMAGE, 144)]),
}


def type_of(case):
    return case.partition(",")[0]


def case_net(case, phase="TRAIN", forced=True):
    """The net, with seeded weights, and arrays for its inputs."""
    options, bottoms, *tops = CASES[case]
    prototxt, inputs = one_layer(f'type: "{type_of(case)}" {options}', bottoms, *tops)
    net = NetBuilder.from_text("force_backward: true " * forced + prototxt).build(phase, seed=1)
    return seed_weights(net), inputs
