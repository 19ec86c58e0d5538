"""The base class of all layers, and the registry of their types."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from caffe_on_torch.blob import WeightBlob, check_shape
from caffe_on_torch.errors import DefinitionError, located
from caffe_on_torch.layers.fillers import fill
from caffe_on_torch.proto import freeform, schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape
from caffe_on_torch.proto.text import block_text
from caffe_on_torch.registry import Registry
from caffe_on_torch.rng import RandomStream

LAYERS: "Registry[type[Layer]]" = Registry("layer type")
register_layer = LAYERS.register


def at_least(count: int) -> range:
    return range(count, sys.maxsize)


def canonical_axis(axis: int, shape: Shape) -> int:
    """`axis` counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise DefinitionError(f"axis {axis} is out of range for a bottom of shape {list(shape)}.")
    return axis % len(shape)


Reads = tuple[Literal["bottom", "sign of bottom", "top"], ...]
Pass = Literal["in forward", "in backward"]


@dataclass(frozen=True)
class Buffers:
    """How Caffe's own code for a layer treats its buffers, where that shows in results."""

    # The tops are the first bottom's memory, so an in-place layer on one changes them all.
    aliases: bool = False
    # With top == bottom, Caffe's forward pass still gives the right values.
    works_in_place: bool = False
    # With top == bottom, Caffe's backward pass overwrites the diff before it has read it.
    spoils_diff_in_place: bool = False
    # What Caffe's backward pass reads, and so gets wrong once it is overwritten.
    backward_reads: Reads = ()
    # Running in place leaves the sign of every value whose gradient matters.
    keeps_sign: bool = False
    # In place, Caffe keeps a copy of the first bottom for its backward pass.
    copies_bottom: bool = False
    # When Caffe makes the top's diff one buffer with the bottom's, or with the layer's own blob's.
    shares_diff: Pass | None = None
    # When Caffe writes to the first bottom's diff even though no gradient is wanted there.
    writes_diff: Pass | None = None


class Layer(nn.Module):
    """One layer type: `setup` reads its options and makes its blobs, and `forward` is the maths.

    Autograd supplies backward. `forward` must not write to its arguments. `self.training` starts
    as the layer's phase.
    """

    num_bottoms: ClassVar[int | range] = 1
    num_tops: ClassVar[int | range] = 1
    # Bottoms that never get a gradient, even under force_backward.
    label_bottoms: tuple[int, ...] = ()
    # The first top has loss weight 1 unless the prototxt says otherwise, and may go unnamed.
    is_loss: ClassVar[bool] = False
    # The caller supplies the tops.
    is_input: ClassVar[bool] = False
    # The shapes of the tops depend on values, so `top_shapes` is only a first guess.
    shapes_vary: bool = False
    # `forward` reads values on the host or changes Python state, which a CUDA graph would miss.
    needs_host: bool = False
    caffe_buffers = Buffers()

    def __init__(self, spec: Message, stream: RandomStream) -> None:
        """`spec` is the LayerParameter with its phase set; `stream` is the net's randomness."""
        super().__init__()
        self.spec = spec
        self.stream = stream
        self.training = spec.phase == schema.TRAIN
        self.phase_is_fixed = False
        self.awaits_weights = False  # a file is about to replace the blobs, so no filler need run
        self.top_count = max(len(spec.top), int(self.is_loss))
        self.params_written = len(spec.param)  # `setup` may add more
        self.place = f"layer {spec.name!r} ({spec.type})"  # for errors
        self._made: list[Tensor] = []
        self._unread_blocks = {block.name for block in spec.unparsed}
        self._blob_names: list[str] = []
        self._borrowed_shapes: dict[str, Shape] = {}

    def setup(self, *bottoms: Shape) -> None:
        """Read `self.spec`, and assign each `add_blob` to an attribute."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        """Check the bottoms' shapes and give the tops'. Called whenever they change."""
        return [bottoms[0]] * self.top_count

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        """The tops' shapes, when a user asks for them without a pass."""
        return self.top_shapes(*bottoms)

    def differences(self, *bottoms: Shape) -> Iterator[str]:
        """A sentence for each bug of Caffe's that this layer would meet, and does not copy."""
        return iter(())

    def gradient_differences(self, *bottoms: Shape) -> Iterator[str]:
        """Like `differences`, for the bugs that matter only if this layer runs backward."""
        return iter(())

    def read_param(self, block: str, /, **defaults: Any) -> SimpleNamespace:
        """The fields of a block such as `foo_param { ... }`, which needs no schema.

        Name every field that the block may have. Its default gives its type: bool, int, float,
        str, a filler, a dict for an inner block, or a list for a repeated field. A type in place
        of a default makes it required, and `[int]` is a list that is empty by default.
        """
        self._unread_blocks.discard(block)
        with located(block):
            return freeform.read_options(block_text(self.spec, block), defaults)

    def prepare_to_load(self, shapes: Sequence[Shape]) -> None:
        """Told the shapes of a file's blobs before they are checked against this layer's."""

    def run_state(self) -> dict[str, Any]:
        """What later passes depend on besides the blobs, such as a position in the data.

        Give numbers, strings, bytes, NumPy arrays, and lists, tuples and dicts of those. Later
        passes must not change them. Snapshots keep this, so that a run resumes exactly.
        """
        return {}

    def set_run_state(self, state: dict[str, Any]) -> None:
        """Go back to what `run_state` gave. Its keys, tuples and array shapes are today's."""

    def add_blob(self, shape: Shape, filler: Message | None = None, learned: bool = True) -> Tensor:
        """The next blob, in Caffe's order. One that is not `learned` is a buffer to PyTorch."""
        shape, index = check_shape(shape), len(self._made)
        if not self.spec.blobs:
            values = fill(shape, None if self.awaits_weights else filler, self.stream)
        else:
            given = self.spec.blobs[index] if index < len(self.spec.blobs) else schema.BlobProto()
            values = np.array(given.double_data or given.data, np.float32)
            if len(values) != (count := math.prod(shape)):
                raise DefinitionError(
                    f"`blobs` number {index} must hold {count} values, in shape {list(shape)}."
                )
        tensor = torch.from_numpy(values.reshape(shape))
        self._made.append(nn.Parameter(tensor) if learned else nn.Buffer(tensor))
        return self._made[-1]

    def build(self, *bottoms: Shape) -> list[Shape]:
        """Check the counts, set the layer up, and give the shapes of its tops."""
        _check_count("bottom", len(bottoms), self.num_bottoms)
        _check_count("top", self.top_count, self.num_tops)
        self.setup(*bottoms)
        if self._unread_blocks:
            raise DefinitionError(
                f"nothing reads {', '.join(sorted(self._unread_blocks))}. Correct the name, "
                "remove the block, or call self.read_param for it in the layer's setup."
            )
        names = {id(t): name for name, t in (*self._parameters.items(), *self._buffers.items())}
        self._blob_names = [names[id(blob)] for blob in self._made]
        for field in ("param", "blobs"):
            if len(getattr(self.spec, field)) > len(self._made):
                raise DefinitionError(
                    f"there are {len(getattr(self.spec, field))} `{field}` blocks, but the layer "
                    f"has {len(self._made)} blobs. Remove the extra ones."
                )
        self._made.clear()
        self.spec.ClearField("blobs")
        return [check_shape(shape) for shape in self.top_shapes(*bottoms)]

    @property
    def blobs(self) -> list[Tensor]:
        """The layer's parameters and statistics, in Caffe's order and shapes."""
        return [getattr(self, name) for name in self._blob_names]

    @property
    def hook_tables(self) -> list[dict[int, Any]]:
        """All empty, unless the layer has hooks."""
        forward = [self._forward_hooks, self._forward_pre_hooks]
        return [*forward, self._backward_hooks, self._backward_pre_hooks]

    @property
    def only_launches_kernels(self) -> bool:
        """Whether a record of its calls to torch can stand in for `forward`."""
        built_in = type(self).__module__.startswith("caffe_on_torch.layers.")
        return built_in and not (self.shapes_vary or self.needs_host)

    @property
    def in_place(self) -> bool:
        """Whether the prototxt gives the first top the name of the first bottom."""
        return bool(self.spec.top) and self.spec.top[:1] == self.spec.bottom[:1]

    def blob(self, index: int) -> WeightBlob:
        """One of `blobs`, together with its diff."""
        return WeightBlob(self, index)

    def param_propagate_down(self, index: int) -> bool:
        """Whether backward computes this blob's diff. `requires_grad_` on it changes that."""
        return self.storage(index).requires_grad

    @property
    def loss_weights(self) -> list[float]:
        """One for each top."""
        return list(self.spec.loss_weight) or [0.0] * self.top_count

    def to_proto(self, with_diff: bool = False) -> Message:
        """The LayerParameter, with the blobs in it."""
        proto = schema.clone(self.spec)
        proto.blobs.extend(self.blob(i).to_proto(with_diff) for i in range(len(self.blobs)))
        return proto

    def storage(self, index: int) -> Tensor:
        """The tensor behind a blob: the same object in all layers that share it."""
        return super().__getattr__(self._blob_names[index])  # type: ignore[return-value]

    def share_blob(self, index: int, storage: Tensor) -> None:
        """Use another layer's tensor, which needs only the same number of values."""
        name = self._blob_names[index]
        shape = getattr(self, name).shape
        delattr(self, name)
        if isinstance(storage, nn.Parameter):
            self.register_parameter(name, storage)
        else:
            self.register_buffer(name, storage)
        self._borrowed_shapes.pop(name, None)
        if storage.shape != shape:
            self._borrowed_shapes[name] = tuple(shape)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            value = super().__getattr__(name)
            if name in self._borrowed_shapes:
                return value.view(self._borrowed_shapes[name])
            return value

    def train(self, mode: bool = True) -> "Layer":
        """A layer whose prototxt gives it a `phase` of its own keeps it."""
        return self if self.phase_is_fixed else super().train(mode)

    def extra_repr(self) -> str:
        wiring = f"{', '.join(self.spec.bottom)} -> {', '.join(self.spec.top)}".strip()
        return ", ".join([wiring, *(str(list(blob.shape)) for blob in self.blobs)])


def _check_count(kind: str, found: int, allowed: int | range) -> None:
    if isinstance(allowed, int):
        allowed = range(allowed, allowed + 1)
    if found not in allowed:
        wanted = (
            f"at least {allowed.start}"
            if allowed.stop == sys.maxsize
            else " or ".join(map(str, allowed))
        )
        raise DefinitionError(f"the number of {kind}s is {found}, but this type takes {wanted}.")
