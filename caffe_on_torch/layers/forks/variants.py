"""One type name, several layers: choosing among them by what the prototxt says."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from caffe_on_torch.layers.base import LAYERS, Layer
from caffe_on_torch.proto.schema import Message

Kind = TypeVar("Kind", bound=type[Layer])
_VARIANTS: dict[str, list[tuple[Callable[[Message], bool], type[Layer]]]] = defaultdict(list)


def variant_of(name: str, when: Callable[[Message], bool]) -> Callable[[Kind], Kind]:
    """A decorator: use this class for the type `name` when the LayerParameter passes a test."""

    def add(kind: Kind) -> Kind:
        _VARIANTS[name].append((when, kind))
        return kind

    return add


def layer_class(spec: Message) -> type[Layer]:
    return next((kind for when, kind in _VARIANTS[spec.type] if when(spec)), LAYERS[spec.type])


def classes_of(name: str) -> list[type[Layer]]:
    return [LAYERS[name], *(kind for _, kind in _VARIANTS[name])]


def has_any(param: Message, *fields: str) -> bool:
    return any(map(param.HasField, fields))
