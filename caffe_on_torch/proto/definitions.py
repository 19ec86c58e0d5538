"""Nets as read from text: upgraded, and knowing the line of each layer."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from caffe_on_torch.errors import located
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto import forks, inputs, schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import Origin, format_prototxt, parse_prototxt, read_prototxt
from caffe_on_torch.proto.upgrade import upgrade_net

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NetDefinition:
    """A NetParameter in today's format. `places` has a `file:line` for each of its layers."""

    param: Message
    source: str
    places: list[str]
    shapeless: tuple[str, ...] = ()  # inputs that `with_input_shapes` has yet to settle

    @classmethod
    def of(cls, net: StrPath | Self | Message) -> Self:
        if hasattr(net, "SerializeToString"):
            return cls.from_message(net)
        return net if isinstance(net, cls) else cls.from_file(net)  # type: ignore[arg-type]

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
        if isinstance(param, schema.NetParameter):
            param = schema.clone(param)
        else:
            # From another copy of the schema. If that is a fork's, only its names are ours.
            parse_prototxt(format_prototxt(param), param := schema.NetParameter(), origin.name)
        shapeless = inputs.without_shapes(param)
        with located(origin.name):
            indices = upgrade_net(param)
        forks.mark_faceboxes(param)
        forks.note_precision(param)
        places = [origin.name if i is None else origin.at(field, skip + i) for i in indices]
        return cls(param, origin.name, places, tuple(shapeless))

    def with_input_shapes(self, shapes: Mapping[str, Sequence[int]]) -> Self:
        """The net with these shapes, and an assumed one for any input that then has none."""
        if not shapes and not self.shapeless:
            return self
        for name in self.shapeless:
            log.info(f"Input {name} has no shape; using {list(shapes.get(name, inputs.ASSUMED))}")
        param = schema.clone(self.param)
        with located(self.source):
            inputs.set_shapes(param, shapes, self.shapeless)
        added = [self.source] * (len(param.layer) - len(self.places))
        return type(self)(param, self.source, added + self.places)
