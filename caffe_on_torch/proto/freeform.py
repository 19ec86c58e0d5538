"""Prototxt without a schema, for the options of users' own layers."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from google.protobuf import text_format

from caffe_on_torch.errors import DefinitionError, did_you_mean, located
from caffe_on_torch.proto import schema

STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
_TOKEN = re.compile(rf"#[^\n]*|((?:(?:{STRING})\s*+)++|[\w.+-]++|\S)")
_CLOSERS = {"{": "}", "<": ">"}


@dataclass(frozen=True)
class Field:
    """A field as written, at text[start:end]. A value is a token, or a block with its brackets."""

    name: str
    values: list[str]
    start: int
    end: int


def fields(text: str, start: int = 0, end: int | None = None) -> Iterator[Field]:
    """The outermost fields of text[start:end]."""
    matches = (m for m in _TOKEN.finditer(text, start, len(text) if end is None else end) if m[1])
    tokens = (match for match in matches if match[0] not in (",", ";", ":"))

    def take() -> re.Match[str]:
        if (token := next(tokens, None)) is None:
            raise DefinitionError("a value or a closing bracket is missing.")
        return token

    def finish(first: re.Match[str]) -> tuple[str, int]:
        last, depth = first, int(first[0] in _CLOSERS)
        while depth:
            last = take()
            depth += (last[0] in _CLOSERS) - (last[0] in _CLOSERS.values())
        value = text[first.start() : last.end()].rstrip()
        return value, first.start() + len(value)

    for name in tokens:
        if not name[0].isidentifier():
            raise DefinitionError(f"{name[0][:40]!r} stands where a field's name should be.")
        if (token := take())[0] != "[":
            value, stop = finish(token)
            yield Field(name[0], [value], name.start(), stop)
            continue
        values = []
        while (token := take())[0] != "]":
            values.append(finish(token)[0])
        yield Field(name[0], values, name.start(), token.end())


def is_block(value: str) -> bool:
    return value[0] in _CLOSERS


def read_options(text: str, defaults: Mapping[str, Any]) -> SimpleNamespace:
    """The fields of `text` as attributes, each of its default's kind. See `Layer.read_param`."""
    given: dict[str, list[str]] = {}
    for field in fields(text):
        if field.name not in defaults:
            advice = did_you_mean(field.name, defaults) or f" It has {', '.join(defaults)}."
            raise DefinitionError(f"there is no field {field.name!r}.{advice}")
        given.setdefault(field.name, []).extend(field.values)
    options = SimpleNamespace()
    for name, default in defaults.items():
        with located(name):
            setattr(options, name, _option(given.get(name, []), default))
    return options


def _option(values: list[str], default: Any) -> Any:
    if isinstance(default, list):
        if len(default) == 1 and isinstance(default[0], type | dict):
            return [_convert(value, default[0]) for value in values]
        return [_convert(value, default[0] if default else float) for value in values] or default
    if len(values) > 1:
        raise DefinitionError(f"it takes one value, but {len(values)} are given.")
    if values or isinstance(default, dict):
        return _convert(values[0] if values else "{}", default)
    if isinstance(default, type):
        raise DefinitionError("it is required, and missing.")
    return default


def _convert(value: str, like: Any) -> Any:
    kind = like if isinstance(like, type) else type(like)
    try:
        if kind is dict and is_block(value):
            return read_options(value[1:-1], like)
        if hasattr(kind, "DESCRIPTOR") and is_block(value):
            return text_format.Parse(value[1:-1], kind())
        if kind is str and value.isidentifier():
            return value  # as an enum's values are written
        if kind is str:
            return text_format.Parse(f"name: {value}", schema.NetParameter()).name
        if kind is int:
            return text_format.ParseInteger(value, is_signed=True, is_long=True)
        if kind is float:
            return text_format.ParseFloat(value)
        if kind is bool:
            return text_format.ParseBool(value)
    except (ValueError, text_format.ParseError) as error:
        if is_block(value):
            raise DefinitionError(f"it is not a valid {kind.__name__}: {error}") from None
    raise DefinitionError(f"{value[:40]} is not of the type {kind.__name__}.")
