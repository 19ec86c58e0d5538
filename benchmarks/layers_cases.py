"""A case for each of BVLC's layers that computes. Also runs on real Caffe's Python 3.6."""

from collections import namedtuple

import numpy as np

# Batch, channels, and height and width.
SIZES = {"small": (2, 8, 8), "large": (16, 64, 28)}

Case = namedtuple("Case", "label kind options bottoms tops backward")
# Whole numbers below `classes`, which take no gradient.
Labels = namedtuple("Labels", "shape classes")


def case(label, options, *bottoms, tops=1, backward=True):
    """A bottom is Labels or a shape. The type is the first word of the label."""
    return Case(label, label.split()[0], options, bottoms, tops, backward)


def values(bottom, seed):
    random = np.random.RandomState(seed)
    if isinstance(bottom, Labels):
        return random.randint(bottom.classes, size=bottom.shape).astype(np.float32)
    return random.uniform(0.05, 1, bottom).astype(np.float32)  # positive, for Log and the losses


def block(name, kind, bottoms, tops, options):
    wiring = [f'bottom: "{n}"' for n in bottoms] + [f'top: "{n}"' for n in tops]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wiring)} {options} }}\n'


def source(name, bottom, kind="Input"):
    shape = list(bottom.shape if isinstance(bottom, Labels) else bottom)
    return block(name, kind, [], [name], f"{kind.lower()}_param {{ shape {{ dim: {shape} }} }}")


def tested(item):
    """The layer itself, from x0.. to y0.."""
    bottoms = [f"x{index}" for index in range(len(item.bottoms))]
    return block("tested", item.kind, bottoms, [f"y{i}" for i in range(item.tops)], item.options)


def cases(size):
    n, c, side = SIZES[size]
    x, width = (n, c, side, side), 8 * c
    rows = n * side
    scores, classes = (rows, 2 * width), Labels((rows,), 2 * width)
    fill = 'weight_filler { type: "xavier" }'
    conv = f"convolution_param {{ num_output: {c} kernel_size: 3 pad: 1 {fill} }}"
    window = "kernel_size: 3 stride: 2"
    recurrent = f"recurrent_param {{ num_output: {4 * c} {fill} }}"
    sequence = (side, n, 4 * c), Labels((side, n), 2)
    plain = "AbsVal BatchNorm Bias BNLL Dropout ELU Exp Flatten Log LRN MVN PReLU ReLU Sigmoid"
    found = [case(kind, "", x) for kind in f"{plain} Softmax Swish TanH".split()] + [
        case("Accuracy", "", scores, classes, backward=False),
        case("ArgMax", "", scores, backward=False),
        case("BatchReindex", "", x, Labels((n,), n)),
        case("Clip", "clip_param { min: 0.2 max: 0.8 }", x),
        case("Concat", "", x, x),
        case("ContrastiveLoss", "", scores, scores, Labels((rows,), 2)),
        case("Convolution", conv, x),
        case("Convolution (depthwise)", conv.replace("pad:", f"group: {c} pad:"), x),
        case("Crop", "crop_param { offset: 1 }", x, Labels((n, c, side - 2, side - 2), 1)),
        case("Deconvolution", conv, x),
        case("Eltwise (SUM)", "", x, x),
        case("Eltwise (PROD)", "eltwise_param { operation: PROD }", x, x),
        case("Eltwise (MAX)", "eltwise_param { operation: MAX }", x, x),
        case(
            "Embed",
            f"embed_param {{ input_dim: {width} num_output: {width} }}",
            Labels((4 * rows,), width),
        ),
        case("EuclideanLoss", "", x, x),
        case("Filter", "", x, Labels((n,), 2)),
        case("HingeLoss", "", scores, classes),
        case("Im2col", "convolution_param { kernel_size: 3 }", x),
        case("InfogainLoss", "", scores, classes, Labels((2 * width, 2 * width), 2)),
        case("InnerProduct", f"inner_product_param {{ num_output: {width} {fill} }}", scores),
        case("LRN (within a channel)", "lrn_param { norm_region: WITHIN_CHANNEL }", x),
        case("LSTM", recurrent, *sequence),
        case("LSTMUnit", "", (1, rows, width), (1, rows, 4 * width), Labels((1, rows), 2), tops=2),
        case("MultinomialLogisticLoss", "", scores, classes),
        case("Pooling (MAX)", f"pooling_param {{ pool: MAX {window} }}", x),
        case("Pooling (AVE)", f"pooling_param {{ pool: AVE {window} }}", x),
        case("Power", "power_param { power: 2 scale: 0.5 shift: 1 }", x),
        case("Reduction", "reduction_param { operation: SUMSQ axis: 1 }", x),
        case("Reshape", "reshape_param { shape { dim: [0, -1] } }", x),
        case("RNN", recurrent, *sequence),
        case("Scale", "scale_param { bias_term: true }", x),
        case("SigmoidCrossEntropyLoss", "", x, Labels(x, 2)),
        case("Slice", "", x, tops=2),
        case("SoftmaxWithLoss", "", scores, classes),
        case("Split", "", x, tops=2),
        case("SPP", "spp_param { pyramid_height: 3 }", x),
        case("Threshold", "", x, backward=False),
        case("Tile", "tile_param { tiles: 2 }", x),
    ]
    return sorted(found, key=lambda item: item.label.lower())
