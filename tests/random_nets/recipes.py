"""How to draw each kind of layer, and a whole net from them."""

import math
import random
from contextlib import suppress

from tests.random_nets.sketch import Sketch, Unsuitable


def flag(net):
    return net.one_of("true", "false")


def activation(net):
    kind, options = net.one_of(
        *[("ReLU", "")] * 3,
        ("ReLU", f"relu_param {{ negative_slope: {net.one_of(0.1, -0.5)} }}"),
        ("ELU", f"elu_param {{ alpha: {net.one_of(1, 0.3, -1)} }}"),
        ("PReLU", f"prelu_param {{ channel_shared: {flag(net)} }}"),
        ("Sigmoid", ""),
        ("TanH", ""),
        ("Dropout", "" if net.seeded_dropout else "phase: TEST"),
    )
    net.add(kind, [net.pick()], options, in_place=0.6)


def function(net):
    x = net.pick()
    kind, options = net.one_of(
        ("AbsVal", ""),
        ("BNLL", ""),
        ("Softmax", f"softmax_param {{ axis: {net.axis(x)} }}"),
        ("Exp", f"exp_param {{ scale: 0.1 base: {net.one_of(-1, 2)} shift: {net.one_of(0, 1)} }}"),
        ("Log", f"log_param {{ scale: 0.2 shift: 5 base: {net.one_of(-1, 2)} }}"),
        ("Power", f"power_param {{ scale: 0.2 shift: 2 power: {net.one_of(0, 1, 2, 3, -1)} }}"),
    )
    net.add(kind, [x], options, in_place=0 if kind == "AbsVal" else 0.3)


def normalisation(net):
    x = net.pick(2)
    region = net.one_of("ACROSS_CHANNELS", "WITHIN_CHANNEL")
    mvn = f"eps: 0.1 normalize_variance: {flag(net)} across_channels: {flag(net)}"
    kind, options = net.one_of(
        ("BatchNorm", "batch_norm_param { eps: 0.01 }"),
        ("BatchNorm", f"batch_norm_param {{ eps: 0.1 use_global_stats: {flag(net)} }}"),
        ("LRN", f"lrn_param {{ local_size: 3 norm_region: {region} }}"),
        ("MVN", f"mvn_param {{ {mvn} }}"),
    )
    keeps_shape = kind == "BatchNorm" or (kind == "MVN" and len(x.shape) == 4)
    (y,) = net.add(kind, [x], options, in_place=0.6 * keeps_shape)
    if kind == "BatchNorm" and net.chance(0.6):
        net.add("Scale", [y], f"scale_param {{ bias_term: {flag(net)} }}", in_place=0.8)


def sliding(net):
    x = net.pick(3)
    kind = net.one_of("Convolution", "Convolution", "Convolution", "Deconvolution", "Im2col")
    group = net.one_of(1, 1, 2, x.shape[1])
    options = f"num_output: {group * net.one_of(1, 2, 3)} group: {group} bias_term: {flag(net)}"
    for name, values in {
        "kernel_size": (1, 2, 3),
        "stride": (1, 1, 2, 3),
        "pad": (0, 0, 1, 2),
        "dilation": (1, 1, 1, 2),
    }.items():
        options += f" {name}: {net.random.choices(values, k=net.one_of(1, len(x.shape) - 2))}"
    bottoms = [x, net.shaped(x.shape)] if kind != "Im2col" and net.chance(0.1) else [x]
    net.add(kind, bottoms, f"convolution_param {{ {options} }}", len(bottoms))


def upsampling(net):
    options = f"num_output: 1 stride: 4 kernel_size: {net.one_of(4, 8)} pad: {net.one_of(0, 1, 3)}"
    net.add("Deconvolution", [net.pick(4)], f"convolution_param {{ {options} }}")


def pooling(net):
    x, method = net.pick(4), net.one_of("MAX", "AVE")
    if net.chance(0.2):
        net.add("SPP", [x], f"spp_param {{ pool: {method} pyramid_height: {net.one_of(1, 2, 3)} }}")
        return
    height, width = net.one_of(1, 2, 3), net.one_of(2, 3)
    # A longer stride can leave an empty window, for which Caffe writes out of bounds.
    options = (
        f"kernel_h: {height} kernel_w: {width} stride: {net.one_of(1, min(height, width))} "
        f"pad: {net.one_of(0, 0, 1, 2)}"
    )
    options = "global_pooling: true" if net.chance(0.1) else options
    net.add("Pooling", [x], f"pooling_param {{ pool: {method} {options} }}")


def inner_product(net):
    x = net.pick(2)
    options = f"num_output: {net.one_of(1, 3, 4)} axis: {net.axis(x, 1)} transpose: {flag(net)}"
    net.add("InnerProduct", [x], f"inner_product_param {{ {options} bias_term: {flag(net)} }}")


def broadcast(net):
    x, kind = net.pick(), net.one_of("Scale", "Bias")
    axis, axes = net.axis(x), net.one_of(0, 1, 1, 2)
    bottoms = [x, net.shaped(x.shape[axis:][:axes])] if net.chance(0.3) else [x]
    bias = f"bias_term: {flag(net)}" if kind == "Scale" else ""
    options = f"{kind.lower()}_param {{ axis: {axis} num_axes: {axes} {bias} }}"
    net.add(kind, bottoms, options, in_place=0.4)


def eltwise(net):
    x = net.pick(0)
    bottoms = [x] + [net.shaped(x.shape) for _ in range(net.one_of(1, 1, 2))]
    weighted = f"SUM coeff: {net.random.choices([1, -0.7, 2], k=len(bottoms))}"
    options = f"eltwise_param {{ operation: {net.one_of('SUM', weighted, 'PROD', 'MAX')} }}"
    net.add("Eltwise", bottoms, options, in_place=0.1)


def alias(net):
    x = net.pick()
    dims = net.one_of([0, -1], [-1], [0, 1, -1, 1], list(x.shape[::-1]))
    kind, options, tops = net.one_of(
        ("Flatten", f"flatten_param {{ axis: {net.axis(x)} }}", 1),
        ("Reshape", f"reshape_param {{ shape {{ dim: {dims} }} }}", 1),
        ("Split", "", net.one_of(1, 2)),
        ("Concat", "concat_param { axis: 0 }", 1),
        ("Slice", "slice_param { axis: 0 }", 1),
    )
    net.aliases += net.add(kind, [x], options, tops)


def rearrangement(net):
    x = net.pick()
    axis = net.axis(x)
    other = list(x.shape)
    other[axis] = net.random.randint(1, other[axis])
    match net.random.randrange(6):
        case 0 | 1:
            net.add("Concat", [x, net.shaped(other)], f"concat_param {{ axis: {axis} }}")
        case 2:
            net.add("Slice", [x], f"slice_param {{ axis: {axis} slice_point: {other[axis]} }}", 2)
        case 3:
            options = f"crop_param {{ axis: {axis} offset: {net.one_of(0, 1)} }}"
            net.add("Crop", [x, net.shaped(other)], options)
        case 4:
            net.add("Tile", [x], f"tile_param {{ axis: {axis} tiles: 2 }}")
        case 5:
            operation = net.one_of("SUM", "ASUM", "SUMSQ", "MEAN")
            options = f"reduction_param {{ axis: {axis} operation: {operation} coeff: 0.3 }}"
            net.add("Reduction", [x], options)


def rarity(net):
    x = net.pick()
    # Caffe aborts when backward is forced through any but the first two.
    match net.random.randrange(2 if net.forced else 6):
        case 0:
            net.add("Silence", [x], tops=0)
        case 1:
            net.add("Parameter", [], f"parameter_param {{ shape {{ dim: {list(x.shape)} }} }}")
        case 2:
            options = f"embed_param {{ input_dim: 4 num_output: 3 bias_term: {flag(net)} }}"
            net.add("Embed", [net.labels(x.shape[:2], 4)], options)
        case 3:
            net.add("BatchReindex", [x, net.labels([net.one_of(2, 3)], x.shape[0])])
        case 4:
            options = "threshold_param { threshold: 0.123 }"
            net.blobs.remove(*net.add("Threshold", [x], options, stop=True))
        case 5:
            options = f"argmax_param {{ axis: {net.axis(x)} out_max_val: true }}"
            net.blobs.remove(*net.add("ArgMax", [x], options, stop=True))


def loss(net, x=None):
    x = x or net.pick(2)
    if len(x.shape) < 2:
        raise Unsuitable
    batch, classes, *rest = x.shape
    mode = net.one_of("FULL", "VALID", "BATCH_SIZE", "NONE")
    options = net.one_of("", f"loss_param {{ normalization: {mode} ignore_label: 1 }}")
    match net.random.randrange(8):
        case 0 | 1:
            kind, targets = "SoftmaxWithLoss", [net.labels([batch, *rest], classes)]
        case 2 | 3:
            kind, targets = "EuclideanLoss", [net.shaped(x.shape)]
        case 4:
            kind, targets = "SigmoidCrossEntropyLoss", [net.labels(x.shape, 2)]
        case 5:
            kind, targets = "HingeLoss", [net.labels([batch], math.prod(x.shape[1:]))]
            options = f"hinge_loss_param {{ norm: {net.one_of('L1', 'L2')} }}"
        case 6 if not rest:
            kind, targets = "ContrastiveLoss", [net.shaped(x.shape), net.labels([batch], 2)]
        case 7 if not rest:
            (x,) = net.add("Softmax", [x], in_place=0.5)
            kind, targets = "MultinomialLogisticLoss", [net.labels([batch], classes)]
        case _:
            raise Unsuitable
    (top,) = net.add(kind, [x, *targets], options)
    if net.chance(0.9):
        net.blobs.remove(top)


RECIPES = {
    activation: 7,
    function: 2,
    normalisation: 3,
    sliding: 5,
    upsampling: 0.5,
    pooling: 3,
    inner_product: 2,
    broadcast: 2,
    eltwise: 3,
    alias: 3,
    rearrangement: 3,
    rarity: 1,
    loss: 1,
}


def draw_net(seed, seeded_dropout=True):
    """The net for this seed. Without `seeded_dropout`, Dropout layers are in TEST."""
    source = random.Random(seed)
    net = Sketch(source, source.random() < 0.4, seeded_dropout)
    sides = [source.randint(2, 7) for _ in range(net.one_of(0, 1, 2, 2, 2, 2))]
    net.input([net.one_of(1, 2, 3, 3), source.randint(1, 4), *sides])
    length = source.randint(3, 14)
    while len(net.layers) < length:
        with suppress(Unsuitable):
            source.choices(list(RECIPES), list(RECIPES.values()))[0](net)
    # A diff put on an output skips in-place layers on its aliases when run by blob, as in Caffe,
    # but not in one autograd graph. So no alias is left as an output.
    for blob in net.aliases:
        if blob in net.blobs and not blob.used:
            net.add("TanH", [blob])
    for blob in [blob for blob in net.blobs if not blob.used]:
        if net.chance(0.3 if net.forced else 0.9):
            with suppress(Unsuitable):
                loss(net, blob)
    return net
