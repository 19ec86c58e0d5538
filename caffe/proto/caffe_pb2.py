"""Caffe's messages, under the names that protoc would give them."""

from typing import Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import DESCRIPTOR, TEST, TRAIN

Phase = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["Phase"])

__all__ = ["DESCRIPTOR", "TEST", "TRAIN", "Phase"]
__all__.extend(DESCRIPTOR.message_types_by_name)


def __getattr__(name: str) -> Any:
    """Messages, and their descriptors as `_NETPARAMETER`."""
    for message, descriptor in DESCRIPTOR.message_types_by_name.items():
        if name == message:
            return getattr(schema, name)
        if name == f"_{message.upper()}":
            return descriptor
    raise AttributeError(f"Caffe has no message named {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
