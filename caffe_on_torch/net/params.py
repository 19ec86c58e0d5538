"""The blobs that a solver updates: who owns each, who shares it, and its multipliers."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from caffe_on_torch.blob import WeightBlob
from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers import Layer
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message


@dataclass
class Learnable:
    """One entry of Caffe's learnable list, which also holds frozen blobs and statistics."""

    users: list[tuple[Layer, int]]  # layer and blob index; the owner comes first
    spec: Message = field(default_factory=schema.ParamSpec)

    @property
    def tensor(self) -> Tensor:
        layer, index = self.users[0]
        return layer.storage(index)

    @property
    def blob(self) -> WeightBlob:
        return WeightBlob(*self.users[0])


class ParamTable:
    """Collects the learnable list as layers are built, sharing blobs by `param.name`."""

    def __init__(self, force_backward: bool) -> None:
        self.learnables: list[Learnable] = []
        self._force_backward = force_backward
        self._by_name: dict[str, Learnable] = {}

    def add(self, layer: Layer) -> None:
        for index in range(len(layer.blobs)):
            given = layer.spec.param[index] if index < len(layer.spec.param) else schema.ParamSpec()
            if learnable := self._by_name.get(given.name):
                _share(learnable, layer, index, given)
            else:
                learnable = Learnable([(layer, index)], schema.clone(given))
                self.learnables.append(learnable)
                if given.name:
                    self._by_name[given.name] = learnable
            if isinstance(learnable.tensor, nn.Parameter):
                learnable.tensor.requires_grad_(self._force_backward or learnable.spec.lr_mult != 0)


def _share(learnable: Learnable, layer: Layer, index: int, given: Message) -> None:
    owner, mine, theirs = learnable.users[0][0].spec.name, layer.blobs[index], learnable.tensor
    permissive = schema.enum_name(given, "share_mode") == "PERMISSIVE"
    if mine.numel() != theirs.numel() or not (permissive or mine.shape == theirs.shape):
        raise DefinitionError(
            f"param {given.name!r} has shape {list(mine.shape)} here, but {list(theirs.shape)} "
            f"in layer {owner!r}. Shapes must be equal, or counts with `share_mode: PERMISSIVE`."
        )
    for multiplier in filter(given.HasField, ("lr_mult", "decay_mult")):
        here, there = getattr(given, multiplier), getattr(learnable.spec, multiplier)
        if learnable.spec.HasField(multiplier) and here != there:
            raise DefinitionError(
                f"param {given.name!r} has {multiplier} {here:g} here, but {there:g} in an "
                "earlier layer. Give a shared param one value."
            )
        setattr(learnable.spec, multiplier, here)
    learnable.users.append((layer, index))
    layer.share_blob(index, theirs)
