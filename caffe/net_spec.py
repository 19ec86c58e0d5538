"""Writing nets in Python: `layers.Type(*bottoms, **options)`, named by a NetSpec."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from caffe.proto import caffe_pb2
from caffe_on_torch.errors import DefinitionError, did_you_mean, located
from caffe_on_torch.proto.schema import Message


def param_name_dict() -> dict[str, str]:
    """For each `XParameter` message of a layer, its field without `_param`, keyed by X."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        # In reverse, so that a fork's field never displaces BVLC's for the same message.
        for field in reversed(caffe_pb2.LayerParameter.DESCRIPTOR.fields)
        if field.name.endswith("_param")
    }


_param_names = param_name_dict()


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a field. Dicts fill messages, and a repeated field takes one value or several."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise DefinitionError(
            f"{proto.DESCRIPTOR.name} has no field {name!r}.{did_you_mean(name, fields)}"
        )
    target = getattr(proto, name)
    val = val.tolist() if isinstance(val, np.ndarray | np.generic) else val
    try:
        if not hasattr(target, "extend"):
            if fields[name].message_type:
                _fill(target, val)
            else:
                setattr(proto, name, _scalar(fields[name], val))
            return
        for item in val if isinstance(val, list | tuple | range) else [val]:
            if fields[name].message_type:
                _fill(target.add(), item)
            else:
                target.append(_scalar(fields[name], item))
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"{name} cannot be {val!r}: {error}.") from None


def _fill(message: Message, values: Any) -> None:
    if not isinstance(values, Mapping):
        message.MergeFrom(values)
        return
    for name, value in values.items():
        assign_proto(message, name, value)


def _scalar(field: Any, value: Any) -> Any:
    """Scripts from Python 2 compute sizes with `/`, so whole floats pass as integers."""
    is_real = field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE)
    return int(value) if isinstance(value, float) and value.is_integer() and not is_real else value


class Top:
    """Top number `n` of the layer `fn`."""

    def __init__(self, fn: "Function", n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> Message:
        """The net that computes this top."""
        return to_proto(self)


class Function:
    """A layer: its type, the Tops that it reads, and its options."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for index, bottom in enumerate(self.inputs):
            if not isinstance(bottom, Top):
                raise DefinitionError(
                    f"bottom {index} of a {type_name} layer is {bottom!r}, not a top of another."
                )
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))

    def _set_options(self, layer: Message) -> None:
        own = None
        if self.type_name in _param_names:
            own = getattr(layer, f"{_param_names[self.type_name]}_param")
        for name, value in self.params.items():
            on_layer = own is None or (
                name in layer.DESCRIPTOR.fields_by_name
                and (name.endswith("param") or name not in own.DESCRIPTOR.fields_by_name)
            )
            with located(f"layer {layer.name!r} ({self.type_name})"):
                assign_proto(layer if on_layer else own, name, value)


def _in_order(roots: Iterable[Top | Function]) -> Iterator[Function]:
    """Each layer after those that it reads. With no recursion, as nets can be very deep."""
    done: set[Function] = set()
    for root in roots:
        stack = [root.fn if isinstance(root, Top) else root]
        while stack:
            if waiting := [top.fn for top in stack[-1].inputs if top.fn not in done]:
                stack.append(waiting[0])
            elif (function := stack.pop()) not in done:
                done.add(function)
                yield function


def _write(roots: Iterable[Top | Function], given: Mapping[Top | Function, str]) -> Message:
    net = caffe_pb2.NetParameter()
    names, counts = dict(given), Counter[str]()
    blobs: dict[Top, str] = {}

    def name_of(item: Top | Function, kind: str) -> str:
        if item not in names:
            counts[kind] += 1
            names[item] = f"{kind}{counts[kind]}"
        return names[item]

    for function in _in_order(roots):
        kind, bottoms = function.type_name, [blobs[top] for top in function.inputs]
        tops = bottoms if function.in_place else [name_of(top, kind) for top in function.tops]
        name = name_of(function.tops[0] if function.tops else function, kind)
        layer = net.layer.add(name=name, type=kind, bottom=bottoms, top=tops)
        function._set_options(layer)
        blobs.update(zip(function.tops, layer.top, strict=False))
    return net


def to_proto(*tops: Top | Function) -> Message:
    """The net that computes these tops, with names such as Convolution1."""
    return _write(tops, {})


class _NoSuchTop(KeyError, AttributeError):
    """pycaffe raises the first; `hasattr` and `copy` need the second."""


class NetSpec:
    """Names tops, as attributes or as items."""

    tops: OrderedDict[str, Top | Function]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __getitem__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})
        if name not in tops:
            raise _NoSuchTop(name)
        return tops[name]

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tops)

    __getattr__, __setattr__, __delattr__ = __getitem__, __setitem__, __delitem__

    def to_proto(self) -> Message:
        """The layers in the order of their naming, each after those that it reads."""
        return _write(self.tops.values(), {top: name for name, top in self.tops.items()})


class Layers:
    """`layers.Type(*bottoms, ntop=1, in_place=False, **options)` gives a layer's top or tops."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def make(*bottoms: Top, **options: Any) -> Any:
            function = Function(name, bottoms, options)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return make


class Parameters:
    """`params.Pooling.MAX` is the enum value of that name in PoolingParameter."""

    def __getattr__(self, name: str) -> Any:
        return getattr(caffe_pb2, f"{name}Parameter")


layers = Layers()
params = Parameters()
