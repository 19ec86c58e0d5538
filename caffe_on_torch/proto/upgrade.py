"""Old formats of nets and solvers, rewritten in place as Caffe does on reading a file."""

import logging

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message

log = logging.getLogger(__name__)

_V1_TYPES = {
    name.upper(): name
    for name in """
        AbsVal Accuracy ArgMax BNLL Concat ContrastiveLoss Convolution Data Deconvolution Dropout
        DummyData Eltwise EuclideanLoss Exp Flatten HDF5Data HDF5Output HingeLoss Im2col ImageData
        InfogainLoss InnerProduct LRN MemoryData MultinomialLogisticLoss MVN Pooling Power ReLU
        Sigmoid SigmoidCrossEntropyLoss Silence Slice Softmax Split TanH Threshold WindowData
    """.split()  # noqa: SIM905
} | {"SOFTMAXLOSS": "SoftmaxWithLoss", "NONE": ""}

_V0_TYPES = {
    "conv": "CONVOLUTION",
    "pool": "POOLING",
    "innerproduct": "INNER_PRODUCT",
    "images": "IMAGE_DATA",
}


def _v0_fields(message: str, *names: str, **renamed: str) -> dict[str, tuple[str, str]]:
    return {old: (message, new) for old, new in ({n: n for n in names} | renamed).items()}


_V0_FILLERS = ("num_output", "weight_filler", "bias_filler")
_V0_TRANSFORM = _v0_fields(
    "transform_param", "scale", "mirror", meanfile="mean_file", cropsize="crop_size"
)
# For each type, where its V0 fields go: old name -> (message or "" for the layer, new name).
_V0_FIELDS = {
    "conv": _v0_fields(
        "convolution_param",
        *_V0_FILLERS,
        *("pad", "group", "stride"),
        biasterm="bias_term",
        kernelsize="kernel_size",
    ),
    "innerproduct": _v0_fields("inner_product_param", *_V0_FILLERS, biasterm="bias_term"),
    "pool": _v0_fields("pooling_param", "pad", "stride", "pool", kernelsize="kernel_size"),
    "dropout": _v0_fields("dropout_param", "dropout_ratio"),
    "lrn": _v0_fields("lrn_param", "local_size", "alpha", "beta", "k"),
    "data": _v0_fields("data_param", "source", "rand_skip", batchsize="batch_size"),
    "hdf5_data": _v0_fields("hdf5_data_param", "source", batchsize="batch_size"),
    "images": _v0_fields(
        "image_data_param",
        *("source", "rand_skip", "new_height", "new_width"),
        batchsize="batch_size",
        shuffle_images="shuffle",
    ),
    "window_data": _v0_fields(
        "window_data_param",
        "source",
        batchsize="batch_size",
        det_fg_threshold="fg_threshold",
        det_bg_threshold="bg_threshold",
        det_fg_fraction="fg_fraction",
        det_context_pad="context_pad",
        det_crop_mode="crop_mode",
    ),
    "infogain_loss": _v0_fields("infogain_loss_param", "source"),
    "hdf5_output": {"hdf5_output_param": ("", "hdf5_output_param")},
    "concat": _v0_fields("concat_param", "concat_dim"),
}

_SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")


def upgrade_net(net: Message) -> list[int | None]:
    """Upgrade `net`. Returns, for each layer, the index that it had, or None if it is new."""
    if net.layers and net.layer:
        raise DefinitionError(
            "the net mixes `layer` with the old `layers`. Write every layer in one format."
        )
    indices: list[int | None] = list(range(len(net.layer)))
    if net.layers:
        kept = _remove_padding_layers(net)
        for old in kept.values():
            if old.HasField("layer"):
                _upgrade_v0(old)
        _move_transform_fields(list(kept.values()))
        for old in kept.values():
            _upgrade_v1(old, net.layer.add())
        net.ClearField("layers")
        indices = list(kept)
    if _upgrade_inputs(net):
        indices.insert(0, None)
    for layer in net.layer:
        # Early BatchNorm needed its statistics frozen by hand.
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for param in layer.param:
                param.lr_mult = param.decay_mult = 0
    return indices


def upgrade_solver(solver: Message) -> None:
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise DefinitionError("both `type` and the old `solver_type` are given. Keep `type`.")
        solver.type = _SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")


def _assign(message: Message, name: str, value: object) -> None:
    """Set a field of any kind: repeated, message or scalar."""
    current = getattr(message, name)
    if hasattr(current, "extend"):
        current.extend(value if hasattr(value, "extend") else [value])
    elif hasattr(current, "CopyFrom"):
        current.CopyFrom(value)
    else:
        setattr(message, name, value)


def _remove_padding_layers(net: Message) -> dict[int, Message]:
    """V0 padded in a layer of its own; that becomes the `pad` of the layer that reads it."""
    kept = {}
    producers: dict[str, Message] = {}
    for index, old in enumerate(net.layers):
        for position, bottom in enumerate(old.bottom):
            source = producers.get(bottom)
            if source is not None and source.layer.type == "padding":
                single = len(old.bottom) == len(source.bottom) == len(source.top) == 1
                if old.layer.type not in ("conv", "pool") or not single:
                    raise DefinitionError(
                        f"layer {source.layer.name!r}: a padding layer must have one bottom and "
                        "one top, and feed only conv or pool layers."
                    )
                old.layer.pad = source.layer.pad
                old.bottom[position] = source.bottom[0]
        producers.update(dict.fromkeys(old.top, old))
        if old.layer.type != "padding":
            kept[index] = old
    return kept


def _upgrade_v0(v1: Message) -> None:
    v0 = schema.clone(v1.layer)
    v1.ClearField("layer")
    moves = _V0_TRANSFORM | _V0_FIELDS.get(v0.type, {})
    for field, value in v0.ListFields():
        if field.name == "type":
            name = _V0_TYPES.get(value, value.upper())
            if name not in v1.DESCRIPTOR.enum_values_by_name:
                raise DefinitionError(f"layer {v0.name!r}: unknown V0 layer type {value!r}.")
            v1.type = v1.DESCRIPTOR.enum_values_by_name[name].number
        elif field.name in moves:
            message, name = moves[field.name]
            _assign(getattr(v1, message) if message else v1, name, value)
        elif field.name in ("name", "blobs", "blobs_lr", "weight_decay"):
            _assign(v1, field.name, value)
        else:
            log.warning(f"Layer {v0.name}: type {v0.type} has no use for {field.name}; dropped.")


def _move_transform_fields(layers: list[Message]) -> None:
    names = ("scale", "mean_file", "crop_size", "mirror")
    moves = [
        (getattr(v1, f"{kind.lower()}_param"), v1.transform_param)
        for v1 in layers
        if (kind := schema.enum_name(v1, "type")) in ("DATA", "IMAGE_DATA", "WINDOW_DATA")
    ]
    if any(options.HasField(name) for options, _ in moves for name in names):
        for options, transform in moves:
            # Caffe gives every data layer both blocks, which shows in the bytes of snapshots.
            options.SetInParent()
            transform.SetInParent()
            for name in filter(options.HasField, names):
                setattr(transform, name, getattr(options, name))
                options.ClearField(name)


def _upgrade_v1(v1: Message, layer: Message) -> None:
    param_fields = {
        "param": "name",
        "blob_share_mode": "share_mode",
        "blobs_lr": "lr_mult",
        "weight_decay": "decay_mult",
    }
    for field, value in v1.ListFields():
        if field.name == "type":
            layer.type = _V1_TYPES[schema.enum_name(v1, "type").replace("_", "")]
        elif field.name in param_fields:
            for index, item in enumerate(value):
                param = layer.param[index] if index < len(layer.param) else layer.param.add()
                setattr(param, param_fields[field.name], item)
        else:
            _assign(layer, field.name, value)


def _upgrade_inputs(net: Message) -> bool:
    """Turn top-level `input` fields into a first layer; say whether one was added."""
    added = bool(net.input and (net.input_shape or net.input_dim))
    if added:
        dims = net.input_dim
        shapes = [shape.dim for shape in net.input_shape] or [
            dims[start : start + 4] for start in range(0, len(dims) - 3, 4)
        ]
        if len(shapes) < len(net.input):
            raise DefinitionError(
                f"there are {len(net.input)} inputs but {len(shapes)} whole shapes. "
                "Give each input an `input_shape`, or four `input_dim`."
            )
        layer = schema.LayerParameter(name="input", type="Input", top=net.input)
        for shape in shapes[: len(net.input)]:
            layer.input_param.shape.add(dim=shape)
        net.layer.insert(0, layer)
    if net.input:
        for name in ("input", "input_shape", "input_dim"):
            net.ClearField(name)
    return added
