"""A net's shapes and sizes, found without weights, data, or any code of the user's.

A size that cannot be known is tried with two values. Whatever comes out the same with both does not
depend on it, so a missing database hides the first layer's weights but not the last one's.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import Tensor

from caffe_on_torch.blob import check_shape
from caffe_on_torch.data.transformer import read_mean
from caffe_on_torch.errors import CaffeError
from caffe_on_torch.layers import LAYERS, Layer
from caffe_on_torch.layers.convolution import Convolution, Deconvolution
from caffe_on_torch.layers.forks.variants import layer_class
from caffe_on_torch.layers.linear import InnerProduct
from caffe_on_torch.layers.recurrent import Recurrent
from caffe_on_torch.net.entries import Entry
from caffe_on_torch.net.params import ParamTable
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape
from caffe_on_torch.rng import RandomStream

Trials: TypeAlias = tuple[Shape, ...]  # a blob's shape in each of the two trials
PartShape: TypeAlias = tuple[int | None, ...] | None

_ANY_BLOB = ((2, 32, 224, 224), (3, 64, 320, 320))
_ANY_IMAGE = ((2, 1, 224, 224), (3, 3, 320, 320))
_WORTH_FILLING = 2**10  # which checks the filler's options
_MOST_IN_A_TRIAL = 2**48  # a size that is only tried may take a blob past Caffe's limit


@dataclass
class Outlined:
    """One layer. A number is None if it cannot be known."""

    entry: Entry
    shapes: list[PartShape] = field(default_factory=list)
    parameters: int | None = None  # without those that an earlier layer owns
    flops: int | None = None
    top_bytes: int | None = None  # of the tops that have memory of their own
    problem: str = ""


def outline(
    entries: Iterable[Entry],
    given: Mapping[str, Sequence[int]],
    shapeless: Sequence[str],
    unreadable: Iterable[Entry],
) -> list[Outlined]:
    """`given` overrides the shapes of inputs, and of tops that cannot be known.

    `shapeless` inputs have only an assumed shape, and `unreadable` layers have lost options.
    """
    walk, skipped = _Walk(given, shapeless), set(map(id, unreadable))
    return [walk.add(entry, id(entry) not in skipped) for entry in entries]


class _Walk:
    def __init__(self, given: Mapping[str, Sequence[int]], shapeless: Sequence[str]) -> None:
        self.given = {name: (check_shape(tuple(shape)),) * 2 for name, shape in given.items()}
        self.shapeless, self.stream = shapeless, RandomStream(None)
        self.blobs: dict[str, Trials] = {}
        self.params, self.shared = ParamTable(False), {""}

    def add(self, entry: Entry, is_readable: bool) -> Outlined:
        spec, row = entry.spec, Outlined(entry)
        bottoms = [self.blobs.get(name, _ANY_BLOB) for name in spec.bottom]
        trials = [tuple(bottom[trial] for bottom in bottoms) for trial in range(2)]
        is_ours = is_readable and spec.type in LAYERS and spec.type != "Python"
        built = self._build(row, trials) if is_ours else []
        if built:
            tops = list(zip(*(shapes for _, shapes in built), strict=True))
            row.parameters = _agreed(self._owned(layer) for layer, _ in built)
            row.flops = _agreed(
                _flops(layer, trial, shapes)
                for (layer, shapes), trial in zip(built, trials, strict=True)
            )
        else:
            tops = _guess_tops(spec, bottoms)
            if is_ours and not spec.bottom and spec.type != "Parameter":
                row.parameters = row.flops = 0
        self.shared.update(param.name for param in spec.param)

        own = []
        for name, top in zip(spec.top, tops, strict=False):
            if not spec.bottom or not built:
                top = self.given.get(name, _ANY_IMAGE if name in self.shapeless else top)
            if name not in spec.bottom and not (built and built[0][0].caffe_buffers.aliases):
                own.append(top)
            self.blobs[name] = top
            row.shapes.append(_merged(top))
        row.top_bytes = _agreed(sum(4 * math.prod(top[i]) for top in own) for i in range(2))
        return row

    def _build(self, row: Outlined, trials: list[Trials]) -> list[tuple[Layer, list[Shape]]]:
        """The layer and its tops in each trial; nothing if either fails."""
        built, errors, is_exact = [], [], trials[0] == trials[1]
        for bottoms in trials[:1] if is_exact else trials:
            try:
                layer = _weightless(row.entry.spec, self.stream, is_exact)
                row.entry.check_counts(layer.top_count)
                built.append((layer, layer.build(*bottoms)))
                if is_exact:
                    self.params.add(layer)
            except CaffeError as error:
                errors.append(str(error))
        # An error that changes with the trial may come from the values that were tried.
        if errors and (is_exact or errors[1:] == errors[:1]):
            row.problem = errors[0]
        return built * 2 if is_exact else [] if errors else built

    def _owned(self, layer: Layer) -> int:
        borrowed = {i for i, p in enumerate(layer.spec.param) if p.name and p.name in self.shared}
        return sum(blob.numel() for i, blob in enumerate(layer.blobs) if i not in borrowed)


def _weightless(spec: Message, stream: RandomStream, is_exact: bool) -> Layer:
    """A layer whose large blobs have their shapes, but one value each."""
    spec = schema.clone(spec)
    if spec.type == "DummyData":
        spec.dummy_data_param.ClearField("data_filler")  # zeros take no memory until touched
    layer = layer_class(spec)(spec, stream)

    def add_blob(shape: Shape, filler: Message | None = None, learned: bool = True) -> Tensor:
        if spec.blobs or math.prod(shape) <= _WORTH_FILLING:
            return Layer.add_blob(layer, shape, filler, learned)
        blob = Layer.add_blob(layer, (0,), filler, learned)
        if is_exact or math.prod(shape) > _MOST_IN_A_TRIAL:
            check_shape(shape)
        blob.data = blob.new_zeros(()).expand(shape)
        return blob

    layer.add_blob = add_blob  # type: ignore[method-assign]
    return layer


def _guess_tops(spec: Message, bottoms: list[Trials]) -> list[Trials]:
    """What the prototxt alone says about the tops of a layer that cannot be set up."""
    if spec.type in LAYERS and LAYERS[spec.type].is_loss:
        return [((), ()), *[_ANY_BLOB] * len(spec.top)]
    in_place = dict(zip(spec.bottom, bottoms, strict=True))
    tops = [in_place.get(name, _ANY_BLOB) for name in spec.top]
    options = next((v for _, v in spec.ListFields() if getattr(v, "batch_size", 0)), None)
    if options is None or spec.bottom:
        return tops
    tops = [_filled_in(top, options.batch_size) for top in tops]
    if spec.type in ("Data", "ImageData", "WindowData"):
        image = _filled_in(_ANY_IMAGE, options.batch_size, *_image_sizes(spec, options))
        tops[:2] = [image, ((options.batch_size,),) * 2]
    return tops


def _image_sizes(spec: Message, options: Message) -> list[int]:
    """The channels, height and width of a data layer's images, with 0 for what is not stated."""
    transform, sizes = spec.transform_param, [0, 0, 0]
    with suppress(CaffeError):
        sizes = sizes if (mean := read_mean(transform)) is None else list(mean.shape)
    if spec.type != "Data":
        sizes[0] = 3 if getattr(options, "is_color", True) else 1
    elif len(transform.mean_value) > 1:
        sizes[0] = len(transform.mean_value)
    for axis, side in enumerate(("new_height", "new_width"), 1):
        sizes[axis] = transform.crop_size or getattr(options, side, 0) or sizes[axis]
    return sizes


def _filled_in(trials: Trials, *sizes: int) -> Trials:
    """With its first axes replaced by those of `sizes` that are not 0."""
    known = {axis: size for axis, size in enumerate(sizes) if size}
    return tuple(tuple(known.get(*axis) for axis in enumerate(shape)) for shape in trials)


def _agreed(values: Iterable[int]) -> int | None:
    first, second = values
    return first if first == second else None


def _merged(trials: Trials) -> PartShape:
    if len(trials[0]) != len(trials[1]):
        return None
    shape = tuple(map(_agreed, zip(*trials, strict=True)))
    return None if set(shape) == {None} else shape


def _flops(layer: Layer, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
    """A multiplication and an addition for each use of a weight in a product of matrices."""
    if isinstance(layer, Recurrent):
        steps, streams = bottoms[0][:2]
        matrices = sum(blob.numel() for blob in layer.blobs if blob.ndim == 2)
        once = layer.static_weight.numel() if layer.has_static else 0
        return 2 * streams * (steps * (matrices - once) + once)
    if isinstance(layer, InnerProduct):
        return 2 * math.prod(tops[0][:-1]) * layer.weight.numel()
    if isinstance(layer, Convolution | Deconvolution):
        values = sum(map(math.prod, bottoms if layer.transposed else tops))
        return 2 * values * math.prod(layer.weight.shape[1:])
    return 0
