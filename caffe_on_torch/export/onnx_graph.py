"""A trace as an ONNX model, with Caffe's names on its nodes and blobs."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx
import torch
from onnx import helper

from caffe_on_torch import __version__
from caffe_on_torch.errors import located
from caffe_on_torch.export.names import Names
from caffe_on_torch.export.symbols import NotExportable, Size, Symbol, Traced, history
from caffe_on_torch.export.tracing import Trace
from caffe_on_torch.proto import wire
from caffe_on_torch.proto.binary import SIZE_LIMIT

OPSET, _IR_VERSION = 18, 8
_MOST_WEIGHT_BYTES = SIZE_LIMIT - 2**24  # the rest is for the nodes
# By torch's name for an operation: a function of the Writer and torch's arguments. It gives the
# name of the result, a list of names, or a symbol that computes the same.
CONVERTERS: dict[str, Callable[..., Any]] = {}


class Name(str):
    """A value in the ONNX graph."""


def onnx_type(dtype: torch.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)


class Writer:
    """The nodes so far. A Size is a tensor of one value on one axis."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}
        self.names = Names()
        self.scope = ""
        self.result: Any = None  # the symbol being converted
        self.norm_axes: dict[str, int] = {}  # for the result of each BatchNormalization
        self._written: dict[int, Any] = {}
        self._known: dict[Any, Name] = {}

    def op(self, kind: str, *inputs: Any, outputs: int = 0, **attributes: Any) -> Any:
        """Add a node. Inputs are symbols, names, None, or lists of whole numbers and Sizes."""
        given = [self.value(x) for x in inputs]
        while given and not given[-1]:
            given.pop()
        made = [Name(self.names.new(f"{self.scope}/{kind}")) for _ in range(outputs or 1)]
        self.nodes.append(helper.make_node(kind, given, made, made[0], **attributes))
        return made if outputs else made[0]

    def value(self, x: Any) -> Any:
        if x is None or isinstance(x, Name):
            return x or ""
        if not isinstance(x, Symbol):
            if not any(isinstance(item, Size | Name) for item in x):
                return self.literal(x, torch.int64)
            parts = [item if isinstance(item, Size | Name) else [item] for item in x]
            return self.op("Concat", *parts, axis=0) if len(parts) > 1 else self.value(parts[0])
        if x.serial not in self._written:
            self._written[x.serial] = self._convert(x)
        return self._written[x.serial]

    def bind(self, symbol: Symbol, name: Name) -> None:
        self._written[symbol.serial] = name

    def literal(self, value: Any, dtype: torch.dtype) -> Name:
        key = (repr(value), dtype)
        if key not in self._known:
            self._known[key] = self.constant(torch.tensor(value, dtype=dtype).numpy(), "constant")
        return self._known[key]

    def constant(self, array: Any, name: str) -> Name:
        name = Name(self.names.new(f"{self.scope}/{name}"))
        self.constants[name] = array
        return name

    def typed(self, x: Any, dtype: torch.dtype) -> Any:
        """A tensor, Size or number as a tensor of this type; the last two have no axes."""
        if not isinstance(x, Symbol):
            return None if x is None else self.literal(x, dtype)
        name = self.op("Squeeze", x, [0]) if isinstance(x, Size) else self.value(x)
        return name if dtype_of(x) == dtype else self.op("Cast", name, to=onnx_type(dtype))

    def _convert(self, symbol: Symbol) -> Any:
        if symbol.constant and isinstance(symbol, Traced):
            return self._folded(symbol)
        if symbol.op == "part":
            return self.value(self.value(symbol.args[0])[symbol.args[1]])
        converter = CONVERTERS.get(symbol.op) or CONVERTERS.get(symbol.name.removesuffix("_"))
        try:
            inspect.signature(converter).bind(self, *symbol.args, **symbol.kwargs)  # type: ignore[arg-type]
        except TypeError:
            raise unsupported(
                symbol.name + (" with these arguments" if converter else "")
            ) from None
        assert converter is not None
        outer, self.result = self.result, symbol
        made = converter(self, *symbol.args, **symbol.kwargs)
        self.result = outer
        return made if isinstance(made, list) else self.value(made)

    def _folded(self, symbol: Traced) -> Name:
        tensor = symbol.examples[0]
        if id(tensor) not in self._known:  # layers may share it
            stems = [x.args[0] for x in history([symbol]) if x.op == "weight"]
            stem = stems[0] if len(stems) == 1 else "constant"
            self._known[id(tensor)] = self.constant(tensor.detach().numpy(), stem)
            self._known[id(tensor), "kept alive"] = tensor
        return self._known[id(tensor)]


def dtype_of(x: Any) -> torch.dtype:
    if isinstance(x, Traced):
        return x.dtype
    return torch.float32 if isinstance(x.examples[0], float) else torch.int64


def unsupported(what: str) -> NotExportable:
    return NotExportable(f"it uses {what}, for which there is no ONNX form here. Try .pt2 or .py.")


def to_onnx(trace: Trace) -> tuple[list[wire.Chunk], dict[str, str], dict[str, str]]:
    """The file's bytes, and its name for each input and for each output."""
    graph, writer = trace.graph, Writer()
    inputs = {name: writer.names.new(name) for name in graph.inputs}
    outputs = {name: writer.names.new(name) for name in graph.outputs}
    values = {value: Name(inputs[name]) for name, value in graph.inputs.items()}
    # A blob's name goes to its last value, as in Caffe.
    blobs = {graph.values[v].name: v for step in trace.steps for v in step.node.tops}
    blobs = {writer.names.new(name): v for name, v in blobs.items() if name not in outputs}
    for step in trace.steps:
        writer.scope, first = step.layer.spec.name if step.layer else "alias", len(writer.nodes)
        for bottom, value in zip(step.bottoms, step.node.bottoms, strict=True):
            writer.bind(bottom, values[value])
        with located(step.place):
            # In order, so that a long recurrence needs no deep recursion.
            for symbol in history(step.tops):
                if not (symbol.constant or isinstance(symbol, Size)):
                    writer.value(symbol)
            values.update(zip(step.node.tops, map(writer.value, step.tops), strict=True))
        if len(writer.nodes) == first + 1:
            writer.nodes[-1].name = writer.scope

    renamed: dict[str, str] = {}
    made = {name for node in writer.nodes for name in node.output}
    for name, value in graph.outputs.items():
        if values[value] in made and values[value] not in renamed:
            renamed[values[value]] = outputs[name]
        else:
            writer.nodes.append(helper.make_node("Identity", [values[value]], [outputs[name]]))
    for name, value in blobs.items():
        if values[value] in made:
            renamed.setdefault(values[value], name)
    nodes = _join_batch_norms(writer, [values[value] for value in graph.outputs.values()])
    nodes = _needed(_renamed(nodes, renamed), outputs.values())
    return _model(trace, nodes, writer.constants, inputs, outputs), inputs, outputs


def _renamed(nodes: list[Any], renamed: dict[str, str]) -> list[Any]:
    names = Names()
    for node in nodes:
        node.name = names.new(node.name or node.op_type)
        for field in node.input, node.output:
            field[:] = [renamed.get(name, name) for name in field]
    return nodes


def _needed(nodes: list[Any], outputs: Iterable[str]) -> list[Any]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    return kept[::-1]


def _join_batch_norms(writer: Writer, outputs: Iterable[str]) -> list[Any]:
    """Caffe's BatchNorm and Scale are one BatchNormalization."""
    reads = Counter([*outputs, *(name for node in writer.nodes for name in node.input)])
    norms: dict[str, tuple[Any, int]] = {}
    kept = []
    for node in writer.nodes:
        follows = node.op_type in ("Mul", "Add") and node.input[0] in norms
        if follows and reads[node.input[0]] == 1 and node.input[1] in writer.constants:
            norm, axes = norms[node.input[0]]
            scale, bias, operand = (writer.constants[x] for x in (*norm.input[1:3], node.input[1]))
            if operand.shape == (len(scale), *[1] * (axes - 2)):
                by, writer.scope = operand.ravel(), norm.name
                joined = (scale * by, bias * by) if node.op_type == "Mul" else (scale, bias + by)
                norm.input[1:3] = list(map(writer.constant, joined, ("scale", "bias")))
                norm.output[0] = node.output[0]
                norms[node.output[0]] = norm, axes
                continue
        if node.op_type == "BatchNormalization":
            norms[node.output[0]] = node, writer.norm_axes[node.output[0]]
        kept.append(node)
    return kept


def _model(
    trace: Trace,
    nodes: list[Any],
    constants: dict[str, Any],
    inputs: dict[str, str],
    outputs: dict[str, str],
) -> list[wire.Chunk]:
    used = {name: constants[name] for node in nodes for name in node.input if name in constants}
    if (size := sum(array.nbytes for array in used.values())) > _MOST_WEIGHT_BYTES:
        raise NotExportable(
            f"the net's weights take {size} bytes; one ONNX file holds 2 GiB. Use .pt2 or .py."
        )
    batches = [
        trace.values[value].shape[axis].examples
        for name, value in trace.graph.inputs.items()
        for axis, label in trace.axes[name].items()
        if label == "batch"
    ]

    def output_shape(name: str, value: int) -> Iterator[int | str]:
        symbol, built = trace.values[value], trace.graph.values[value].shape
        for axis, size in enumerate(symbol.shape):
            if not isinstance(size, Size):
                yield size
            elif not symbol.ragged:
                yield "batch" if size.examples in batches else f"{name}_{axis}"
            else:
                # Where a count follows from values, layers give it as 1 or have it first.
                fixed = axis and built[axis] > 1 and set(size.examples) == {built[axis]}
                yield built[axis] if fixed else f"{name}_{axis}"

    def describe(name: str, shape: Iterable[int | str]) -> Any:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, list(shape))

    graph = helper.make_graph(
        nodes,
        trace.name or "net",
        [describe(inputs[name], shape) for name, shape in trace.input_shapes.items()],
        [describe(outputs[x], output_shape(x, v)) for x, v in trace.graph.outputs.items()],
    )
    model = onnx.ModelProto(
        ir_version=_IR_VERSION,
        opset_import=[helper.make_opsetid("", OPSET)],
        producer_name="caffe-on-torch",
        producer_version=__version__,
    )
    initializers = [_initializer(name, array) for name, array in used.items()]
    return _spliced(model, "graph", [_spliced(graph, "initializer", initializers)])


def _initializer(name: str, array: Any) -> list[wire.Chunk]:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    header = onnx.TensorProto(name=name, data_type=kind, dims=array.shape)
    return _spliced(header, "raw_data", [[array.ravel().view("u1").data]])


def _spliced(message: Any, field: str, values: list[list[wire.Chunk]]) -> list[wire.Chunk]:
    """Weights go straight to the file. Through protobuf, copying them is most of an export."""
    number = message.DESCRIPTOR.fields_by_name[field].number
    return wire.splice(message.SerializeToString(), number, values)
