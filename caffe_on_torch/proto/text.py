"""Prototxt in and out."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf import text_encoding, text_format
from google.protobuf.descriptor import FieldDescriptor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.files import StrPath, reading, replacing
from caffe_on_torch.limits import DEEPEST_NESTING, MOST_LAYERS
from caffe_on_torch.proto import forks, freeform, schema
from caffe_on_torch.proto.schema import Message

_TOKEN = re.compile(
    rf"""(?P<comment>\#[^\n]*)
      | (?P<string>{freeform.STRING})
      | (?P<minus>-[ \t]+)
      | (?P<flag>:[ \t]*0(?:[xX]0*|0*)[01]\b(?!\.))
      | (?P<word>[A-Za-z_]\w*)
      | (?P<open>[{{<]) | (?P<close>[}}>]) | (?P<newline>\n)""",
    re.VERBOSE | re.ASCII,
)
_ESCAPE = re.compile(r"\\(.)")
_NOT_UTF8 = "a string is not valid UTF-8. Save the file as UTF-8."
_WHOLE_FILES = {"NetParameter": "a net", "SolverParameter": "a solver"}
_BUILT_IN = forks.BVLC_TYPES | forks.FORK_TYPES


@dataclass(frozen=True)
class Origin:
    """Where a message was written, for errors.

    `lines` maps a path of field names, such as "net_param.layer", to each line that it is on.
    """

    name: str
    lines: dict[str, list[int]] = field(default_factory=dict)

    def at(self, path: str, index: int = 0) -> str:
        """`file:line` of a field, or just the file if it was not written there."""
        lines = self.lines.get(path, [])
        return f"{self.name}:{lines[index]}" if 0 <= index < len(lines) else self.name


def read_prototxt(path: StrPath, message: Message) -> Origin:
    """Fill `message` from a text file."""
    with reading(path, DefinitionError) as file:
        # Caffe reads bytes, so comments may be in any encoding.
        text = file.read_text(encoding="utf-8-sig", errors="surrogateescape")
    return parse_prototxt(text, message, str(path))


def parse_prototxt(text: str, message: Message, name: str = "<text>") -> Origin:
    """Fill `message` from text, accepting what the C++ parser in Caffe accepts."""
    if re.search(r"[\x00-\x08]", re.sub(r"#[^\n]*", "", text[:4096])):
        raise DefinitionError(
            f"{name}: this is a binary or UTF-16 file, where a prototxt was expected. "
            "Give the text definition, saved as UTF-8."
        )
    text, lines = _scan(text, name)
    try:
        try:
            text_format.Parse(text, message)
        except text_format.ParseError:
            message.Clear()
            text_format.Parse(_set_own_params_aside(text, name), message)
    except text_format.ParseError as error:
        rows = text.split("\n")
        line = error.GetLine() or len(rows)
        raise DefinitionError(f"{name}:{line}: {_explain(str(error), rows[line - 1])}") from None
    if missing := message.FindInitializationErrors():
        raise DefinitionError(f"{name}: required fields are missing: {', '.join(missing)}.")
    return Origin(name, lines)


def _scan(text: str, name: str) -> tuple[str, dict[str, list[int]]]:
    """Respell what only C++ accepts, and note the lines of top-level fields and of layers."""
    lines: dict[str, list[int]] = defaultdict(list)
    enclosing: list[str] = []
    line, word, layers = 1, "", 0

    def visit(match: re.Match[str]) -> str:
        nonlocal line, word, layers
        token = match[0]
        match match.lastgroup:
            case "newline":
                line += 1
            case "word":
                word = token
                if not enclosing or word in ("layer", "layers"):
                    lines[".".join([*enclosing[:2], word])].append(line)
            case "open":
                enclosing.append(word)
                layers += word in ("layer", "layers")
                if len(enclosing) > DEEPEST_NESTING or layers > MOST_LAYERS:
                    raise DefinitionError(
                        f"{name}:{line}: a file may have at most {MOST_LAYERS} layers, and blocks "
                        f"at most {DEEPEST_NESTING} deep. Check its brackets."
                    )
            case "close" if enclosing:
                word = enclosing.pop()
            case "comment":
                return ""
            case "minus":
                return "-"
            case "flag" if word in _BOOLEAN_FIELDS:
                return f": {token[-1]}"
            case "string":
                return _ESCAPE.sub(lambda escape: "?" if escape[1] == "?" else escape[0], token)
        return token

    text = _TOKEN.sub(visit, text)
    if stray := re.search("[\ud800-\udfff]", text):
        line = text.count("\n", 0, stray.start()) + 1
        raise DefinitionError(f"{name}:{line}: {_NOT_UTF8}")
    return text, dict(lines)


def _set_own_params_aside(text: str, name: str) -> str:
    """In layers of types that we lack, quote what the schema cannot hold. Lines stay in place."""
    try:
        layers = list(_layers(text, 0, len(text)))
    except DefinitionError:
        return text  # protobuf will say what is wrong, and on which line
    pieces, done, old_types = [], 0, []
    for layer, parts in layers:
        kind = next((value for x in parts if x.name == "type" for value in x.values), "")
        if layer.name == "layers":
            if kind.isidentifier() and kind not in schema.V1LayerParameter.LayerType.keys():  # noqa: SIM118
                line = text.count("\n", 0, layer.start) + 1
                old_types.append((kind, f"{name}:{line}"))
        elif kind and kind.strip("\"'") not in _BUILT_IN:
            for part in parts:
                source = text[part.start : part.end]
                if part.name.endswith("_param") and not _suits_schema(source):
                    own = schema.UnparsedBlock(name=part.name, text=source)
                    quoted = f"unparsed {{ {' '.join(_format_fields(own))} }}"
                    pieces += [text[done : part.start], quoted, "\n" * source.count("\n")]
                    done = part.end
    if old_types:
        raise forks.unknown_types(old_types, schema.V1LayerParameter.LayerType.keys())
    return "".join([*pieces, text[done:]])


def _layers(
    text: str, start: int, end: int, nested: bool = False
) -> Iterator[tuple[freeform.Field, list[freeform.Field]]]:
    """Each layer of a net, or of the nets within a solver, with its own fields."""
    for outer in freeform.fields(text, start, end):
        if len(outer.values) == 1 and freeform.is_block(outer.values[0]):
            inside = outer.end - len(outer.values[0]) + 1, outer.end - 1
            if outer.name in ("layer", "layers"):
                yield outer, list(freeform.fields(text, *inside))
            elif outer.name.endswith("net_param") and not nested:
                yield from _layers(text, *inside, nested=True)


def _suits_schema(source: str) -> bool:
    try:
        return text_format.Parse(source, schema.LayerParameter()).IsInitialized()
    except text_format.ParseError:
        return False


_BOOLEAN_FIELDS = {
    field.name
    for message in schema.DESCRIPTOR.message_types_by_name.values()
    for field in message.fields
    if field.type == FieldDescriptor.TYPE_BOOL
}


def _explain(problem: str, line: str) -> str:
    """Reword protobuf's complaint, and suggest the nearest valid name."""
    problem = re.sub(r"^\d+:\d+ : ('.*?': )?", "", problem, flags=re.DOTALL)
    if match := re.match(r'Message type "caffe\.(\w+)" has no field named "(.*)"', problem):
        return f"{match[1]} has no field {match[2]!r}.{_advice_on_field(match[1], match[2])}"
    if problem.endswith(": [") and (match := re.search(r"(\w+)\s*:\s*\[", line)):
        return f"{match[1]} takes one value, not a list."
    if match := re.match(r'Enum type "(.*)" has no value named (.*)\.', problem):
        values = schema.DESCRIPTOR.pool.FindEnumTypeByName(match[1]).values_by_name
        return f"{match[2]} is not one of {', '.join(values)}, written without quotes."
    if "codec can't" in problem:
        return _NOT_UTF8
    return problem.encode("ascii", "backslashreplace").decode()[:300]


def _advice_on_field(message: str, name: str) -> str:
    types = schema.DESCRIPTOR.message_types_by_name
    if message in _WHOLE_FILES:
        (other,) = _WHOLE_FILES.keys() - {message}
        if name in types[other].fields_by_name:
            return f" That is a field of {_WHOLE_FILES[other]}; give {_WHOLE_FILES[message]} here."
    return forks.advice_on_field(name, types[message].fields_by_name)


def format_prototxt(message: Message) -> str:
    """The text that Caffe writes for `message`."""
    return "".join(f"{line}\n" for line in _format_fields(message))


def block_text(layer: Message, name: str) -> str:
    """What is between the brackets of a layer's `*_param` block; nothing if it is absent."""
    found = [format_prototxt(value) for field, value in layer.ListFields() if field.name == name]
    for own in layer.unparsed:
        for part in freeform.fields(own.text) if own.name == name else ():
            if not all(map(freeform.is_block, part.values)):
                raise DefinitionError("it must be a block, in brackets.")
            found += [value[1:-1] for value in part.values]
    if len(found) > 1:
        raise DefinitionError("the layer has several such blocks. Keep one.")
    return "".join(found)


def write_prototxt(path: StrPath, message: Message) -> None:
    with replacing(path, DefinitionError) as scratch:
        scratch.write_bytes(format_prototxt(message).encode())


def _format_fields(message: Message) -> Iterator[str]:
    # Python's own printer spells numbers differently from C++ (1.0 for 1).
    for descriptor, value in message.ListFields():
        for item in value if hasattr(value, "extend") else [value]:
            if descriptor.name == "unparsed":
                yield item.text
            elif descriptor.message_type:
                yield f"{descriptor.name} {{"
                yield from (f"  {line}" for line in _format_fields(item))
                yield "}"
            else:
                yield f"{descriptor.name}: {format_value(descriptor, item)}"


def format_value(descriptor: Any, value: Any) -> str:
    """One value of a field that is not a message."""
    match descriptor.type:
        case FieldDescriptor.TYPE_ENUM:
            return descriptor.enum_type.values_by_number[value].name
        case FieldDescriptor.TYPE_BOOL:
            return "true" if value else "false"
        case FieldDescriptor.TYPE_STRING | FieldDescriptor.TYPE_BYTES:
            return f'"{text_encoding.CEscape(value, as_utf8=False)}"'
        case FieldDescriptor.TYPE_FLOAT:
            short = f"{value:.6g}"
            return short if np.float32(short) == value else f"{value:.9g}"
        case FieldDescriptor.TYPE_DOUBLE:
            short = f"{value:.15g}"
            return short if float(short) == value else f"{value:.17g}"
    return str(value)
