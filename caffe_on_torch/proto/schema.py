"""The classes of Caffe's messages, made at import from caffe.proto and forks.proto.

They live in a private pool, so they work with any version of protobuf and beside any other copy
of Caffe's schema in the process.
"""

from importlib.resources import files
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Classes made at run time have no static type.
Message: TypeAlias = Any


def _merged() -> bytes:
    """caffe.proto with forks.proto in it. The latter's MoreX adds fields and enum values to X."""
    compiled = files(__package__).joinpath("caffe.desc").read_bytes()
    caffe, forks = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    extended = {f"More{message.name}": message for message in caffe.message_type}
    caffe.enum_type.extend(forks.enum_type)
    for addition in forks.message_type:
        if addition.name not in extended:
            caffe.message_type.append(addition)
            continue
        message = extended[addition.name]
        for field in addition.field:
            if field.type_name:
                field.type_name = field.type_name.replace(addition.name, message.name)
            message.field.append(field)
        for enum in addition.enum_type:
            same = [known for known in message.enum_type if known.name == enum.name]
            (same[0] if same else message.enum_type.add()).MergeFrom(enum)
    return caffe.SerializeToString()


_pool = descriptor_pool.DescriptorPool()
DESCRIPTOR = _pool.AddSerializedFile(_merged())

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
