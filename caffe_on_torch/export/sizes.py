"""Which axes of a net's inputs may vary, and inputs on which to trace and check an export."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.export.tracing import Axes
from caffe_on_torch.layers.forks.regions import PSROIPooling, ROIPooling
from caffe_on_torch.layers.recurrent import LSTMUnit, Recurrent
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.proto.stored import Shape

Sizes = dict[str, int]  # by the name of an open axis
# Nets that join maps of several scales take only some sizes. Odd steps try the most rounding.
_STEPS = (7, 13, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Freedom:
    """Open axes, with the sizes to trace at and the sizes to check at."""

    axes: Axes
    traced: tuple[Sizes, ...]
    checked: tuple[Sizes, ...]


def freedoms(graph: Graph) -> Iterator[Freedom]:
    """What the layers' shapes allow, from the most open axes down to none."""
    counts, image = _counts(graph), _image(graph)
    batch = {name: sizes for name, sizes in counts.items() if name == "batch"}
    seen = []
    for groups in (counts | image, counts, batch, image, {}):
        if groups not in seen:
            seen.append(groups)
            axes: Axes = {name: {} for name in graph.inputs}
            for label, (places, _) in groups.items():
                for name, axis in places:
                    axes[name][axis] = label
            first, second, third = ({k: x[1][i] for k, x in groups.items()} for i in range(3))
            if all(_shapes(graph, axes, sizes) for sizes in (first, second, third)):
                count = 2 if groups else 1
                yield Freedom(axes, (first, second)[:count], (first, third)[:count])


# By an axis's name: the inputs and positions that have it, and three sizes for it.
Groups = dict[str, tuple[list[tuple[str, int]], tuple[int, int, int]]]


def _declared(graph: Graph) -> dict[str, Shape]:
    return {name: graph.values[value].shape for name, value in graph.inputs.items()}


def _allows(graph: Graph, places: list[tuple[str, int]], sizes: tuple[int, ...]) -> bool:
    axes = {name: {axis: "" for x, axis in places if x == name} for name in graph.inputs}
    return bool(places) and all(_shapes(graph, axes, {"": size}) for size in sizes)


def _counts(graph: Graph) -> Groups:
    """The batch, and the first axis of any input that has a count of its own, such as regions."""
    declared = {name: shape for name, shape in _declared(graph).items() if shape}
    first = next(iter(declared.values()), ())
    regions = {
        node.bottoms[1] for node in graph.nodes if isinstance(node.layer, ROIPooling | PSROIPooling)
    }
    batch = [
        (name, 0)
        for name, shape in declared.items()
        if shape[0] == first[0] and graph.inputs[name] not in regions
    ]
    if any(isinstance(node.layer, Recurrent | LSTMUnit) for node in graph.nodes):
        # Time comes first, but for a static input.
        static = {x.bottoms[2] for x in graph.nodes if getattr(x.layer, "has_static", False)}
        batch = [(x, int(graph.inputs[x] not in static)) for x in declared if len(declared[x]) > 1]
    groups: Groups = {}
    if _allows(graph, batch, (1, 2, 3)):
        groups["batch"] = batch, (1, 2, 3)
    for name in declared:
        if name not in dict(batch) and _allows(graph, [(name, 0)], (4, 5, 7)):
            groups[f"{name}_count"] = [(name, 0)], (4, 5, 7)
    return groups


def _image(graph: Graph) -> Groups:
    images = {name: shape[2:] for name, shape in _declared(graph).items() if len(shape) == 4}
    if not images:
        return {}
    height, width = next(iter(images.values()))
    names = [name for name, size in images.items() if size == (height, width)]
    axes = {name: {2: "height", 3: "width"} if name in names else {} for name in graph.inputs}

    def varying(size: Shape) -> list[bool] | None:
        shapes = _shapes(graph, axes, {"height": size[0], "width": size[1]})
        pairs = zip(shapes or (), graph.values, strict=False)
        return shapes and [
            a != b for new, old in pairs for a, b in zip(new, old.shape, strict=True)
        ]  # type: ignore[return-value]

    # Every size that can change must differ between the traced examples, or it is taken for fixed.
    far = varying((height + 1024, width + 2048)) or varying((height * 4, width * 8))
    others = [(height + step, width + 2 * step) for step in _STEPS]
    second = next((size for size in others if far and varying(size) == far), None)
    if second is None:
        return {}
    others = [(height + 2 * step, width + step) for step in (3, *_STEPS)]
    third = next(filter(varying, others), second)
    return {
        label: ([(name, axis) for name in names], (side, second[axis - 2], third[axis - 2]))
        for label, axis, side in (("height", 2, height), ("width", 3, width))
    }


def _input_shapes(graph: Graph, axes: Axes, sizes: Sizes) -> dict[str, Shape]:
    return {
        name: tuple(sizes[axes[name][i]] if i in axes[name] else n for i, n in enumerate(shape))
        for name, shape in _declared(graph).items()
    }


def _shapes(graph: Graph, axes: Axes, sizes: Sizes) -> list[Shape] | None:
    """Every value's shape, or None if a layer refuses these sizes."""
    shapes = [value.shape for value in graph.values]
    for name, shape in _input_shapes(graph, axes, sizes).items():
        shapes[graph.inputs[name]] = shape
    for node in graph.nodes:
        bottoms = [shapes[value] for value in node.bottoms]
        try:
            tops = node.layer.top_shapes(*bottoms) if node.layer else bottoms[1:]
        except DefinitionError:
            return None
        for value, shape in zip(node.tops, tops, strict=True):
            shapes[value] = shape
    return shapes


def made_up_inputs(graph: Graph, axes: Axes, sizes: Sizes, seed: int) -> dict[str, Tensor]:
    """Values in [0, 1), but for the inputs that a layer takes for indices or boxes."""
    generator = torch.Generator().manual_seed(seed)
    shapes = _input_shapes(graph, axes, sizes)
    inputs = {
        name: torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        for name, shape in shapes.items()
    }
    image = next((shape for shape in shapes.values() if len(shape) == 4), (1, 1, 64, 64))
    roles = _roles(graph)
    for name, x in inputs.items():
        match roles.get(graph.inputs[name]):
            case "ROIPooling" | "PSROIPooling":
                rows = x.view(-1, 5)
                rows[:, 3:] += rows[:, 1:3]
                rows *= rows.new_tensor([image[0], *[image[3] / 2, image[2] / 2] * 2])
                rows[:, 0].floor_()
            case "Proposal":
                x.fill_(1).view(-1)[:2] = x.new_tensor(image[2:])
            case "LSTM" | "RNN" | "LSTMUnit" | "Filter":
                inputs[name] = (x > 0.25).float()
            case "Embed":
                inputs[name] = (x * _vocabulary(graph)).floor()
    return inputs


def _roles(graph: Graph) -> Mapping[int, str]:
    """For each value that is the last label bottom of a layer: that layer's type."""
    layers = ((node, node.layer) for node in graph.nodes if node.layer)
    return {
        node.bottoms[index]: layer.spec.type
        for node, layer in layers
        for index in layer.label_bottoms[-1:]
        if index < len(node.bottoms)
    }


def _vocabulary(graph: Graph) -> int:
    embeds = (node.layer for node in graph.nodes if node.layer and node.layer.spec.type == "Embed")
    return min(layer.spec.embed_param.input_dim for layer in embeds)
