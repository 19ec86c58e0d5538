"""A random net under construction, which keeps to the rules of Caffe's wiring."""

import math
import random
from dataclasses import dataclass, field

from google.protobuf import text_format

from caffe_on_torch import CaffeError
from caffe_on_torch.layers import LAYERS
from caffe_on_torch.proto import schema
from caffe_on_torch.rng import RandomStream
from tests import parity
from tests.helpers import layer

MOST_VALUES = 1500


class Unsuitable(Exception):
    """The layer that was drawn does not fit the blobs. Another is drawn."""


@dataclass(eq=False)
class Blob:
    name: str
    shape: tuple
    used: bool = False  # read or given a loss weight, so nothing can run in place on it
    is_label: bool = False


@dataclass
class Sketch:
    random: random.Random
    forced: bool
    seeded_dropout: bool
    inputs: dict = field(default_factory=dict)
    blobs: list = field(default_factory=list)
    aliases: list = field(default_factory=list)
    layers: list = field(default_factory=list)
    params: list = field(default_factory=list)  # name, shape, lr_mult

    @property
    def prototxt(self):
        return parity.input_layer(self.inputs) + "".join(self.layers)

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *choices):
        return self.random.choice(choices)

    def axis(self, blob, first=0):
        """Spelled from either end."""
        return self.random.randrange(first, len(blob.shape)) - self.one_of(0, 0, len(blob.shape))

    def input(self, shape):
        self.blobs.append(Blob(f"x{len(self.inputs)}", tuple(shape)))
        self.inputs[self.blobs[-1].name] = tuple(shape)
        return self.blobs[-1]

    def labels(self, shape, classes):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = parity.labels(shape, classes, self.random.randrange(1000))
        return Blob(name, tuple(shape), is_label=True)

    def pick(self, least_axes=1):
        """Mostly the newest blob, so that nets get deep as well as wide."""
        fitting = [blob for blob in self.blobs if len(blob.shape) >= least_axes]
        if not fitting:
            raise Unsuitable
        return fitting[-1] if self.chance(0.6) else self.random.choice(fitting)

    def shaped(self, shape):
        """A blob of the net if one has this shape, and else a new input."""
        fitting = [blob for blob in self.blobs if blob.shape == tuple(shape)]
        return self.random.choice(fitting) if fitting and self.chance(0.9) else self.input(shape)

    def add(self, kind, bottoms, options="", tops=1, in_place=0.0, stop=False):
        """Append a layer, with random sharing, freezing, blocking and loss weights."""
        name = f"l{len(self.layers):02}"
        names = [f"{name}_{index}" for index in range(tops)]
        if bottoms and not bottoms[0].used and bottoms.count(bottoms[0]) == 1:
            names[:1] = [bottoms[0].name] if self.chance(in_place) else names[:1]
        wiring = kind, " ".join(blob.name for blob in bottoms), " ".join(names)
        spec = text_format.Parse(layer(*wiring, options, name), schema.NetParameter()).layer[0]
        built = LAYERS[kind](spec, RandomStream(0))
        try:
            shapes = built.build(*(blob.shape for blob in bottoms))
        except CaffeError:
            raise Unsuitable from None
        # Many of Caffe's layers abort on more than four axes.
        if any(len(shape) > 4 or not 0 < math.prod(shape) <= MOST_VALUES for shape in shapes):
            raise Unsuitable

        if kind != "BatchNorm":
            options += "".join(self._param(tuple(blob.shape)) for blob in built.blobs)
        if bottoms and (stop or self.chance(0.06)):
            flags = [not (stop or blob.is_label) and self.chance(0.4) for blob in bottoms]
            options += f" propagate_down: {str(flags).lower()}"
        weights = [0] * tops
        if tops and not stop and self.chance(0.4 if built.is_loss else 0.05):
            weights = [self.one_of(0, 0.5, -2, 1) for _ in range(tops)]
            options += f" loss_weight: {weights}"
        self.layers.append(layer(*wiring, options, name))

        for blob in bottoms:
            blob.used = True
        made = [Blob(*top) for top in zip(names, shapes, map(bool, weights), strict=True)]
        self.blobs[:] = [blob for blob in self.blobs if blob.name not in names] + made
        return made

    def _param(self, shape):
        fitting = [param for param in self.params if math.prod(param[1]) == math.prod(shape)]
        if fitting and self.chance(0.4):
            name, owned, lr_mult = self.random.choice(fitting)
            mode = "STRICT" if owned == shape else "PERMISSIVE"
            rate = f"lr_mult: {lr_mult}" if self.chance(0.8) else ""
            return f' param {{ name: "{name}" share_mode: {mode} {rate} }}'
        name, lr_mult = f"p{len(self.params)}", self.one_of(1, 1, 1, 2, 0)
        self.params.append((name, shape, lr_mult))
        return f' param {{ name: "{name}" lr_mult: {lr_mult} }}'
