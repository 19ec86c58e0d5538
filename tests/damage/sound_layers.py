"""A layer of each type that runs: its bottoms' shapes, its number of tops, and its options."""

X, ROWS, LABELS, ROIS = (2, 4, 6, 6), (2, 3), (2,), (2, 5)
_CROPS = "transform_param { crop_size: 4 mean_value: 1 }"
_IMAGES = "batch_size: 2 new_height: 5 new_width: 5"


def _one(block="", fields="", bottoms=(X,), tops=1):
    return bottoms, tops, f"{block}_param {{ {fields} }}" if block else ""


def _source(block, fields, tops=2, more=""):
    return (), tops, f"{block}_param {{ {fields} }} {more}"


_CONVOLUTION = _one("convolution", "num_output: 4 kernel_size: 3")
_RECURRENT = _one("recurrent", "num_output: 2", [(2, 3, 4), (2, 3)])
_FILLERS = ("constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear")

SOUND = {
    **dict.fromkeys(("AbsVal", "BNLL", "Sigmoid", "Split", "TanH"), _one()),
    **{
        kind: _one(kind.lower())
        for kind in (
            *("ArgMax", "Bias", "Dropout", "ELU", "Exp", "Flatten", "LRN", "Log", "MVN"),
            *("PReLU", "Power", "ReLU", "ReLU6", "Reduction", "Scale", "Softmax", "Swish"),
            "Threshold",
        )
    },
    **dict.fromkeys(
        ("Convolution", "ConvolutionDepthwise", "Deconvolution", "DepthwiseConvolution", "Im2col"),
        _CONVOLUTION,
    ),
    **{
        f"DummyData {kind}": _source(
            "dummy_data", f'shape {{ dim: {list(X)} }} data_filler {{ type: "{kind}" }}', 1
        )
        for kind in _FILLERS
    },
    "Accuracy": _one("accuracy", "", [ROWS, LABELS], 2),
    "ArgMax axis": _one("argmax", "axis: 1"),
    "Axpy": _one(bottoms=[(2, 4, 1, 1), X, X]),
    "BN": _one("bn", "bn_mode: LEARN"),
    "BN slope": _one("bn", "slope_filler { value: 1 }"),
    "BatchNorm": _one("batch_norm"),
    "BatchNorm scaled": _one("batch_norm", "scale_bias: true"),
    "BatchReindex": _one(bottoms=[X, LABELS]),
    "BoxAnnotatorOHEM": _one(
        "box_annotator_ohem", "roi_per_img: 1", [ROIS, LABELS, LABELS, (2, 4)], 2
    ),
    "CenterLoss": _one("center_loss", "num_output: 3", [ROWS, LABELS]),
    "Clip": _one("clip", "min: 0 max: 1"),
    "Concat": _one("concat", "", [X, X]),
    "ContrastiveLoss": _one("contrastive_loss", "", [ROWS, ROWS, LABELS]),
    "Convolution sides": _one(
        "convolution", "num_output: 2 kernel_h: 2 kernel_w: 3 stride_h: 1 stride_w: 2 pad_h: 1"
    ),
    "Crop": _one("crop", "", [X, (2, 4, 3, 3)]),
    "CropCenter": _one("crop_center", "crop_size: [0, 1, 2, 2]"),
    "Data": _source("data", 'source: "db" backend: LMDB batch_size: 2', more=_CROPS),
    "DenseImageData": _source(
        "dense_image_data", f'source: "pairs" {_IMAGES} crop_height: 4 crop_width: 4'
    ),
    "DetectionOutput": _one(
        "detection_output", "num_classes: 2 nms_param { top_k: 5 }", [(1, 8), (1, 4), (1, 2, 8)]
    ),
    "Eltwise": _one("eltwise", "coeff: [1, 2]", [X, X]),
    "Embed": _one("embed", "num_output: 2 input_dim: 3", [LABELS]),
    "EuclideanLoss": _one("loss", "", [X, X]),
    "Filter": _one(bottoms=[X, LABELS]),
    "HDF5Data": _source("hdf5_data", 'source: "rows" batch_size: 2', 1),
    "HDF5Output": _one("hdf5_output", 'file_name: "out.h5"', [X, LABELS], 0),
    "HingeLoss": _one("hinge_loss", "", [ROWS, LABELS]),
    "ImageData": _source(
        "image_data", f'source: "list.txt" root_folder: "pictures/" {_IMAGES}', more=_CROPS
    ),
    "InfogainLoss": _one("infogain_loss", "", [ROWS, LABELS, (3, 3)]),
    "InnerProduct": (
        [X],
        1,
        "inner_product_param { num_output: 2 } param { lr_mult: 1 } include { min_level: 0 }",
    ),
    "Input": _source("input", "shape { dim: 2 }", 1),
    "Interp": _one("interp", "height: 3 width: 4"),
    "Interp zoom": _one("interp", "zoom_factor: 2 shrink_factor: 2"),
    "LRN within": _one("lrn", "norm_region: WITHIN_CHANNEL"),
    "LSTM": _RECURRENT,
    "LSTMUnit": _one(bottoms=[(1, 2, 3), (1, 2, 12), (1, 2)], tops=2),
    "MemoryData": _source("memory_data", "batch_size: 2 channels: 3 height: 6 width: 7"),
    "MultinomialLogisticLoss": _one("loss", "", [ROWS, LABELS]),
    "Normalize": _one("norm"),
    "NormalizeBBox": _one("normalize_bbox"),
    "PSROIPooling": _one(
        "psroi_pooling", "spatial_scale: 1 output_dim: 1 group_size: 2", [X, ROIS]
    ),
    "Parameter": _source("parameter", "shape { dim: 2 }", 1),
    "Permute": _one("permute", "order: [0, 2]"),
    "Pooling": _one("pooling", "kernel_size: 2"),
    "Pooling average": _one("pooling", "pool: AVE kernel_h: 2 kernel_w: 3 pad: 1 stride: 2"),
    "Pooling mask": _one("pooling", "kernel_size: 2 stride_h: 1 stride_w: 2", tops=2),
    "Pooling stochastic": _one("pooling", "pool: STOCHASTIC kernel_size: 2"),
    "PriorBox": _one("prior_box", "min_size: 2 max_size: 3 aspect_ratio: 2", [X, X]),
    "Proposal": _one("proposal", "ratio: 1 scale: 2", [(1, 2, 3, 3), (1, 4, 3, 3), (1, 3)]),
    "RNN": _RECURRENT,
    "ROIPooling": _one("roi_pooling", "pooled_h: 2 pooled_w: 2", [X, ROIS]),
    "Reorg": _one("reorg", "stride: 2"),
    "Reshape": _one("reshape", "shape { dim: [0, -1] }"),
    "SPP": _one("spp", "pyramid_height: 2"),
    "ShuffleChannel": _one("shuffle_channel", "group: 2"),
    "SigmoidCrossEntropyLoss": _one("loss", "", [X, X]),
    "Silence": _one(tops=0),
    "Slice": _one("slice", "slice_point: 1", tops=2),
    "SmoothL1Loss": _one("smooth_l1_loss", "", [X, X, X, X]),
    "SmoothL1LossOHEM": _one("loss", "", [X, X, X], 2),
    "SoftmaxWithLoss": ([ROWS, LABELS], 2, "loss_param {} softmax_param {} loss_weight: [1, 0]"),
    "SoftmaxWithLoss weighted": _one(
        "loss", "weight_by_label_freqs: true class_weighting: [1, 2, 3]", [ROWS, LABELS]
    ),
    "SoftmaxWithLossOHEM": _one("loss", "", [ROWS, LABELS]),
    "Tile": _one("tile", "tiles: 2"),
    "Upsample": _one("upsample"),
    "Upsample mask": _one("upsample", "", [X, X]),
    "WindowData": _source("window_data", 'source: "windows" batch_size: 4', more=_CROPS),
}
