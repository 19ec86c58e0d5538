"""The short ways in: `load` and `read_weights`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from caffe_on_torch.errors import located
from caffe_on_torch.files import StrPath
from caffe_on_torch.net.builder import NetBuilder
from caffe_on_torch.net.net import Net
from caffe_on_torch.net.weights import open_files
from caffe_on_torch.proto import inputs
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.rng import RandomStream


def load(
    prototxt: StrPath,
    weights: StrPath | None = None,
    *,
    phase: str | int = "TEST",
    level: int = 0,
    stages: Iterable[str] = (),
    outputs: Iterable[str] | None = None,
    strict: bool = True,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "fp32",
    compile: bool = False,
) -> Net:
    """A Caffe net as an nn.Module, with the weights of a file or else of its fillers.

    `outputs` names the blobs to return, and the layers that they do not need are not run. With
    `strict`, a layer that the file has no weights for is an error. `input_shapes` overrides the
    prototxt's; an input without one is taken for an image with the channels the weights need.
    For `precision` and `compile`, see `Net.run_with`.
    """
    definition, given = NetDefinition.of(prototxt), dict(input_shapes or {})
    guessed = {
        name: inputs.guess_shape(definition.param, name, weights)
        for name in definition.shapeless
        if name not in given
    }
    note = f"with the guess input_shapes={guessed}, as the prototxt gives none"
    with located(note) if guessed else nullcontext():
        builder = NetBuilder(definition.with_input_shapes(guessed | given))
        state, paths = builder.state(phase, level, stages), [] if weights is None else [weights]
        net = builder.build_for(state, RandomStream(), outputs, paths, strict)
    return net.run_with(precision, compile)


def read_weights(path: StrPath) -> dict[str, list[Tensor]]:
    """The blobs of each layer that has any, with no prototxt. A repeated name gains a `_`."""
    weights: dict[str, list[Tensor]] = {}
    with open_files([path]) as (file,):
        for layer in file.layers:
            if layer.blobs:
                name = layer.name
                while name in weights:
                    name += "_"
                arrays = (blob.read().data for blob in layer.blobs if blob is not None)
                weights[name] = [torch.from_numpy(np.require(x, None, ["A", "W"])) for x in arrays]
    return weights
