"""Reading a fork's prototxt for a look at it: what the schema lacks is noted, and left out."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.files import StrPath, reading
from caffe_on_torch.proto import freeform, schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import Origin, parse_prototxt, read_prototxt

_LONGEST_TEXT = 2**22  # so that a file past the parser's limits is still refused quickly


@dataclass(frozen=True)
class Omission:
    line: str  # `file:line` of its layer, or of itself if it is in none
    layer: str | None
    reason: str
    layer_type: str = ""  # if what was left out is an old format's type


def read_leniently(path: StrPath, message: Message) -> tuple[Origin, list[Omission]]:
    """Like `read_prototxt`, whose error is raised for a file with worse faults."""
    try:
        return read_prototxt(path, message), []
    except DefinitionError:
        with reading(path, DefinitionError) as file:
            pruner = _Pruner(file.read_text("utf-8-sig", "surrogateescape"), str(path))
        if len(pruner.text) > _LONGEST_TEXT:
            raise
        with suppress(DefinitionError):
            text = pruner.pruned(message.DESCRIPTOR)
            if pruner.omissions:
                message.Clear()
                return parse_prototxt(text, message, str(path)), pruner.omissions
        raise


class _Pruner:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        self.omissions: list[Omission] = []
        self._counted, self._line = 0, 1

    def pruned(self, descriptor: Any) -> str:
        """The text without the unknown fields. Lines stay in place."""
        pieces, done = [], 0
        for field in self._unknown(descriptor, 0, len(self.text), None):
            lines = self.text.count("\n", field.start, field.end)
            pieces += [self.text[done : field.start], "\n" * lines]
            done = field.end
        return "".join([*pieces, self.text[done:]])

    def _at(self, field: freeform.Field) -> str:
        self._line += self.text.count("\n", self._counted, field.start)
        self._counted = field.start
        return f"{self.name}:{self._line}"

    def _unknown(
        self, descriptor: Any, start: int, end: int, layer: tuple[str, str] | None
    ) -> Iterator[freeform.Field]:
        for field in freeform.fields(self.text, start, end):
            source, value = self.text[field.start : field.end], "".join(field.values[:1])
            known = descriptor.fields_by_name.get(field.name)
            if known and known.message_type and source.endswith(("}", ">")):
                inside = field.end - len(value) + 1, field.end - 1
                is_layer = layer is None and field.name in ("layer", "layers")
                within = (self._at(field), self._name_in(*inside)) if is_layer else layer
                yield from self._unknown(known.message_type, *inside, within)
            elif reason := _complaint(source, getattr(schema, descriptor.name)):
                is_type = (descriptor.name, field.name) == ("V1LayerParameter", "type")
                line, name = layer or (self._at(field), None)
                old_type = value if is_type and value.isidentifier() else ""
                self.omissions.append(Omission(line, name, reason, old_type))
                yield field

    def _name_in(self, start: int, end: int) -> str:
        for field in freeform.fields(self.text, start, end):
            if field.name == "name":
                return freeform.read_options(self.text[field.start : field.end], {"name": ""}).name
        return ""


def _complaint(source: str, kind: Any) -> str:
    """What is wrong with one field of a message, if anything."""
    with suppress(text_format.ParseError):  # quicker, and required fields may be absent
        text_format.Parse(source.encode(errors="replace"), kind())
        return ""
    try:
        parse_prototxt(source, kind(), "")
    except DefinitionError as error:
        return str(error).partition(": ")[2]
    return ""
