"""A net's definition as a Graphviz picture."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from caffe_on_torch.errors import CaffeError
from caffe_on_torch.extras import require
from caffe_on_torch.files import StrPath, replacing
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.schema import Message

_DIRECTIONS = ("LR", "RL", "TB", "BT")
_COLOURS = {
    "Convolution": "#FF5050",
    "Deconvolution": "#FF5050",
    "Pooling": "#FF9900",
    "InnerProduct": "#CC33FF",
}
_IN_PLACE_COLOUR, _BLOB_COLOUR = "#90EE90", "#E0E0E0"


def colour_of(layer_type: str) -> str:
    return _COLOURS.get(layer_type, "#6495ED")


def _quoted(*lines: str) -> str:
    """A DOT string in which no character of the lines has a meaning."""
    table = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\0": " "})
    plain = (part.translate(table) for line in lines for part in line.splitlines())
    return '"' + "\\n".join(plain) + '"'


def describe(layer: Message, multipliers: bool = False) -> Iterator[str]:
    """The lines of a layer's label."""
    yield layer.name
    if layer.type == "Pooling":
        yield f"({schema.enum_name(layer.pooling_param, 'pool')} Pooling)"
        yield from _window(layer.pooling_param)
    else:
        yield f"({layer.type})"
    if layer.type in ("Convolution", "Deconvolution"):
        yield from _window(layer.convolution_param)
    if multipliers and layer.param:
        yield "lr mult: " + ", ".join(f"{param.lr_mult:g}" for param in layer.param)


def _window(param: Message) -> Iterator[str]:
    if getattr(param, "global_pooling", False):
        yield "global"
        return
    for field, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)):
        prefix, value = field.removesuffix("_size"), getattr(param, field)
        sizes = [value] if isinstance(value, int) else list(value) or [default]
        if param.HasField(f"{prefix}_h"):
            sizes = [getattr(param, f"{prefix}_{side}") for side in "hw"]
        yield f"{field.replace('_', ' ')}: {' x '.join(map(str, sizes))}"


def width_of(layer: Message) -> str:
    """The number of outputs, where the definition states it."""
    return str(layer.convolution_param.num_output or layer.inner_product_param.num_output or "")


def _runs_in(layer: Message, phase: int) -> bool:
    """Rules about levels and stages leave a layer in the picture."""
    admitted = [not rule.HasField("phase") or rule.phase == phase for rule in layer.include]
    return any(admitted or [True]) and schema.NetStateRule(phase=phase) not in layer.exclude


def build_graph(
    net: Message,
    direction: str = "LR",
    phase: int | None = None,
    label_edges: bool = True,
    multipliers: bool = False,
) -> Any:
    """A pydot graph of a NetParameter. Nodes are numbered, so that names are only ever labels."""
    if direction not in _DIRECTIONS:
        raise CaffeError(f"the direction is {direction!r}; use one of {', '.join(_DIRECTIONS)}.")
    pydot = require("pydot", "plot")
    graph = pydot.Dot("net", graph_type="digraph", rankdir=direction, label=_quoted(net.name))
    blobs: dict[str, str] = {}

    def add_node(node: str, label: str, shape: str, colour: str) -> None:
        graph.add_node(pydot.Node(node, label=label, shape=shape, style="filled", fillcolor=colour))

    def blob(name: str) -> str:
        if name not in blobs:
            blobs[name] = f"blob{len(blobs)}"
            add_node(blobs[name], _quoted(name), "octagon", _BLOB_COLOUR)
        return blobs[name]

    for index, layer in enumerate(NetDefinition.from_message(net).param.layer):
        if phase is not None and not _runs_in(layer, phase):
            continue
        node, in_place = f"layer{index}", len(layer.top) == 1 and layer.top == layer.bottom
        colour = _IN_PLACE_COLOUR if in_place else colour_of(layer.type)
        add_node(node, _quoted(*describe(layer, multipliers)), "box", colour)
        for name in layer.bottom:
            graph.add_edge(pydot.Edge(blob(name), node))
        label = _quoted(width_of(layer) if label_edges else "")
        for name in layer.top:
            graph.add_edge(pydot.Edge(node, blob(name), label=label))
    return graph


def render(graph: Any, kind: str) -> bytes:
    """The picture in a format of Graphviz's, such as png or svg; `raw` is the DOT source."""
    source = graph.to_string().encode()
    if kind == "raw":
        return source
    try:
        done = subprocess.run(["dot", f"-T{kind}"], input=source, capture_output=True)
    except FileNotFoundError:
        raise CaffeError("drawing needs the program `dot`. Install Graphviz.") from None
    if done.returncode:
        raise CaffeError(f"Graphviz cannot draw {kind!r}: {done.stderr.decode(errors='replace')}")
    return done.stdout


def save(graph: Any, path: StrPath) -> None:
    """Write the picture in the format that the file's extension names."""
    picture = render(graph, Path(path).suffix[1:].lower())
    with replacing(path, CaffeError) as scratch:
        scratch.write_bytes(picture)
