"""Nets as read from text: upgraded, and knowing the line of each layer."""

from dataclasses import dataclass
from typing import Self

from caffe_on_torch.errors import located
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import Origin, parse_prototxt, read_prototxt
from caffe_on_torch.proto.upgrade import upgrade_net


@dataclass(frozen=True)
class NetDefinition:
    """A NetParameter in today's format. `places` has a `file:line` for each of its layers."""

    param: Message
    source: str
    places: list[str]

    @classmethod
    def from_file(cls, path: StrPath) -> Self:
        param = schema.NetParameter()
        return cls.from_message(param, read_prototxt(path, param))

    @classmethod
    def from_text(cls, text: str) -> Self:
        param = schema.NetParameter()
        return cls.from_message(param, parse_prototxt(text, param))

    @classmethod
    def from_message(
        cls, param: Message, origin: Origin | None = None, prefix: str = "", skip: int = 0
    ) -> Self:
        """`prefix` is the field that holds the net, and `skip` the layers written before it."""
        origin = origin or Origin("<net>")
        field = prefix + ("layers" if param.layers else "layer")
        # Through bytes, so that a message from another copy of Caffe's schema also works.
        param = schema.NetParameter.FromString(param.SerializeToString())
        with located(origin.name):
            indices = upgrade_net(param)
        places = [origin.name if i is None else origin.at(field, skip + i) for i in indices]
        return cls(param, origin.name, places)
