"""Pictures of a NetParameter. `rankdir` is LR, RL, TB or BT; `phase` leaves out the other's."""

from typing import Any

from caffe_on_torch.export import picture
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto.schema import Message


def get_pydot_graph(
    caffe_net: Message,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """`display_lrm` adds each layer's learning-rate multipliers."""
    return picture.build_graph(caffe_net, rankdir, phase, label_edges, display_lrm)


def draw_net(
    caffe_net: Message,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    return picture.render(get_pydot_graph(caffe_net, rankdir, True, phase, display_lrm), ext)


def draw_net_to_file(
    caffe_net: Message,
    filename: StrPath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    picture.save(get_pydot_graph(caffe_net, rankdir, True, phase, display_lrm), filename)
