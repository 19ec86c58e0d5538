"""A net's definition as a Graphviz picture."""

import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from caffe_on_torch.errors import CaffeError
from caffe_on_torch.extras import require
from caffe_on_torch.files import StrPath, replacing
from caffe_on_torch.plain import printable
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
LAYER_STYLE = {"shape": "box", "fillcolor": "#6495ED", "style": "filled"}
IN_PLACE_STYLE = LAYER_STYLE | {"fillcolor": "#90EE90"}
BLOB_STYLE = {"shape": "octagon", "fillcolor": "#E0E0E0", "style": "filled"}
_TAG_STYLE = {"fillcolor": "#E0E0E0", "color": "none", "width": 0, "height": 0}


def colour_of(layer_type: str) -> str:
    return _COLOURS.get(layer_type, LAYER_STYLE["fillcolor"])


def quoted(*lines: str, separator: str = "\\n") -> str:
    """A DOT string in which no character of the lines has a meaning."""
    table = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    parts = (part for line in lines for part in line.splitlines())
    return '"' + separator.join(printable(part).translate(table) for part in parts) + '"'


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
    for field, sizes in _geometry(param):
        yield f"{field.replace('_', ' ')}: {' x '.join(map(str, sizes))}"


def _geometry(param: Message) -> Iterator[tuple[str, list[int]]]:
    for field, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)):
        prefix, value = field.removesuffix("_size"), getattr(param, field)
        sizes = [value] if isinstance(value, int) else list(value) or [default]
        if param.HasField(f"{prefix}_h"):
            sizes = [getattr(param, f"{prefix}_{side}") for side in "hw"]
        yield field, sizes


def _in_brief(layer: Message) -> str:
    """Such as `Convolution 7x7 /2`."""
    kind, param = layer.type, layer.convolution_param
    if layer.type == "Pooling":
        param = layer.pooling_param
        kind = f"{schema.enum_name(param, 'pool')} Pooling"
        if param.global_pooling:
            return f"global {kind}"
    elif layer.type == "Eltwise":
        return f"Eltwise {schema.enum_name(layer.eltwise_param, 'operation')}"
    elif layer.type == "Python":
        return f"Python {layer.python_param.layer}"
    elif not layer.HasField("convolution_param"):
        return kind
    kernel, stride, _ = (sizes for _, sizes in _geometry(param))
    words = [kind, "x".join(map(str, kernel * 2 if len(kernel) == 1 else kernel))]
    words += ["/" + "x".join(map(str, stride))] if set(stride) != {1} else []
    words += [f"in {param.group} groups"] if getattr(param, "group", 1) > 1 else []
    return " ".join(words)


def width_of(layer: Message) -> str:
    """The number of outputs, or a database's batch size, where the definition states it."""
    if layer.type == "Data":
        return f"Batch {layer.data_param.batch_size}"
    return str(layer.convolution_param.num_output or layer.inner_product_param.num_output or "")


def _runs_in(layer: Message, phase: int) -> bool:
    """Rules about levels and stages leave a layer in the picture."""
    admitted = [not rule.HasField("phase") or rule.phase == phase for rule in layer.include]
    return any(admitted or [True]) and schema.NetStateRule(phase=phase) not in layer.exclude


def _start(name: str, direction: str, **attributes: Any) -> tuple[Any, Any]:
    """The module pydot, and an empty graph."""
    if direction not in _DIRECTIONS:
        raise CaffeError(f"the direction is {direction!r}; use one of {', '.join(_DIRECTIONS)}.")
    pydot = require("pydot", "plot")
    attributes |= {"graph_type": "digraph", "rankdir": direction, "label": quoted(name)}
    return pydot, pydot.Dot("net", **attributes)


def build_graph(
    net: Message,
    direction: str = "LR",
    phase: int | None = None,
    label_edges: bool = True,
    multipliers: bool = False,
) -> Any:
    """A pydot graph of a NetParameter. Nodes are numbered, so that names are only ever labels."""
    pydot, graph = _start(net.name, direction)
    blobs: dict[str, str] = {}

    def blob(name: str) -> str:
        if name not in blobs:
            blobs[name] = f"blob{len(blobs)}"
            graph.add_node(pydot.Node(blobs[name], label=quoted(name), **BLOB_STYLE))
        return blobs[name]

    for index, layer in enumerate(NetDefinition.from_message(net).param.layer):
        if phase is not None and not _runs_in(layer, phase):
            continue
        node, in_place = f"layer{index}", len(layer.top) == 1 and layer.top == layer.bottom
        style = IN_PLACE_STYLE if in_place else LAYER_STYLE | {"fillcolor": colour_of(layer.type)}
        graph.add_node(pydot.Node(node, label=quoted(*describe(layer, multipliers)), **style))
        for name in layer.bottom:
            graph.add_edge(pydot.Edge(blob(name), node))
        label = quoted(width_of(layer) if label_edges else "")
        for name in layer.top:
            graph.add_edge(pydot.Edge(node, blob(name), label=label))
    return graph


def build_overview(name: str, layers: Iterable[tuple[Message, list[str]]], direction: str) -> Any:
    """A compact graph of layers, each given with a text for each top's shape.

    Blobs get no node, and a layer that works in place joins the box of the one before it. An
    input that is read far from where it is made appears there as a small tag.
    """
    font = {"fontname": "Helvetica"}
    pydot, graph = _start(name, direction, labelloc="t", ranksep=0.25, nodesep=0.2, **font)
    box = {
        "shape": "box",
        "style": '"rounded,filled"',
        "color": '"#777777"',
        "margin": '"0.1,0.04"',
    }
    graph.set_node_defaults(fontsize=10, **box, **font)
    graph.set_edge_defaults(fontsize=9, color='"#555555"', arrowsize=0.6, **font)
    boxes: list[tuple[Message, list[Message], list[str]]] = []
    makers: dict[str, int] = {}
    already_read: set[int] = set()
    for layer, shapes in layers:
        sources = [(makers[blob], blob) for blob in layer.bottom if blob in makers]
        if len(sources) == 1 and layer.top == layer.bottom and sources[0][0] not in already_read:
            first, followers, _ = boxes[sources[0][0]]
            if len(first.top) == 1:
                followers.append(layer)
                continue
        node = f"layer{len(boxes)}"
        for place, (source, blob) in enumerate(sources):
            maker, start = boxes[source][0], f"layer{source}"
            label = {"label": quoted(f" {blob}")} if len(maker.top) > 1 else {}
            if not maker.bottom and any(boxes[other][0].bottom for other, _ in sources):
                # Such as labels, whose lines would run down the whole picture.
                start, label = f"{node}_{place}", {}
                graph.add_node(pydot.Node(start, label=quoted(blob), **_TAG_STYLE))
            graph.add_edge(pydot.Edge(start, node, **label))
            already_read.add(source)
        makers |= dict.fromkeys(layer.top, len(boxes))
        boxes.append((layer, [], shapes))
    for index, (layer, followers, shapes) in enumerate(boxes):
        kinds = [_in_brief(part) for part in (layer, *followers)]
        lines = [layer.name, " + ".join(kinds[:2])]
        lines += ["+ " + " + ".join(kinds[2:])] if kinds[2:] else []
        for top, shape in zip(layer.top, shapes, strict=True):
            lines.append(f"{top}: {shape}" if len(shapes) > 1 else shape)
        colour = _pale(colour_of(layer.type)) if layer.bottom else BLOB_STYLE["fillcolor"]
        graph.add_node(pydot.Node(f"layer{index}", label=quoted(*lines), fillcolor=colour))
    return graph


def _pale(colour: str) -> str:
    return "#" + bytes(255 - (255 - part) // 3 for part in bytes.fromhex(colour[1:])).hex()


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
    if not Path(path).suffix:
        raise CaffeError(f"{path}: end the name with a format, such as .svg, .png or .pdf.")
    picture = render(graph, Path(path).suffix[1:].lower())
    with replacing(path, CaffeError) as scratch:
        scratch.write_bytes(picture)
