"""Stand-ins for tensors and sizes, which note the torch calls that a layer makes on them.

Each holds its value in a few example runs of different sizes. A size that is the same in all of
them is a plain int, so most of a layer's arithmetic on shapes leaves no trace.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError

OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "and": "&",
    "or": "|",
}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_READS_VALUES = ("item", "tolist", "numpy", "cpu")
_serials = itertools.count()


class NotExportable(DefinitionError):
    """A layer that has no form in the format that was asked for."""


class NeedsFixedSize(NotExportable):
    """A layer that has one only if fewer of the inputs' axes are left open."""

    def __init__(self, message: str = "what it does depends on the size of its bottom.") -> None:
        super().__init__(message)


class Training:
    """`self.training` while a layer is traced. It is false, and knows whether it was asked."""

    asked = False

    def __bool__(self) -> bool:
        self.asked = True
        return False


class Symbol:
    """The result of `op(*args, **kwargs)`.

    `op` is written as in source: "F.relu", "torch.cat", ".reshape" for a method, or a primitive's
    name. The others are "input", "weight", "shape", "part", "getitem", "T", and the operators.
    """

    def __init__(
        self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], examples: list[Any]
    ) -> None:
        self.op, self.args, self.kwargs, self.examples = op, args, kwargs, examples
        self.serial = next(_serials)
        self.sources = list(symbols_in((args, kwargs)))
        # It follows from the weights alone.
        self.constant: bool = all(source.constant for source in self.sources)
        # Its shape follows from values, so the examples say nothing of what can vary.
        self.ragged: bool = any(source.ragged for source in self.sources)
        self.overwritten = False

    @property
    def name(self) -> str:
        """The operation, however it was spelled."""
        return self.op.rpartition(".")[2]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        owners = {"torch.": torch, "F.": F, ".": Tensor}
        owner = next((key for key, x in owners.items() if getattr(x, name, None) == func), None)
        if owner is None:
            raise NotExportable(f"it calls {name}, which is not in torch or torch.nn.functional.")
        return record(owner + name, func, *args, **(kwargs or {}))

    def __hash__(self) -> int:
        return self.serial

    def __neg__(self) -> Any:
        return record("neg", operator.neg, self)


class Size(Symbol):
    """A number that follows from the sizes of the inputs."""

    def __index__(self) -> int:
        raise NeedsFixedSize

    __int__ = __float__ = __index__

    def __bool__(self) -> bool:
        return self.compare("ne", 0)

    def compare(self, name: str, other: Any) -> Any:
        """Only checks for an empty or impossible size may be taken to hold at every size."""
        if isinstance(other, Traced | Tensor):
            return NotImplemented
        if isinstance(other, int) and other <= 1:
            answers = {getattr(operator, name)(value, other) for value in self.examples}
            if len(answers) == 1:
                return answers.pop()
        raise NeedsFixedSize


class Traced(Symbol):
    """A tensor. It is on no device in particular, so layers take their portable paths."""

    is_cpu = is_cuda = requires_grad = False
    device = torch.device("cpu")

    @property
    def ndim(self) -> int:
        return self.examples[0].ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.examples[0].dtype

    @cached_property
    def shape(self) -> tuple[Any, ...]:
        axes = enumerate(zip(*(example.shape for example in self.examples), strict=True))
        return tuple(
            Size("shape", (self, axis), {}, list(sizes))
            if self.ragged or len(set(sizes)) > 1
            else sizes[0]
            for axis, sizes in axes
        )

    @property
    def T(self) -> Any:
        return record("T", lambda x: x.T, self)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        return True

    def compare(self, name: str, other: Any) -> Any:
        return record(name, getattr(operator, name), self, other)

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())

    def __invert__(self) -> Any:
        return record("invert", operator.invert, self)

    def __getitem__(self, index: Any) -> Any:
        return record("getitem", operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise NotExportable("it assigns to a part of a tensor. Build the result with cat or where.")

    def __bool__(self, *unused: Any, **named: Any) -> bool:
        raise NotExportable("it reads a tensor's values in Python, which an export cannot follow.")

    __int__ = __float__ = __array__ = __bool__

    def __getattr__(self, name: str) -> Any:
        if name in _READS_VALUES:
            return self.__bool__
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"an exported tensor has no {name}")
        return partial(record, f".{name}", getattr(Tensor, name), self)

    def forget_values(self) -> None:
        """Keep only the examples' shapes, which take no memory."""
        if not self.constant:
            self.examples = [x.new_zeros(()).expand(x.shape) for x in self.examples]


def _binary(name: str, swapped: bool) -> Callable[[Symbol, Any], Any]:
    neutral = {"add": 0, "mul": 1} | ({} if swapped else {"sub": 0, "floordiv": 1})

    def method(self: Symbol, other: Any) -> Any:
        if type(other) is int and neutral.get(name) == other:
            return self
        args = (other, self) if swapped else (self, other)
        return record(name, getattr(operator, f"__{name}__"), *args)

    return method


for _name in OPERATORS:
    setattr(Symbol, f"__{_name}__", _binary(_name, swapped=False))
    setattr(Symbol, f"__r{_name}__", _binary(_name, swapped=True))
for _name in COMPARISONS:
    setattr(Symbol, f"__{_name}__", lambda self, other, name=_name: self.compare(name, other))


def weight(name: str, tensor: Tensor) -> Traced:
    return Traced("weight", (name,), {}, [tensor])


def placeholder(examples: list[Tensor], like: Traced | None = None) -> Traced:
    """A net's input, or a layer's view of the top `like`."""
    symbol = Traced("input", (), {}, examples)
    symbol.constant, symbol.ragged = (
        (False, False) if like is None else (like.constant, like.ragged)
    )
    return symbol


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Arguments with `function` applied to each, inside lists and slices too."""
    if isinstance(value, list | tuple):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def symbols_in(value: Any) -> list[Symbol]:
    found: list[Any] = []
    mapped(found.append, value)
    return [item for item in found if isinstance(item, Symbol)]


def history(results: Iterable[Symbol]) -> list[Symbol]:
    """All that the results depend on, and themselves, in the order of making."""
    seen, waiting = {}, list(results)
    while waiting:
        symbol = waiting.pop()
        if symbol.serial not in seen:
            seen[symbol.serial] = symbol
            waiting += symbol.sources
    return [seen[serial] for serial in sorted(seen)]


def record(op: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on each example, and give a symbol for each tensor or number it returns."""
    args, kwargs = mapped(
        lambda x: weight("constant", x) if isinstance(x, Tensor) else x, (args, kwargs)
    )
    sources = symbols_in((args, kwargs))
    if any(source.overwritten for source in sources):
        raise NotExportable("it reads a tensor that it changed in place. Use that call's result.")
    if op.endswith("_"):
        if args[0].op in ("input", "weight"):
            raise NotExportable("it changes its own state or its bottom.")
        args[0].overwritten = True
    results = []
    for index in range(max(len(source.examples) for source in sources)):
        given, named = mapped(partial(_example, index), (args, kwargs))
        if op.endswith("_"):
            given = (given[0].clone(), *given[1:])
        results.append(function(*given, **named))
    if not isinstance(results[0], list | tuple):
        return _simplified(_symbol(op, args, kwargs, results))
    if len({len(result) for result in results}) > 1:
        raise NeedsFixedSize
    whole = Symbol(op, args, kwargs, [None] * len(results))
    parts = enumerate(zip(*results, strict=True))
    return tuple(_symbol("part", (whole, index), {}, list(part)) for index, part in parts)


def _example(index: int, value: Any) -> Any:
    if isinstance(value, Symbol):
        return value.examples[index % len(value.examples)]
    return False if isinstance(value, Training) else value


def _symbol(op: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Any]) -> Symbol:
    if isinstance(results[0], int | float):
        if any(isinstance(source, Traced) for source in symbols_in(args)):
            raise NotExportable(f"it calls {op}, which gives a Python value.")
        return Size(op, args, kwargs, results)
    symbol = Traced(op, args, kwargs, results)
    masked = op == "getitem" and any(
        isinstance(x, Traced) and x.dtype == torch.bool for x in symbols_in(args[1])
    )
    if (masked or symbol.name in ("nonzero", "masked_select", "unique")) and not symbol.constant:
        symbol.ragged = True
    return symbol


def _simplified(y: Any) -> Any:
    """Without reshapes that do nothing, and with those that only add axes free of sizes."""
    if y.op not in (".reshape", ".flatten") or y.ragged:
        return y
    x = y.args[0]
    added = (1,) * (y.ndim - x.ndim)
    if [(*e.shape, *added) for e in x.examples] != [e.shape for e in y.examples]:
        return y
    return x[(..., *[None] * len(added))] if added else x
