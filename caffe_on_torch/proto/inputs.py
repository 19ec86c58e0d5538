"""Inputs that are declared without a shape, as OpenCV allows."""

from collections.abc import Mapping, Sequence

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto import schema, snapshots
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.span import open_span
from caffe_on_torch.proto.stored import Shape

# Enough to make the layers; a net takes any size when it is called.
ASSUMED = (1, 3, 224, 224)


def without_shapes(net: Message) -> list[str]:
    """The inputs that Caffe would refuse for having no shape, in a net not yet upgraded."""
    layers = [*net.layer, *net.layers]
    # Caffe drops an `input` without a shape, which is right if nothing then misses it.
    read = {name for layer in layers for name in layer.bottom}
    made = {top for layer in layers for top in layer.top if top not in layer.bottom}
    names = [] if net.input_shape or net.input_dim else [x for x in net.input if x in read - made]
    # To Caffe, an Input layer without a shape holds one number.
    convolved = {name for x in net.layer if x.type == "Convolution" for name in x.bottom}
    for layer in net.layer:
        if layer.type == "Input" and not layer.input_param.shape and convolved & set(layer.top):
            names += layer.top
    return names


def guess_shape(net: Message, name: str, path: StrPath | None) -> Shape:
    """The assumed shape, with the channels that the first weights applied to an input need."""
    if path is None:
        return ASSUMED
    with open_span(path) as file:
        weights = {x.name: x.blobs[0] for x in snapshots.read_weights(path, file) if x.blobs}
    reached = {name}
    for layer in net.layer:
        if reached.intersection(layer.bottom):
            reached.update(layer.top)
            blob = weights.get(layer.name)
            if (
                blob
                and layer.type in ("Convolution", "DepthwiseConvolution")
                and blob.data.ndim == 4
            ):
                return (1, blob.data.shape[1] * layer.convolution_param.group, *ASSUMED[2:])
            if blob and layer.type == "InnerProduct" and blob.data.ndim >= 2:
                return (1, blob.data.shape[-2 if layer.inner_product_param.transpose else -1])
    return ASSUMED


def set_shapes(net: Message, shapes: Mapping[str, Sequence[int]], shapeless: Sequence[str]) -> None:
    """Change the shapes of an upgraded net's inputs. This may put a new layer first."""
    declared = [name for layer in net.layer if layer.type == "Input" for name in layer.top]
    if dropped := [name for name in shapeless if name not in declared]:
        net.layer.insert(0, schema.LayerParameter(name="input", type="Input", top=dropped))
    for name in shapes:
        if name not in (names := dropped + declared):
            raise DefinitionError(f"input_shapes names {name!r}, but the inputs are {names}.")
    shapes = {**dict.fromkeys(shapeless, ASSUMED), **shapes}
    for layer in net.layer:
        old = [list(shape.dim) for shape in layer.input_param.shape] or [[]]
        named = layer.type == "Input" and shapes.keys() & set(layer.top)
        if named and len(old) in (1, len(layer.top)):
            layer.input_param.ClearField("shape")
            for index, name in enumerate(layer.top):
                layer.input_param.shape.add(dim=shapes.get(name, old[index % len(old)]))
