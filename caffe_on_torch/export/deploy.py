"""The deploy form of a net: inputs in place of data layers, and predictions in place of losses."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from caffe_on_torch.errors import DataError, DefinitionError, WeightsError, did_you_mean, located
from caffe_on_torch.export.names import Names
from caffe_on_torch.files import StrPath
from caffe_on_torch.layers import LAYERS
from caffe_on_torch.layers.data import Source
from caffe_on_torch.net import Net, NetBuilder, load
from caffe_on_torch.net.entries import Entry, filter_layers
from caffe_on_torch.proto import inputs, schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import format_prototxt

# The layer that gives what each of these losses takes for a probability.
_ACTIVATIONS = {
    **dict.fromkeys(("SoftmaxWithLoss", "SoftmaxWithLossOHEM", "InfogainLoss"), "Softmax"),
    "SigmoidCrossEntropyLoss": "Sigmoid",
}
Shapes = Mapping[str, Sequence[int]]


def load_deployed(
    model: StrPath | Message,
    weights: StrPath | None,
    level: int,
    stages: Sequence[str],
    outputs: Sequence[str] | None,
    input_shapes: Shapes,
    strict: bool,
    kept: Container[str],
) -> tuple[Net, list[str]]:
    """The TEST net in its deploy form, and a sentence for each change.

    Without `outputs`, the layers named in `kept` stay even in a branch that would be left out.
    """
    definition = NetDefinition.of(model)
    settled = definition.with_input_shapes({})
    entries = filter_layers(settled, NetBuilder(settled).state("TEST", level, stages))
    for entry in entries:
        entry.spec.ClearField("include")
        entry.spec.ClearField("exclude")
    notes: list[str] = []
    running, wanted = _without_scoring(entries, notes)
    if outputs is not None:
        made = [top for entry in running for top in entry.spec.top]
        for name in (name for name in outputs if name not in made):
            raise DefinitionError(
                f"{definition.source}: the deploy form of the net has no blob {name!r}."
                + did_you_mean(name, made)
            )
        wanted = list(outputs)
    else:
        wanted += [top for x in running if x.spec.name in kept for top in x.spec.top]
    if not wanted:
        raise DefinitionError(
            f"{definition.source}: the net has no outputs in TEST at level {level} with stages "
            f"{list(stages)}. Check the include rules, or name some blobs as the outputs."
        )
    running, read = _needed_by(running, wanted)
    param = schema.NetParameter(name=settled.param.name, layer=[x.spec for x in running])
    fed = any(x.type == "Input" or (_reads_data(x) and x.type != "DummyData") for x in param.layer)
    for spec, entry in zip(param.layer, running, strict=True):
        is_constant = all(x.type == "constant" for x in spec.dummy_data_param.data_filler)
        if _reads_data(spec) and not (spec.type == "DummyData" and is_constant and fed):
            with located(entry.place):
                spec.CopyFrom(_as_input(entry, read, input_shapes, param, weights, notes))
    deployed = replace(
        settled,
        param=param,
        places=[entry.line for entry in running],
        shapeless=tuple(name for name in definition.shapeless if name in read),
    )
    net = load(deployed, weights, outputs=wanted, strict=strict, input_shapes=input_shapes)  # type: ignore[arg-type]
    learned = [layer.spec.name for layer in net.layers if layer.blobs]
    if learned and strict and weights is None:
        raise WeightsError(
            f"{net.source}: layer {learned[0]!r} needs weights. Give a weights file, or use "
            "--nostrict (strict=False) to export the fillers' values."
        )
    return net, notes


def _reads_data(spec: Message) -> bool:
    if spec.type in LAYERS and spec.type != "Python":
        return issubclass(LAYERS[spec.type], Source)
    return not spec.bottom and (spec.type == "Python" or spec.type.endswith("Data"))


def _is_loss(spec: Message) -> bool:
    if spec.type in LAYERS and spec.type != "Python":
        return LAYERS[spec.type].is_loss
    return any(spec.loss_weight)


def _without_scoring(entries: list[Entry], notes: list[str]) -> tuple[list[Entry], list[str]]:
    """The layers that do not need labels to score, and the blobs that are their results."""
    losses = [entry.spec for entry in entries if _is_loss(entry.spec)]
    names = Names(name for entry in entries for name in (entry.spec.name, *entry.spec.top))
    running: list[Entry] = []
    unread: dict[str, None] = {}
    scores: set[str] = set()
    predictions, dropped = [], []
    for entry in entries:
        spec = entry.spec
        for name in spec.bottom:
            unread.pop(name, None)
        scoring = _is_loss(spec) or spec.type in ("Accuracy", "HDF5Output")
        if not (scoring or scores.intersection(spec.bottom)):
            running.append(entry)
            unread.update(dict.fromkeys([] if _reads_data(spec) else spec.top))
            continue
        dropped.append(spec.name)
        # What Accuracy or HDF5Output reads is a result only in a net with no loss.
        counts = not _is_auxiliary(spec, losses) if _is_loss(spec) else scoring and not losses
        if counts and spec.bottom and spec.bottom[0] not in scores:
            if kind := _ACTIVATIONS.get(spec.type):
                top = spec.top[1] if len(spec.top) > 1 else names.new("prob")
                layer = schema.LayerParameter(
                    name=top, type=kind, bottom=spec.bottom[:1], top=[top]
                )
                if kind == "Softmax":
                    own = spec.infogain_loss_param if "Info" in spec.type else spec.softmax_param
                    layer.softmax_param.axis = own.axis
                running.append(Entry(layer, entry.line, []))
                predictions.append(top)
                scores.update(set(spec.top) - {top})
                continue
            # A Siamese net compares two predictions; other losses, one with a target.
            predictions += spec.bottom[: 2 if spec.type == "ContrastiveLoss" else 1]
        scores.update(spec.top)
    if dropped:
        notes.append(f"Left out, as they are for training: {', '.join(map(repr, dropped))}.")
    return running, sorted({*predictions, *unread}, key=str.encode)


def _is_auxiliary(spec: Message, losses: list[Message]) -> bool:
    """Like GoogLeNet's side branches: another loss of its kind on its labels counts for more."""
    alike = (x for x in losses if x.type == spec.type and x.bottom[1:] == spec.bottom[1:])
    return any([*x.loss_weight, 1][0] > [*spec.loss_weight, 1][0] for x in alike)


def _needed_by(entries: list[Entry], outputs: list[str]) -> tuple[list[Entry], set[str]]:
    """The layers behind these blobs, and all the blobs that those read."""
    needed, kept = set(outputs), []
    shared: set[str] = set()
    for entry in reversed(entries):
        spec = entry.spec
        # A layer in place on an alias of a needed blob changes that blob too.
        in_place = bool(spec.top) and spec.top[:1] == spec.bottom[:1]
        owns = shared.intersection(param.name for param in spec.param)
        if needed.intersection(spec.top) or owns or (in_place and _aliased(spec, entries, needed)):
            needed.update(spec.bottom)
            shared.update(param.name for param in spec.param if param.name)
            kept.append(entry)
    return kept[::-1], needed


def _aliased(spec: Message, entries: list[Entry], needed: set[str]) -> bool:
    group = set(spec.top[:1])
    views = [x.spec for x in entries if x.spec.type in ("Split", "Flatten", "Reshape")]
    for view in [*reversed(views), *views]:
        if group.intersection([*view.bottom, *view.top]):
            group.update(view.bottom, view.top)
    return bool(group & needed)


def _as_input(
    entry: Entry,
    read: set[str],
    given: Shapes,
    net: Message,
    weights: StrPath | None,
    notes: list[str],
) -> Message:
    """An Input layer with those of a data layer's tops that are needed."""
    spec, shapes = entry.spec, dict(given)
    tops = [top for top in spec.top if top in read]
    if missing := [top for top in tops if top not in given]:
        try:
            alone = NetDefinition(schema.NetParameter(layer=[spec]), entry.line, [entry.line])
            shapes |= {x.name: x.shape for x in NetBuilder(alone).build().graph.values}
        except (DataError, DefinitionError) as error:
            size = spec.transform_param.crop_size
            if missing != spec.top[:1] or not size:
                raise DefinitionError(
                    f"the shape of {missing[0]!r} is unknown. Give it, as in --input_shape "
                    f"{missing[0]}=1,3,224,224 (input_shapes in Python), or make the data "
                    f"readable: {str(error).removeprefix(f'{entry.place}: ')}"
                ) from None
            channels = inputs.guess_shape(net, missing[0], weights)[1]
            shapes[missing[0]] = (1, channels, size, size)
    note = f"The data layer {spec.name!r} became the input {', '.join(map(repr, tops))}."
    if transform := " ".join(format_prototxt(spec.transform_param).split()):
        note += f" Its transform_param is for the caller to apply: {transform}"
    notes.append(note)
    dims = {"shape": [{"dim": shapes[top]} for top in tops]}
    return schema.LayerParameter(name=spec.name, type="Input", top=tops, input_param=dims)
