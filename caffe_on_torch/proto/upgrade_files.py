"""Rewriting files of old formats in today's."""

import logging

from caffe_on_torch.errors import WeightsError, located
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto import binary, schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import read_prototxt, write_prototxt
from caffe_on_torch.proto.upgrade import upgrade_net, upgrade_solver

log = logging.getLogger(__name__)


def upgrade_net_proto_text(source: StrPath, target: StrPath) -> None:
    _upgrade_text(schema.NetParameter(), source, target)


def upgrade_solver_proto_text(source: StrPath, target: StrPath) -> None:
    _upgrade_text(schema.SolverParameter(), source, target)


def upgrade_net_proto_binary(source: StrPath, target: StrPath) -> None:
    net = binary.read_net(source)
    for layer in net.layers:
        size = layer.ByteSize()
        layer.DiscardUnknownFields()
        if layer.ByteSize() != size:
            raise WeightsError(
                f"{source}: layer {layer.name or layer.layer.name!r} has a type or fields that "
                "BVLC Caffe lacks, which upgrading would lose. The weights load as they are."
            )
    _upgrade(net, source)
    binary.write_net(target, net)
    log.info(f"Wrote upgraded NetParameter binary proto to {target}")


def _upgrade_text(message: Message, source: StrPath, target: StrPath) -> None:
    read_prototxt(source, message)
    _upgrade(message, source)
    write_prototxt(target, message)
    log.info(f"Wrote upgraded {message.DESCRIPTOR.name} text proto to {target}")


def _upgrade(message: Message, source: StrPath) -> None:
    before = schema.clone(message)
    with located(str(source)):
        (upgrade_net if isinstance(message, schema.NetParameter) else upgrade_solver)(message)
    if message == before:
        log.warning(f"File already in latest proto format: {source}")
