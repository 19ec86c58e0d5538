"""The classes of Caffe's messages, made at import from the compiled caffe.proto.

They live in a private pool, so they work with any version of protobuf and beside any other copy
of Caffe's schema in the process.
"""

from importlib.resources import files
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Classes made at run time have no static type.
Message: TypeAlias = Any

_compiled = files(__package__).joinpath("caffe.desc").read_bytes()
_pool = descriptor_pool.DescriptorPool()
DESCRIPTOR = _pool.AddSerializedFile(
    descriptor_pb2.FileDescriptorSet.FromString(_compiled).file[0].SerializeToString()
)

_classes: dict[str, Any] = {
    name: message_factory.GetMessageClass(descriptor)
    for name, descriptor in DESCRIPTOR.message_types_by_name.items()
}
for _class in _classes.values():
    _class.__module__ = __name__  # where pickle looks for it

TRAIN, TEST = 0, 1
PHASES = {"TRAIN": TRAIN, "TEST": TEST}


def __getattr__(name: str) -> Any:
    """`schema.NetParameter` and every other message class."""
    if name not in _classes:
        raise AttributeError(f"Caffe has no message named {name!r}")
    return _classes[name]


def clone(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def enum_name(message: Message, field: str) -> str:
    """The value of an enum field, spelled as in a prototxt."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return values[getattr(message, field)].name
