"""A schema as lines of text, in the same way for real Caffe's and ours."""

from google.protobuf import descriptor_pb2


def describe_schema(descriptor):
    lines = []
    for message in descriptor_pb2.FileDescriptorProto.FromString(
        descriptor.serialized_pb
    ).message_type:
        for field in message.field:
            known = descriptor.message_types_by_name[message.name].fields_by_name[field.name]
            default = known.default_value
            values = (
                sorted((v.name, v.number) for v in known.enum_type.values)
                if known.enum_type
                else ""
            )
            parts = [
                field.number,
                field.label,
                field.type,
                field.type_name,
                field.options.packed,
                values,
            ]
            parts.append(f"{default:g}" if isinstance(default, float) else field.default_value)
            lines.append(f"{message.name}.{field.name} {parts}")
    return lines
