"""Pictures of a NetParameter. `rankdir` is LR, RL, TB or BT; `phase` leaves out the other's."""

from typing import Any

from caffe_on_torch.export import picture
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message

# Scripts edit these in place to restyle their pictures.
LAYER_STYLE_DEFAULT = picture.LAYER_STYLE
NEURON_LAYER_STYLE = picture.IN_PLACE_STYLE
BLOB_STYLE = picture.BLOB_STYLE


def get_pooling_types_dict() -> dict[int, str]:
    return {number: name for name, number in schema.PoolingParameter.PoolMethod.items()}


def choose_color_by_layertype(layertype: str) -> str:
    return picture.colour_of(layertype)


def get_edge_label(layer: Message) -> str:
    """For the edges that leave a layer. An empty one is quoted, as DOT needs."""
    return picture.width_of(layer) or picture.quoted()


def get_layer_label(layer: Message, rankdir: str, display_lrm: bool = False) -> str:
    """A quoted DOT string, on one line if the picture runs up or down."""
    separator = " " if rankdir in ("TB", "BT") else "\\n"
    return picture.quoted(*picture.describe(layer, display_lrm), separator=separator)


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
