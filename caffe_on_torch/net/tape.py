"""Recording a function's calls to torch, to make them again with no Python in between.

Whatever follows from weights and shapes alone is computed once, while recording. So a kernel for
inference can fold, pack or transform its weights in plain code, and keep no cache of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# What these tell of a tensor is the same at every replay. Any other answer is a look at values.
_METADATA = {"__get__", "__len__", "dim", "is_contiguous", "is_floating_point", "numel"}
_METADATA |= {"size", "stride"}


@dataclass(frozen=True)
class Tape:
    """`replay` takes inputs of the recorded shapes, strides and types."""

    replay: Callable[..., list[Tensor]]
    derived_bytes: int


def record(
    function: Callable[[Sequence[Tensor]], list[Tensor]],
    inputs: Sequence[Tensor],
    fixed: Iterable[Tensor],
    live: Sequence[Tensor],
) -> tuple[list[Tensor], Tape | None]:
    """Run `function` without gradients. There is no tape if a replay could give anything else.

    Besides its inputs, it may read `fixed` tensors, and `live` ones, which may change in place.
    """
    with torch.inference_mode(False), torch.no_grad():
        # A new object for each, as one tensor may be given twice now and two later.
        inputs = [x.detach() for x in inputs]
        recorder, random_state = _Recorder(inputs, fixed, live), torch.get_rng_state()
        with recorder:
            outputs = function(inputs)
        if not torch.equal(random_state, torch.get_rng_state()):
            return outputs, None
        return recorder.finish(outputs)


@dataclass(frozen=True)
class _Line:
    targets: tuple[str, ...]
    code: str
    reads: set[str]
    is_view: bool = False


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


class _Recorder(TorchFunctionMode):
    """Writes a line of Python for each call that depends on an input. It holds only our names."""

    def __init__(
        self, inputs: Sequence[Tensor], fixed: Iterable[Tensor], live: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self._lines: list[_Line] = []
        self._globals: dict[str, Any] = {}
        self._is_faithful = True
        # Tensors that are the same at every replay, and the versions that they must keep.
        self._fixed = [(tensor, tensor._version) for tensor in fixed]
        self._given = len(self._fixed)
        self._constants = WeakIdKeyDictionary({tensor: None for tensor, _ in self._fixed})
        # For each of the others: its name, and that of the first tensor at the same address.
        self._variables = WeakIdKeyDictionary()
        self._layouts: dict[str, str] = {}
        self._inputs = [f"x{index}" for index in range(len(inputs))]
        names = [*self._inputs, *map(self._global, live)]
        for tensor, name in zip((*inputs, *live), names, strict=True):
            self._variables[tensor] = name, name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = list(_tensors([args, list(kwargs.values())]))
        variables = [x for x in operands if x in self._variables]
        if not all(map(self._knows, operands)):
            self._is_faithful = False
        if not variables or not self._is_faithful:
            result = func(*args, **kwargs)
            self._constants.update(dict.fromkeys(_tensors(result)))
            return result
        reads: set[str] = set()
        texts = [self._text(value, reads) for value in args]
        texts += [f"{key}={self._text(value, reads)}" for key, value in kwargs.items()]
        # An inference tensor has no version, but it can only be an input, which nothing writes to.
        versions = [x._version for x in variables if not x.is_inference()]
        result = func(*args, **kwargs)
        writes = versions != [x._version for x in variables if not x.is_inference()]
        if writes or not all(map(self._knows, _tensors(result))):
            call = f"{self._global(getattr(func, '_op', func))}({', '.join(texts)})"
            self._note(result, call, reads, None if writes else variables[0])
        elif not isinstance(result, Tensor) and func.__name__ not in _METADATA:
            self._is_faithful = False
        return result

    def _note(self, result: Any, call: str, reads: set[str], source: Tensor | None) -> None:
        """`source` is the operand that the result may be a view of."""
        name = f"v{len(self._lines)}"
        if not isinstance(result, Tensor):
            names = tuple(f"{name}_{index}" for index in range(len(result or ())))
            self._lines.append(_Line(names, f"[{', '.join(names)}] = " * bool(names) + call, reads))
            for tensor, item in zip(result or (), names, strict=True):
                self._variables[tensor] = item, item
        elif result in self._variables:
            self._lines.append(_Line((), call, reads))
        elif source is not None and _is_view_from_the_start(result, source):
            # However many views led here, it takes one call at most.
            root = self._variables[source][1]
            is_new = _layout(result) != self._layouts.get(root)
            code = f"{name} = {root}" + f".as_strided({_layout(result)})" * is_new
            self._lines.append(_Line((name,), code, {root}, True))
            self._variables[result] = name, root
        else:
            self._lines.append(_Line((name,), f"{name} = {call}", reads))
            self._variables[result] = name, name
            if result.layout == torch.strided:
                self._layouts[name] = _layout(result)

    def _knows(self, tensor: Tensor) -> bool:
        return tensor in self._variables or tensor in self._constants

    def _global(self, value: object) -> str:
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def _text(self, value: Any, reads: set[str]) -> str:
        if isinstance(value, Tensor):
            if value in self._variables:
                reads.add(name := self._variables[value][0])
                return name
            self._fixed.append((value, value._version))
        elif any(True for _ in _tensors(value)):
            items = "".join(f"{self._text(item, reads)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self._global(value)

    def finish(self, outputs: list[Tensor]) -> tuple[list[Tensor], Tape | None]:
        needed: set[str] = set()
        # The caller may write to what it gets.
        results = [self._text(y, needed) + ".clone()" * (y not in self._variables) for y in outputs]
        if not (
            self._is_faithful
            and all(map(self._knows, outputs))
            and all(tensor._version == version for tensor, version in self._fixed)
        ):
            return outputs, None
        body = [f"return [{', '.join(results)}]"]
        for line in reversed(self._lines):
            if not line.is_view or line.targets[0] in needed:
                spent = sorted(name for name in line.reads - needed if name.startswith("v"))
                body += [f"del {', '.join(spent)}"] * bool(spent) + [line.code]
                needed |= line.reads
        source = "\n    ".join([f"def replay({', '.join(self._inputs)}):", *reversed(body)])
        exec(compile(source, "<tape>", "exec"), self._globals)
        given = {id(tensor) for tensor, _ in self._fixed[: self._given]}
        derived = (x for x, _ in self._fixed if not given & {id(x), id(x._base)})
        tape = Tape(self._globals.pop("replay"), sum(x.numel() * x.element_size() for x in derived))
        return [y if y in self._variables else y.clone() for y in outputs], tape


def _layout(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)}, {tensor.stride()}"


def _is_view_from_the_start(result: Tensor, source: Tensor) -> bool:
    return (
        result.layout == source.layout == torch.strided
        and result.dtype == source.dtype
        and result.data_ptr() == source.data_ptr() != 0
    )
