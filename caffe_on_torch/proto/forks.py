"""Which fork each layer type and field comes from, and what to do about those that we lack."""

import logging
from collections.abc import Iterable, Mapping

from caffe_on_torch.errors import DefinitionError, did_you_mean
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message

log = logging.getLogger(__name__)


def _by_name(names_by_source: dict[str, str]) -> dict[str, str]:
    return {name: source for source, names in names_by_source.items() for name in names.split()}


# The layer types that the package registers. Reading text must know them without importing torch.
BVLC_TYPES = _by_name(
    {
        "BVLC/caffe": """
            AbsVal Accuracy ArgMax BatchNorm BatchReindex Bias BNLL Clip Concat ContrastiveLoss
            Convolution Crop Data Deconvolution Dropout DummyData Eltwise ELU Embed EuclideanLoss
            Exp Filter Flatten HDF5Data HDF5Output HingeLoss Im2col ImageData InfogainLoss
            InnerProduct Input Log LRN LSTM LSTMUnit MemoryData MultinomialLogisticLoss MVN
            Parameter Pooling Power PReLU Python Reduction ReLU Reshape RNN Scale Sigmoid
            SigmoidCrossEntropyLoss Silence Slice Softmax SoftmaxWithLoss Split SPP Swish TanH
            Threshold Tile WindowData
        """
    }
)
FORK_TYPES = _by_name(
    {
        "weiliu89/caffe": "DetectionOutput Normalize Permute PriorBox",
        "opencv/opencv": "NormalizeBBox",
        "rbgirshick/caffe-fast-rcnn": "ROIPooling SmoothL1Loss",
        "daijifeng001/caffe-rfcn": "BoxAnnotatorOHEM PSROIPooling",
        "soeaver/py-RFCN-priv": "ConvolutionDepthwise SmoothL1LossOHEM SoftmaxWithLossOHEM",
        "sanghoon/caffe": "Proposal",
        "alexgkendall/caffe-segnet": "BN DenseImageData Upsample",
        "hszhao/PSPNet": "Interp",
        "eric612/MobileNet-YOLO": "DepthwiseConvolution ReLU6 Reorg",
        "farmingyard/ShuffleNet": "ShuffleChannel",
        "hujie-frank/SENet": "Axpy",
        "lltcggie/caffe": "CropCenter",
        "ydwen/caffe-face": "CenterLoss",
    }
)

# Layer types, and then fields, that public nets use and we do not implement.
_LACKING = _by_name(
    {
        "weiliu89/caffe": """
            AnnotatedData DetectionEvaluate MultiBoxLoss
            ap_version eval_type show_per_class_result crop_h crop_w distort_param emit_constraint
            expand_param noise_param resize_param
        """,
        "weiliu89/caffe, yjxiong/caffe or facebookarchive/C3D": "VideoData",
        "eric612/MobileNet-YOLO": """
            AssistedExcitation LaneData RegionLoss SegmentationEvaluate YoloDetectionOutput YoloSeg
            Yolov3 Yolov3DetectionOutput
        """,
        "facebookarchive/C3D": """
            Convolution3D Pooling3D CONVOLUTION3D DECONVOLUTION3D POOLING3D VIDEO_DATA
            VIDEO_SEGMENTATION_DATA VIDEO_WITH_VOXEL_TRUTH_DATA VOXEL_SOFTMAX VOXEL_SOFTMAX_LOSS
        """,
        "hszhao/PSPNet": "ImageSegData SegAccuracy",
        "soeaver/py-RFCN-priv": "SeLu SeLuDropout",
        "s9xie/hed": "ImageLabelmapData",
        "tianzhi0549/CTPN": "Lstm Reverse Transpose",
        "wy1iu/sphereface": "MarginInnerProduct",
        "NVIDIA/caffe": """
            DetectNetTransformation L1Loss TRT
            larc larc_eta larc_policy larc_turbo max_momentum min_lr momentum_policy momentum_power
            rampup_interval rampup_lr allow_upscale img_rand_resize_lower img_rand_resize_upper
            horizontal_stretch_lower horizontal_stretch_upper vertical_stretch_lower
            vertical_stretch_upper
        """,
        "intel/caffe": """
            EvalDetection
            bn_stats_batch_size label_smoothing local_gw_ratio local_lr_auto multinode
            quantization_param random_aspect_ratio_param random_resize_param test_offset
        """,
    }
)

_FIRST_OPTIONS = 100  # LayerParameter's `*_param` fields start here
_FIRST_ADDED = 10001  # and the numbers in forks.proto here


def advice_on_field(name: str, known: Iterable[str]) -> str:
    """What to say, after a space, about a field that the schema lacks."""
    if name in _LACKING:
        return f" It is from the fork {_LACKING[name]}, and is not implemented."
    return did_you_mean(name, known) or " It may belong to a fork of Caffe."


def unknown_types(uses: Iterable[tuple[str, str]], known: Iterable[str]) -> DefinitionError:
    """One error for all of a net's unknown layers, each given as its type and its place."""
    places: dict[str, str] = {}
    for kind, place in uses:
        places.setdefault(kind, place)
    lines = [
        f"{place}: unknown layer type {kind!r}."
        + (f" It is from {_LACKING[kind]}." if kind in _LACKING else did_you_mean(kind, known))
        for kind, place in places.items()
    ]
    advice = (
        "Add a type with a few lines of Python: caffe_on_torch.register_layer, and "
        "`cot --plugin MODULE` for the command. See docs/own-layers.md."
    )
    return DefinitionError("\n".join([*lines, advice]))


def check_types(places: Iterable[tuple[Message, str]], known: Mapping[str, object]) -> None:
    """Refuse the layers, each given with its place, whose types are not `known`."""
    if missing := [(spec.type, place) for spec, place in places if spec.type not in known]:
        raise unknown_types(missing, known)


def as_saved(spec: Message) -> Message:
    """A layer without the options whose numbers mean different things in different Caffes.

    Loading weights reads only names and blobs, so nothing misses them.
    """
    saved = schema.clone(spec)
    for field, value in spec.ListFields():
        if field.number >= _FIRST_OPTIONS and (spec.type in FORK_TYPES or _is_added(field, value)):
            saved.ClearField(field.name)
    return saved


def _is_added(field: Message, value: Message) -> bool:
    """Whether a field, its enum value, or anything directly within it, is from forks.proto."""
    if field.number >= _FIRST_ADDED or (field.enum_type and value >= _FIRST_ADDED):
        return True
    return hasattr(value, "ListFields") and any(_is_added(*inner) for inner in value.ListFields())


def note_precision(message: Message) -> None:
    """Say so if a net or a solver asks for NVCaffe's float16."""
    if any(
        field.enum_type
        and field.enum_type.name == "Precision"
        and schema.enum_name(part, field.name) == "FLOAT16"
        for part in (message, *getattr(message, "layer", ()))
        for field, _ in part.ListFields()
    ):
        log.warning("NVCaffe's FLOAT16 settings have no effect: they do not lower the precision.")


def mark_faceboxes(net: Message) -> None:
    """Tell FaceBoxes' PriorBox from SSD's: a map with three sizes predicts 21 boxes, not 3."""
    priors = [layer for layer in net.layer if layer.type == "PriorBox"]
    for prior in priors:
        param = prior.prior_box_param
        if list(param.min_size) == [32, 64, 128] and not (param.max_size or param.aspect_ratio):
            siblings = (layer for layer in net.layer if layer.bottom[:1] == prior.bottom[:1])
            outputs = {layer.convolution_param.num_output for layer in siblings}
            if 21 * 4 in outputs and 3 * 4 not in outputs:
                for layer in priors:
                    if not layer.prior_box_param.HasField("faceboxes"):
                        layer.prior_box_param.faceboxes = True
