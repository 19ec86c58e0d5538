"""Running a net on a dump of another runtime's blobs, and finding where the two part."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from caffe_on_torch.blob import to_array
from caffe_on_torch.errors import CaffeError, DataError, WeightsError, did_you_mean, located
from caffe_on_torch.files import StrPath
from caffe_on_torch.inspection.dumps import Dump
from caffe_on_torch.inspection.kinds import Report
from caffe_on_torch.layers import Layer
from caffe_on_torch.net import Net, NetBuilder
from caffe_on_torch.net.entries import Entry, filter_layers, insert_splits
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.schema import Message


def compare(
    model: StrPath,
    weights: Iterable[StrPath],
    dump: StrPath,
    *,
    tolerance: float = 1e-4,
    phase: str | int = "TEST",
    level: int = 0,
    stages: Iterable[str] = (),
    device: torch.device | str = "cpu",
) -> Report:
    """`dump` is an .npz with the net's inputs, and the last value of any of its other blobs.

    A blob's error is its largest difference, over the dump's largest magnitude.
    """
    if not 0 <= tolerance < np.inf:
        raise CaffeError(f"the tolerance is {tolerance}; give a finite number from 0 up.")
    builder = NetBuilder(model)
    entries = filter_layers(builder.definition, builder.state(phase, level, stages))
    written = {name: None for entry in entries for name in entry.spec.top}
    entries = insert_splits(entries)
    with Dump(dump) as arrays:
        plan = _Plan(entries, arrays)
        net = plan.build(builder.definition, phase).to(device)
        if paths := list(weights):
            with plan.naming_unexpected_inputs():
                net.load_weights(*paths)
        elif any(layer.blobs for node in net.graph.nodes for layer in node.layers):
            raise WeightsError(f"{model}: this net has weights. Give the file that holds them.")
        inputs = (np.array(plan.inputs[name], np.float32) for name in net.graph.inputs)
        with torch.no_grad():
            ours = net(*(torch.from_numpy(array).to(device) for array in inputs))
        rows = [
            {"blob": name, "layers": [layer.spec.name for layer in layers]}
            | _measure(to_array(ours[name]), arrays.read(name), tolerance)
            for name, layers in _since_last_blob(net.graph)
        ]
        known = {name for entry in entries for name in entry.spec.top}
        unknown = [name for name in arrays.names if name not in known]
        absent = [name for name in written if name not in arrays.names]

    first = next((row for row in rows if not row["agrees"]), None)
    notes = [
        f"The net has no blob {name!r}.{did_you_mean(name, absent)}" for name in unknown
    ] + plan.notes
    return {
        "inputs": list(plan.inputs),
        "tolerance": tolerance,
        # A Split's top that agrees repeats its bottom's row.
        "blobs": [row for row in rows if row["blob"] in written or not row["agrees"]] or rows,
        "not_in_dump": absent,
        "agrees": first is None,
        "first_blob": first and first["blob"],
        "first_layers": first["layers"] if first else [],
        "notes": notes,
    }


def verdict(report: Report) -> str:
    """The outcome of `compare`, in a sentence."""
    if report["agrees"]:
        worst = max(row["error"] for row in report["blobs"])
        return f"Every compared blob agrees. The largest error is {worst:.2g}."
    layers = ", ".join(map(repr, report["first_layers"]))
    which = "layer" if len(report["first_layers"]) == 1 else "one of the layers"
    return f"The first blob to depart is {report['first_blob']!r}, at {which} {layers}."


class _Plan:
    """The layers that can run on a dump's inputs, with Inputs in place of data layers."""

    def __init__(self, entries: list[Entry], arrays: Dump) -> None:
        self.inputs: dict[str, NDArray[Any]] = {}
        self.unexpected: dict[str, list[int]] = {}  # shapes that the prototxt does not give
        self.entries: list[Entry] = []
        self.notes: list[str] = []
        self.dump = arrays.path
        made: dict[str, None] = {}
        lacking: list[str] = []
        for entry in entries:
            spec, tops = schema.clone(entry.spec), list(entry.spec.top)
            if not spec.bottom and not _is_fixed(spec, arrays):
                fed = {name: arrays.read(name) for name in tops if name in arrays.names}
                lacking += [name for name in tops if name not in fed]
                self.inputs |= fed
                declared = [tuple(shape.dim) for shape in spec.input_param.shape]
                self.unexpected |= {
                    k: [*x.shape] for k, x in fed.items() if x.shape not in declared
                }
                spec = schema.LayerParameter(name=spec.name, type="Input", top=list(fed))
                for array in fed.values():
                    spec.input_param.shape.add(dim=array.shape)
                runs = bool(fed)
            else:
                runs = all(name in made for name in spec.bottom)
            for name in tops:
                made.pop(name, None)
            if runs:
                made |= dict.fromkeys(spec.top)
                self.entries.append(Entry(spec, entry.line, []))
        self.outputs = [name for name in made if name in arrays.names and name not in self.inputs]
        if not self.outputs:
            raise DataError(
                f"{self.dump}: there is nothing to compare. "
                + (f"It lacks the inputs {lacking}. " if lacking else "")
                + f"It has {list(arrays.names)[:10]}. Save the inputs and at least one other blob, "
                "under their names in the prototxt."
            )
        tops = [name for entry in entries for name in entry.spec.top]
        if skipped := [name for name in arrays.names if name in tops and name not in made]:
            self.notes.append(f"Without the inputs {lacking}, {skipped} cannot be compared.")
        self.notes += [
            f"A layer overwrites the input {name!r}. The dump must hold it as it was before."
            for name in self.inputs
            if tops.count(name) > 1
        ]

    def build(self, definition: NetDefinition, phase: str | int) -> Net:
        param = schema.NetParameter(name=definition.param.name)
        for entry in self.entries:
            for field in ("include", "exclude", "loss_weight"):
                entry.spec.ClearField(field)
            param.layer.append(entry.spec)
        runnable = NetDefinition(param, definition.source, [entry.line for entry in self.entries])
        with self.naming_unexpected_inputs():
            return NetBuilder(runnable).build(phase, outputs=self.outputs)

    def naming_unexpected_inputs(self) -> AbstractContextManager[None]:
        """A dump in another order of axes would otherwise be blamed on the net or its weights."""
        where = f"with the inputs {self.unexpected} of {self.dump}, taken as N, C, H, W"
        return located(where) if self.unexpected else nullcontext()


def _is_fixed(spec: Message, arrays: Dump) -> bool:
    """Whether a layer without bottoms gives the same tops in any runtime."""
    if spec.type == "DummyData" and not any(name in arrays.names for name in spec.top):
        return all(filler.type == "constant" for filler in spec.dummy_data_param.data_filler)
    return spec.type == "Parameter"


def _since_last_blob(graph: Graph) -> Iterator[tuple[str, list[Layer]]]:
    """Each output in running order, with the layers between it and the outputs before it."""
    makers = {top: index for index, node in enumerate(graph.nodes) for top in node.tops}
    compared = set(graph.outputs.values())
    for name, output in sorted(graph.outputs.items(), key=lambda item: item[1]):
        reached, waiting = set(), [output]
        while waiting:
            if (index := makers.get(waiting.pop())) is not None and index not in reached:
                reached.add(index)
                waiting += [value for value in graph.nodes[index].bottoms if value not in compared]
        layers = [layer for index in sorted(reached) for layer in graph.nodes[index].layers]
        yield name, [layer for layer in layers if layer.spec.type != "Split"] or layers


def _measure(ours: NDArray[Any], theirs: NDArray[Any], tolerance: float) -> Report:
    row = {"shape": ours.shape, "max_difference": None, "error": None, "agrees": False}
    # Old Caffes, and some runtimes, pad shapes with axes of size 1.
    if ours.squeeze().shape != theirs.squeeze().shape:
        return row | {"note": f"the dump has shape {list(theirs.shape)}"}
    ours, theirs, note = ours.ravel(), theirs.ravel(), ""
    finite = np.isfinite(ours) & np.isfinite(theirs)
    same = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    if not finite.all():
        counts = [int((~np.isfinite(array)).sum()) for array in (ours, theirs)]
        note = f"NaN or inf: {counts[0]} here, {counts[1]} in the dump"
        ours, theirs = ours[finite], theirs[finite]
    theirs = theirs.astype(np.float64)
    difference = float(abs(ours - theirs).max(initial=0))
    error = difference / (float(abs(theirs).max(initial=0)) or 1)
    agrees = same and error <= tolerance
    return row | {"max_difference": difference, "error": error, "agrees": agrees, "note": note}
