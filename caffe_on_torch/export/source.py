"""A trace as PyTorch source that needs nothing of ours."""

import builtins
import inspect
import re
import textwrap
from dataclasses import dataclass

from torch import Tensor, nn

from caffe_on_torch.errors import located
from caffe_on_torch.export.expressions import Expressions, literal
from caffe_on_torch.export.modules import standard_module
from caffe_on_torch.export.names import Identifiers, Names
from caffe_on_torch.export.primitives import PRIMITIVES
from caffe_on_torch.export.symbols import Symbol, history
from caffe_on_torch.export.tracing import Step, Trace
from caffe_on_torch.export.weights import SOURCE_HEADING

_GLOBALS = ("torch", "nn", "F", "Tensor", "Callable", "Path", "Net", "load", "load_file", "self")
_MODULE_ATTRIBUTES = dir(nn.Module())
_FILE = '''\
"""{heading}

`load()` gives it with its weights, in eval mode. It needs only torch and safetensors.
"""

{imports}
from safetensors.torch import load_file
from torch import {from_torch}


class Net(nn.Module):
{comments}

    def __init__(self):
        super().__init__()
{setup}

    def forward({arguments}):
{forward}


def load(weights=None):
    """The net with its weights, which by default are in the .safetensors beside this file."""
    net = Net()
    net.load_state_dict(load_file(weights or Path(__file__).with_suffix(".safetensors")))
    return net.eval()
'''


@dataclass(frozen=True)
class Source:
    text: str
    weights: dict[str, Tensor]  # by key of the state_dict
    inputs: dict[str, str]  # each input's name as an argument


def to_source(trace: Trace) -> Source:
    graph, writer = trace.graph, _Writer()
    variables = Identifiers(_GLOBALS)
    inputs = {name: variables.new(name) for name in graph.inputs}
    held = {value: inputs[name] for name, value in graph.inputs.items()}
    last_read = {v: index for index, step in enumerate(trace.steps) for v in step.node.bottoms}
    last_read |= dict.fromkeys(graph.outputs.values(), len(trace.steps))
    forward = []
    for index, step in enumerate(trace.steps):
        with located(step.place):
            call = writer.add(step, [held[value] for value in step.node.bottoms])
        # A layer that works in place keeps its blob's variable.
        free = {graph.values[v].name: held[v] for v in step.node.bottoms if last_read[v] == index}
        for value in step.node.tops:
            name = graph.values[value].name
            held[value] = free.pop(name) if name in free else variables.new(name)
        forward.append(f"{', '.join(held[value] for value in step.node.tops)} = {call}")
    results = ", ".join(f"{name!r}: {held[value]}" for name, value in graph.outputs.items())

    comments = [f"# The net {trace.name!r}"] if trace.name else []
    for name, shape in trace.input_shapes.items():
        comments.append(f"# Input {inputs[name]}: {list(shape)!r}")
    parts = list(writer.classes.values())
    helpers = [name for name in PRIMITIVES if f"{name}(" in "".join(parts)]
    parts += [inspect.getsource(PRIMITIVES[name]) for name in helpers]
    if any("repeat_while(" in part for part in parts):
        parts.append(inspect.getsource(PRIMITIVES["repeat_while"]))
    imports = ["from collections.abc import Callable"] * any("Callable[" in x for x in parts)
    imports += ["from pathlib import Path", ""]
    code = "".join([*parts, *forward])
    imports += ["import torch"] * ("torch." in code)
    imports += ["import torch.nn.functional as F"] * ("F." in code)
    text = _FILE.format(
        heading=SOURCE_HEADING,
        imports="\n".join(imports),
        from_torch="Tensor, nn" if helpers else "nn",
        comments=_indented(comments, 1),
        setup=_indented(writer.setup, 2),
        arguments=", ".join(["self", *inputs.values()]),
        forward=_indented([*forward, f"return {{{results}}}"], 2),
    )
    return Source("\n\n".join([text, *parts]), writer.weights, inputs)


def _indented(lines: list[str], levels: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * levels)


class _Writer:
    def __init__(self) -> None:
        self.setup: list[str] = []
        self.classes: dict[str, str] = {}  # source, by name
        self.weights: dict[str, Tensor] = {}
        self._attributes = Identifiers(_MODULE_ATTRIBUTES)
        self._class_names = Identifiers([*_GLOBALS, *PRIMITIVES, *dir(builtins)])
        self._by_body: dict[tuple[str, str], str] = {}
        self._owners: dict[int, str] = {}

    def add(self, step: Step, bottoms: list[str]) -> str:
        """Make the layer's attribute. Gives the call of it."""
        known: dict[Symbol, str] = dict(zip(step.bottoms, bottoms, strict=True))
        if step.layer is None:
            return Expressions(step.tops, known).results[0]  # one reshape, for an alias
        attribute = self._attributes.new(step.layer.spec.name or step.layer.spec.type)
        results = [*step.tops, *(step.training_tops or ())]
        weights = [symbol for symbol in history(results) if symbol.op == "weight"]
        built_in = type(step.layer).__module__.startswith("caffe_on_torch.layers.")
        module, names = None, {weight: weight.args[0] for weight in weights}
        if len(results) == 1 and results[0].op == "input":
            module, bottoms = "nn.Identity()", [known[results[0]]]
        elif len(results) == 1 and built_in and (module := standard_module(results[0])):
            given = results[0].args[0]
            # Only a flatten is short and plain enough to stand in the call.
            if given.op == "input" or (given.name == "flatten" and given.args[0].op == "input"):
                bottoms = Expressions([given], known).results
            else:
                module = None
        if module is None:
            unique = Identifiers(_MODULE_ATTRIBUTES)
            names = {weight: unique.new(weight.args[0]) for weight in weights}
            module = self._own_class(step, names)
        renamed = f"  # {step.layer.spec.name!r}" * (not _is_recognisable(attribute, step))
        self.setup.append(f"self.{attribute} = {module}{renamed}")
        for weight, name in names.items():
            self._add_weight(f"{attribute}.{name}", weight.examples[0])
        return f"self.{attribute}({', '.join(bottoms)})"

    def _add_weight(self, key: str, tensor: Tensor) -> None:
        self.weights[key] = tensor
        if (owner := self._owners.setdefault(id(tensor), key)) != key:
            self.setup.append(f"self.{key} = self.{owner}")
        elif isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
            self.setup.append(f"self.{key}.requires_grad_(False)")

    def _own_class(self, step: Step, weights: dict[Symbol, str]) -> str:
        """A class with the layer's calls, shared by all layers that differ only in their blobs."""
        assert step.layer is not None
        count = len(step.bottoms)
        arguments = ["x"] if count == 1 else [f"x{index + 1}" for index in range(count)]
        known: dict[Symbol, str] = dict(zip(step.bottoms, arguments, strict=True))
        known |= {weight: f"self.{name}" for weight, name in weights.items()}

        def body(tops: list[Symbol]) -> list[str]:
            code = Expressions(tops, known)
            return [*code.lines, f"return {', '.join(code.results)}"]

        forward = body([*step.tops])
        if step.training_tops and (training := body([*step.training_tops])) != forward:
            forward = ["if self.training:", *(f"    {line}" for line in training), *forward]
        tensors = {name: weight.examples[0] for weight, name in weights.items()}
        shapes, shape_names = {}, Names()
        setup = ["super().__init__()"]
        for name, tensor in tensors.items():
            alike = len({x.shape for x in tensors.values()}) == 1
            shapes[argument := "shape" if alike else shape_names.new(f"{name}_shape")] = (
                tensor.shape
            )
            dtype = "" if str(tensor.dtype) == "torch.float32" else f", dtype={tensor.dtype}"
            kind = "Parameter" if isinstance(tensor, nn.Parameter) else "Buffer"
            setup.append(f"self.{name} = nn.{kind}(torch.zeros({argument}{dtype}))")
        lines = [f"def forward({', '.join(['self', *arguments])}):", _indented(forward, 1)]
        if tensors:
            start = f"def __init__({', '.join(['self', *shapes])}):"
            lines = [start, _indented(setup, 1), "", *lines]
        key = (step.layer.spec.type, _indented(lines, 1))
        if key not in self._by_body:
            name = self._by_body[key] = self._class_names.new(key[0])
            self.classes[name] = f"class {name}(nn.Module):\n{key[1]}\n"
        sizes = (
            literal(shape[0] if len(shape) == 1 else tuple(shape)) for shape in shapes.values()
        )
        return f"{self._by_body[key]}({', '.join(sizes)})"


def _is_recognisable(attribute: str, step: Step) -> bool:
    assert step.layer is not None
    return re.sub("[/.-]", "_", step.layer.spec.name) == attribute
