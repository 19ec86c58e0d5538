"""A picture of any net that can be inspected."""

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.export import picture
from caffe_on_torch.files import StrPath
from caffe_on_torch.inspection.kinds import identify
from caffe_on_torch.inspection.nets import Choices, read_definition, survey
from caffe_on_torch.plain import shape_text
from caffe_on_torch.proto import schema


def draw(path: StrPath, output: StrPath, choices: Choices, direction: str, blobs: bool) -> None:
    """With `blobs` it is `caffe.draw`'s picture, which has a node for each blob and no shapes."""
    definition, omissions = read_definition(path)
    name, (_, rows) = definition.param.name, survey(definition, omissions, choices)
    if not definition.param.layer and identify(path) == "solver":
        raise DefinitionError(f"{path}: this is a solver. Give the prototxt of its net.")
    if not rows:
        raise DefinitionError(f"{path}: there is no layer for this phase, level and stages.")
    if blobs:
        net = schema.NetParameter(name=name, layer=[row.entry.spec for row in rows])
        graph = picture.build_graph(net, direction)
    else:
        layers = ((row.entry.spec, list(map(shape_text, row.shapes))) for row in rows)
        graph = picture.build_overview(name, layers, direction)
    picture.save(graph, output)
