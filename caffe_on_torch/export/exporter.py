"""`export_model`: a net or its weights in the format that a file's name gives."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from caffe_on_torch.errors import CaffeError, did_you_mean, located
from caffe_on_torch.export import weights as weight_files
from caffe_on_torch.export.report import Exported
from caffe_on_torch.files import StrPath, reading, replacing
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import StoredBlob, StoredLayer

if TYPE_CHECKING:
    from caffe_on_torch.net import Net

MODEL_SUFFIXES = (".onnx", ".py", ".pt2")


def export_model(
    model: StrPath | Message | None,
    weights: StrPath | None,
    output: StrPath,
    *,
    level: int = 0,
    stages: Iterable[str] = (),
    outputs: Iterable[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    strict: bool = True,
) -> Exported:
    """Write a net as .onnx, .py or .pt2, or its weights as .safetensors, .npz, .caffemodel or .h5.

    A net is exported in its deploy form, and the file is run and compared with it. On any error
    nothing is written. Weights alone need no `model`. The options are those of `load`.
    """
    target, known = Path(output), [*MODEL_SUFFIXES, *weight_files.WRITERS]
    suffix = target.suffix.lower()
    if suffix not in known:
        raise CaffeError(
            f"{output}: the name must end in one of {', '.join(known)}, which gives the format."
            + did_you_mean(suffix, known)
        )
    is_model = suffix in MODEL_SUFFIXES
    if (model if is_model else weights) is None:
        missing = "the net's prototxt (--model)" if is_model else "a weights file (--weights)"
        raise CaffeError(f"{output}: a {suffix} export needs {missing}.")
    names, shapes = _listed(outputs or ()), input_shapes or {}
    if model is None and (names or shapes):
        raise CaffeError(
            f"{output}: outputs and input shapes describe a net, and there is no prototxt. "
            "A weights file always gets every layer."
        )
    targets = [target, target.with_suffix(".safetensors")] if suffix == ".py" else [target]
    _check_targets(targets, [x for x in (model, weights) if isinstance(x, str | os.PathLike)])

    with ExitStack() as stack:
        paths = [stack.enter_context(replacing(path, CaffeError)) for path in targets]
        for path in paths:
            path.touch()  # a folder that cannot be written is found out before the work
        net, changes = None, list[str]()
        layers = [] if is_model or weights is None else weight_files.read_layers(weights)
        if model is not None:
            from caffe_on_torch.export.deploy import load_deployed

            options = (level, _listed(stages), names or None, shapes, strict)
            net, changes = load_deployed(model, weights, *options, {x.name for x in layers})
        unfilled = [] if strict or net is None else _unfilled(net, weights, layers)
        if net is not None and is_model:
            from caffe_on_torch.export.models import write_model

            report = write_model(net, suffix, paths)
            return replace(report, files=tuple(targets), notes=(*changes, *unfilled, *report.notes))
        layers = layers if net is None else _as_the_net_has_them(layers, net)
        with located(str(weights)):
            weight_files.WRITERS[suffix](layers, paths[0])
        blobs = [blob.data for layer in layers for blob in layer.blobs if blob is not None]
        count = f"{sum(x.size for x in blobs)} values in {len(blobs)} blobs of {len(layers)} layers"
        return Exported((target,), notes=(*unfilled, count))


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _unfilled(net: "Net", weights: StrPath | None, read: list[StoredLayer]) -> list[str]:
    """A note of the layers that have no trained weights. `read` is the file's, if already read."""
    stored = () if weights is None else {x.name for x in read or weight_files.read_layers(weights)}
    names = [repr(x.spec.name) for x in net.layers if x.blobs and x.spec.name not in stored]
    return [f"Untrained, as no weights were given for them: {', '.join(names)}."] if names else []


def _check_targets(targets: list[Path], sources: list[StrPath]) -> None:
    """A .py export is two files. It replaces only such a pair, and nothing else replaces half."""
    output = targets[0]
    for target in filter(os.path.exists, targets):
        if not target.is_file():
            raise CaffeError(f"{target}: this is not a file. Choose another name for the output.")
        if any(os.path.exists(source) and target.samefile(source) for source in sources):
            raise CaffeError(f"{target}: this is the file being read. Choose another name.")
        if len(targets) > 1 and target.stat().st_size and not _is_from_source_export(target):
            raise CaffeError(
                f"{target}: writing {output.name} would replace this file, which is not from a "
                ".py export. Move it, or choose another name for the output."
            )
    source = output.with_suffix(".py")
    if len(targets) == 1 and source.exists() and _is_from_source_export(output):
        raise CaffeError(
            f"{output}: {source.name} loads its weights from this file, under other keys. "
            "Choose another name for the output."
        )


def _is_from_source_export(path: Path) -> bool:
    if path.suffix.lower() == ".py":
        with reading(path, CaffeError):
            return weight_files.SOURCE_HEADING.encode() in path.read_bytes()
    return path.suffix == ".safetensors" and weight_files.belongs_to_source(path)


def _as_the_net_has_them(layers: list[StoredLayer], net: "Net") -> list[StoredLayer]:
    """With true shapes and with borrowed blobs. Layers that the net lacks are kept as they are."""
    known = [
        StoredLayer(x.spec.name, [StoredBlob(blob.detach().numpy()) for blob in x.blobs])
        for x in net.layers
        if x.blobs
    ]
    names = {layer.name for layer in known}
    return known + [layer for layer in layers if layer.name not in names]
