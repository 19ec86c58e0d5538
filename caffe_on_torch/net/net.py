"""Net: a Caffe net as an ordinary nn.Module."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from caffe_on_torch.files import StrPath
from caffe_on_torch.layers import Layer
from caffe_on_torch.memory import flush_views
from caffe_on_torch.net import weights
from caffe_on_torch.net.frozen import FrozenNet
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.module import GraphModule
from caffe_on_torch.net.params import Learnable
from caffe_on_torch.net.program import Program
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message


class Net(GraphModule):
    """Each layer is a submodule under its own name. `load` and `NetBuilder` make these."""

    # Declared on the class, so that no layer takes one of these names as its key.
    name: str = ""
    phase: int = schema.TEST
    force_backward: bool = False
    debug_info: bool = False
    learnables: tuple[Learnable, ...] = ()

    def __init__(
        self,
        param: Message,
        source: str,
        phase: int,
        graph: Graph,
        layers: list[Layer],
        learnables: list[Learnable],
    ) -> None:
        super().__init__(source, graph, layers)
        self.name, self.phase, self.force_backward = param.name, phase, param.force_backward
        self.debug_info = param.debug_info
        self.learnables = tuple(learnables)
        self.training = phase == schema.TRAIN

    @property
    def layers(self) -> list[Layer]:
        """All layers in order, Splits too."""
        return list(self._keys)

    def load_weights(self, *paths: StrPath, strict: bool = True) -> None:
        """Copy weights in by layer name. With `strict`, every layer that runs must get some."""
        with weights.open_files(paths) as files:
            weights.load(self.layers, files, self.graph if strict else None)

    def save(self, path: StrPath, with_diff: bool = False, hdf5: bool = False) -> None:
        """Write a .caffemodel; as HDF5 if asked, or if the name ends in .h5.

        `with_diff` adds the gradients.
        """
        for layer, key in self._keys.items():
            weights.check_unchanged(layer, self._modules[key], path)
        weights.save(self.name, self.layers, self.learnables, path, with_diff, hdf5)

    def to_proto(self, with_diff: bool = False) -> Message:
        """The NetParameter that `save` writes."""
        layers = (layer.to_proto(with_diff) for layer in self.layers)
        return schema.NetParameter(name=self.name, layer=layers)

    def share_weights(self, source: "Net") -> None:
        """From now on, use the weights of the source's layers of the same names. Diffs stay apart.

        Moving either net to another device ends the sharing.
        """
        for target, owner in weights.pair_up(self.layers, source.layers):
            for index in range(len(target.blobs)):
                target.blob(index).share_data(owner.blob(index))

    def copy_weights(self, source: "Net") -> None:
        """Copy the weights of the source's layers of the same names."""
        for target, owner in weights.pair_up(self.layers, source.layers):
            for index in range(len(target.blobs)):
                target.blob(index).copy_from(owner.blob(index))

    def clear_param_diffs(self) -> None:
        flush_views()
        for learnable in self.learnables:
            if learnable.tensor.grad is not None:
                learnable.tensor.grad.zero_()

    def update(self) -> None:
        """Subtract each learnable blob's diff from its data."""
        for learnable in self.learnables:
            learnable.blob.update()

    def _program(self) -> Program:
        flush_views()
        return super()._program()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        flush_views()
        return super()._apply(fn, recurse)

    def freeze(self) -> FrozenNet:
        """An inference-only copy with BatchNorm folded into convolutions: the fastest path."""
        for layer, key in self._keys.items():
            weights.check_unchanged(layer, self._modules[key], self.source)
        # Inference tensors do not count their edits, which is how packed weights are renewed.
        with torch.inference_mode(False):
            return FrozenNet(copy.deepcopy(self))
