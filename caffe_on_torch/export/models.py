"""Writing a net in a model format, with as many open axes as will do, and checking the result."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from caffe_on_torch.export.formats import FORMATS, Format, Tensors
from caffe_on_torch.export.report import Exported
from caffe_on_torch.export.sizes import Freedom, freedoms, made_up_inputs
from caffe_on_torch.export.symbols import NeedsFixedSize, NotExportable, history
from caffe_on_torch.export.tracing import Trace, check_traceable, trace
from caffe_on_torch.layers.recurrent import Recurrent
from caffe_on_torch.net import Net
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.passes.splits import drop_splits
from caffe_on_torch.net.program import several

TOLERANCE = 1e-4
# Where rounding can change a choice, and with it any later value.
_CHOICES = (
    "best_first",
    "gt_",
    "max",
    "sort",
    "nonzero",
    "max_in_boxes",
    "max_pool2d_with_indices",
)


@torch.no_grad()
def write_model(net: Net, suffix: str, paths: Sequence[Path]) -> Exported:
    """Write the net to `paths`, or raise. The report's files are left for the caller to name."""
    graph = drop_splits(net.graph)
    check_traceable(graph)
    notes = [
        f"Layer {layer.spec.name!r} starts each call from a zero state. To carry the state from "
        "call to call, give it `expose_hidden: true`."
        for node in graph.nodes
        if isinstance(layer := node.layer, Recurrent) and not layer.exposed
    ]
    notes += [
        f"The output {name!r} has a number after its name, as ONNX lets no input share one."
        for name in graph.outputs
        if suffix == ".onnx" and name in graph.inputs
    ]
    *others, last = freedoms(graph)
    for freedom in others:
        try:
            return _attempt(net, graph, freedom, suffix, paths, notes)
        except NeedsFixedSize as error:
            if (note := f"Some sizes are fixed: {error}") not in notes:
                notes.append(note)
    return _attempt(net, graph, last, suffix, paths, notes)


def _attempt(
    net: Net, graph: Graph, freedom: Freedom, suffix: str, paths: Sequence[Path], notes: list[str]
) -> Exported:
    axes, write = freedom.axes, FORMATS[suffix]
    examples = [made_up_inputs(graph, axes, sizes, 0) for sizes in freedom.traced]
    checks = [made_up_inputs(graph, axes, x, seed + 1) for seed, x in enumerate(freedom.checked)]
    # First, so that what is wrong with the net itself is said in the layers' own words.
    expected = [_run(net, inputs) for inputs in checks]
    traced = trace(net.name, graph, axes, examples, learns=suffix == ".py")
    run = write(traced, examples[-1], *paths)
    error = 0.0
    for inputs, theirs in zip(checks, expected, strict=True):
        ours = run(inputs)
        found = max(relative_error(ours[name], theirs[name]) for name in theirs)
        if found > TOLERANCE:
            found, note = _by_layer(net, traced, write, examples[-1], inputs, len(paths), found)
            notes = [*notes, note]
        error = max(error, found)
    if not any(top.isfinite().any() for tops in expected for top in tops.values()):
        notes = [*notes, "No output was finite on the made-up inputs, so the check says little."]
    return Exported((), traced.input_shapes, tuple(graph.outputs), error, tuple(notes))


def _run(net: Net, inputs: Tensors) -> Tensors:
    _forget(net)
    return net(**inputs)


def _forget(net: Net) -> None:
    for layer in net.layers:
        if isinstance(layer, Recurrent):
            layer.carried.zero_()


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    """The largest difference, as a share of the largest value, if that is not 0."""
    if ours.shape != theirs.shape:
        return math.inf
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    if not differs.any():
        return 0.0
    largest = float(theirs.abs().nan_to_num(0, 0).max())
    return float((ours - theirs)[differs].abs().nan_to_num(math.inf).max()) / (largest or 1)


def _by_layer(
    net: Net,
    traced: Trace,
    write: Format,
    example: Tensors,
    inputs: Tensors,
    files: int,
    error: float,
) -> tuple[float, str]:
    """The outputs differ. Name the layer at fault, or else show that rounding is the cause."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(files)]
        blobs = write(traced.with_every_blob(), example, *paths)(inputs)
    _forget(net)
    worst = 0.0
    for step in traced.steps:
        tops = several(step.node.op(*(blobs[f"#{value}"] for value in step.node.bottoms)))
        for value, top in zip(step.node.tops, tops, strict=True):
            worst = max(worst, relative_error(blobs[f"#{value}"], top))
        if worst > TOLERANCE:
            raise NotExportable(f"{step.place}: its export differs from it by {worst:.1e}.")
    chooses = any(x.name in _CHOICES for step in traced.steps for x in history(step.tops))
    if error > 100 * TOLERANCE and not chooses:
        raise NotExportable(
            f"{net.source}: the export's outputs differ by {error:.1e}, though each layer agrees "
            f"within {worst:.1e}. The net magnifies rounding; check its weights."
        )
    return worst, (
        f"The net magnifies rounding, or meets near-ties: on one input its outputs differed by "
        f"{error:.1e}. There, the error given is that of each layer on the export's own bottoms."
    )
