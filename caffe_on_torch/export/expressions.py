"""Traced calls as lines of Python."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from caffe_on_torch.export.names import Names
from caffe_on_torch.export.symbols import (
    COMPARISONS,
    OPERATORS,
    NotExportable,
    Symbol,
    Training,
    history,
)

_SIGNS = OPERATORS | COMPARISONS
_LONGEST = 60  # a longer expression gets a line of its own
# How tightly each binds, as in Python's grammar. Calls and names bind tightest.
_LEVELS = {"or": 1, "and": 2, "add": 3, "sub": 3, "pow": 6, "neg": 5, "invert": 5}
_LEVELS |= dict.fromkeys(COMPARISONS, 0) | dict.fromkeys(OPERATORS.keys() - _LEVELS.keys(), 4)


def literal(value: Any, inner: Callable[[Any], str] | None = None) -> str:
    """An argument as source. `inner` writes the items of a list."""
    inner = inner or literal
    if isinstance(value, list):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(inner, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        if not math.isfinite(value):
            return f'float("{value}")'
        # A prototxt's numbers are float32, whose shortest form is what its author wrote.
        narrow = abs(value) < 1e38 and float(np.float32(value)) == value
        return repr(float(str(np.float32(value))) if narrow else float(value))
    if isinstance(value, Training):
        return "self.training"
    if value is ...:
        return "..."
    if not isinstance(value, int | str | torch.dtype | torch.memory_format | None):
        raise NotExportable(f"it passes torch a {type(value).__name__}, which has no source form.")
    return repr(value)


class Expressions:
    """`lines` compute what `results` need. `known` names the bottoms and the weights."""

    def __init__(self, results: Sequence[Symbol], known: Mapping[Symbol, str]) -> None:
        self._texts = {symbol.serial: (text, 7) for symbol, text in known.items()}
        self._device = f"{next(iter(known.values()), '')}.device"
        self.lines: list[str] = []
        symbols = [x for x in history(results) if x not in known]
        uses = Counter(x.serial for x in (*results, *(y for x in symbols for y in x.sources)))
        names = Names(known.values())
        for symbol in symbols:
            text, level = self._expression(symbol)
            repeats = uses[symbol.serial] > 1 and symbol.op != "shape"
            is_last = len(results) == 1 and symbol is results[0]
            if (repeats or len(text) > _LONGEST) and not is_last:
                name = names.new("y")
                self.lines.append(f"{name} = {text}")
                text, level = name, 7
            self._texts[symbol.serial] = text, level
        self.results = [self._text(result) for result in results]

    def _text(self, value: Any, least: int = 0) -> str:
        if isinstance(value, Symbol):
            text, level = self._texts[value.serial]
        elif isinstance(value, torch.device):
            text, level = self._device, 7
        else:
            text = literal(value, self._text)
            level = 5 if text.startswith("-") else 7
        return text if level >= least else f"({text})"

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple) and index:
            return ", ".join(map(self._index, index))
        if not isinstance(index, slice):
            return self._text(index)
        ends = (index.start, index.stop, index.step)
        return ":".join("" if end is None else self._text(end) for end in ends).removesuffix(":")

    def _expression(self, symbol: Symbol) -> tuple[str, int]:
        op, args = symbol.op, symbol.args
        if op in _SIGNS:
            level = _LEVELS[op]
            left = self._text(args[0], level + (op == "pow" or op in COMPARISONS))
            return f"{left} {_SIGNS[op]} {self._text(args[1], level + 1)}", level
        if op in ("neg", "invert"):
            return f"{'-' if op == 'neg' else '~'}{self._text(args[0], 6)}", 5
        owner = self._text(args[0], 7) if args else ""
        if op in ("getitem", "part", "shape"):
            return f"{owner}{'.shape' * (op == 'shape')}[{self._index(args[1])}]", 7
        if op == "T":
            return f"{owner}.T", 7
        if op.startswith("."):
            op, args = owner + op, args[1:]
        named = (f"{key}={self._text(value)}" for key, value in given_options(symbol).items())
        return f"{op}({', '.join([*map(self._text, args), *named])})", 7


def given_options(symbol: Symbol) -> dict[str, Any]:
    """The keyword arguments, less the defaults that torch.nn.functional spells out."""
    function = getattr(F, symbol.name, None) if symbol.op.startswith("F.") else None
    if not inspect.isfunction(function):
        return {key: x for key, x in symbol.kwargs.items() if not (key == "alpha" and x == 1)}
    defaults = {key: x.default for key, x in inspect.signature(function).parameters.items()}
    defaults = {"dilation": 1, "return_indices": False} | defaults
    return {
        key: value
        for key, value in symbol.kwargs.items()
        if not (type(value) is type(defaults.get(key, ...)) and value == defaults[key])
    }
