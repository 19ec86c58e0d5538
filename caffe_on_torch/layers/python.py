"""The Python layer: a user's class, written against pycaffe's blobs."""

import importlib
import threading
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from caffe_on_torch.array_blob import ArrayBlob
from caffe_on_torch.blob import Blob, WeightBlob
from caffe_on_torch.devices import add_anchor
from caffe_on_torch.errors import CaffeError, DefinitionError, did_you_mean
from caffe_on_torch.layers.base import Buffers, Layer, at_least, register_layer
from caffe_on_torch.memory import flush_views, settle_views
from caffe_on_torch.proto.schema import TEST, TRAIN, Message
from caffe_on_torch.proto.stored import Shape

# A user's class keeps its blobs between calls, so threads take turns.
_running = threading.RLock()


class BlobVec(list[ArrayBlob]):
    """The weights of a layer."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(ArrayBlob(layer.blob(index)) for index in range(len(layer.blobs)))
        self._layer = layer

    def __setitem__(self, index: Any, other: Any) -> None:
        """`net.params[name][i] = blob` makes the layer use that blob's values from then on."""
        self[index].blob.share_data(other.blob)

    def add_blob(self, *shape: int) -> None:
        """Give a Python layer one more weight, of zeros. For use in `setup`."""
        if not isinstance(self._layer, Python) or self._layer.is_set_up:
            raise DefinitionError("add_blob works only in the setup method of a Python layer.")
        self.append(ArrayBlob(self._layer.add_weight(shape)))


class UserLayer:
    """`caffe.Layer`. Subclasses write `setup`, `reshape`, `forward` and `backward`."""

    type = "Python"
    param_str: str
    param_str_: str  # its name in Faster R-CNN's Caffe
    phase: int
    blobs: BlobVec

    def __init__(self, param: Message = None) -> None:
        """Caffe passes the LayerParameter."""

    def run_state(self) -> dict[str, Any]:
        """Write this and `set_run_state` to resume exactly. See `caffe_on_torch.Layer`."""
        return {}

    def set_run_state(self, state: dict[str, Any]) -> None:
        """Go back to what `run_state` gave."""

    def setup(self, bottom: Sequence[ArrayBlob], top: Sequence[ArrayBlob]) -> None:
        """Called once."""

    def reshape(self, bottom: Sequence[ArrayBlob], top: Sequence[ArrayBlob]) -> None:
        """Give the tops their shapes. Called after `setup`, and before each `forward`."""


def _find_class(param: Message) -> type[UserLayer]:
    name = param.module
    if not (name and param.layer) or name.startswith("."):
        raise DefinitionError("python_param must name a `module` and a `layer`, the class in it.")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the user's module is there, and lacks something of its own
        raise DefinitionError(
            f"there is no Python module {name!r}. Add its folder to PYTHONPATH."
        ) from None
    found = getattr(module, param.layer, None)
    if found is None:
        raise DefinitionError(
            f"the module {name!r} has no class {param.layer!r}."
            + did_you_mean(param.layer, dir(module))
        )
    if not (isinstance(found, type) and issubclass(found, UserLayer)):
        raise DefinitionError(f"{name}.{param.layer} must be a class derived from caffe.Layer.")
    return found


@register_layer("Python")
class Python(Layer):
    """Runs `instance` on blobs of its own, which keep their contents between passes."""

    num_bottoms = num_tops = at_least(0)
    shapes_vary = needs_host = True
    caffe_buffers = Buffers(works_in_place=True)
    is_set_up = False
    passes = 0
    _anchor: Tensor

    def setup(self, *bottoms: Shape) -> None:
        spec = self.spec
        add_anchor(self)  # it may have no bottom to follow
        self.bottom = [ArrayBlob(Blob(shape)) for shape in bottoms]
        self.top = [
            self.bottom[index] if name in spec.bottom[index : index + 1] else ArrayBlob(Blob())
            for index, name in enumerate(spec.top)
        ]
        try:
            self.instance: Any = _find_class(spec.python_param)(spec)
            self.instance.param_str, self.instance.phase = spec.python_param.param_str, spec.phase
            self.instance.param_str_ = self.instance.param_str
            self.instance.blobs = BlobVec(self)
            self.instance.setup(self.bottom, self.top)
            self.is_set_up = True
            self.reshape(*bottoms)
        except Exception as error:
            if not isinstance(error, CaffeError):
                error.add_note(f"in {self.place}")
            raise
        for top, weight in zip(self.top, spec.loss_weight, strict=False):
            top.diff[...] = weight

    def add_weight(self, shape: Shape) -> WeightBlob:
        index = len(self._blob_names)
        setattr(self, f"blob{index}", self.add_blob(tuple(map(int, shape))))
        self._blob_names.append(f"blob{index}")
        return self.blob(index)

    def train(self, mode: bool = True) -> Self:
        # Only on a change, since some classes keep a `phase` of their own.
        if mode != self.training and not self.phase_is_fixed:
            self.instance.phase = TRAIN if mode else TEST
        super().train(mode)
        return self

    def run_state(self) -> dict[str, Any]:
        return self.instance.run_state()

    def set_run_state(self, state: dict[str, Any]) -> None:
        self.instance.set_run_state(state)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        # Users' `reshape` methods load data and count calls, so they run only when Caffe's would.
        return [top.shape for top in self.top]

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        for blob, shape in zip(self.bottom, bottoms, strict=True):
            blob.reshape(*shape)
        self.instance.reshape(self.bottom, self.top)
        return self.top_shapes()

    def forward(self, *bottoms: Tensor) -> Tensor | tuple[Tensor, ...]:
        with _running:
            tops = _Call.apply(self, *bottoms, *self.blobs)
        return tops[0] if len(tops) == 1 else tops

    def _call(self, method: str, *arguments: Any) -> None:
        if not hasattr(self.instance, method):
            raise DefinitionError(f"the class {type(self.instance).__name__} needs a {method}().")
        getattr(self.instance, method)(*arguments)
        flush_views()

    def run_forward(self, bottoms: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.passes += 1
        for mine, tensor in zip(self.bottom, bottoms, strict=True):
            mine.blob.data = tensor
        self._call("reshape", self.bottom, self.top)
        self._call("forward", self.bottom, self.top)
        return tuple(top.blob.data.to(self._anchor).detach() for top in self.top)

    def run_backward(self, diffs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
        """The class adds to its weights' diffs by itself, as in Caffe."""
        for top, diff in zip(self.top, diffs, strict=True):
            top.blob.diff = diff
        settle_views(map(self.storage, range(len(self.blobs))))
        self._call("backward", self.top, list(wanted), self.bottom)
        return [
            mine.blob.diff.to(self._anchor, copy=True) if flag else None
            for mine, flag in zip(self.bottom, wanted, strict=True)
        ]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Python, *tensors: Tensor) -> tuple[Tensor, ...]:
        tops = layer.run_forward(tensors[: len(layer.bottom)])
        ctx.layer, ctx.number = layer, layer.passes
        return tops

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[Tensor | None, ...]:
        layer: Python = ctx.layer
        try:
            if ctx.number != layer.passes:
                raise DefinitionError(
                    "it ran forward again before this backward, and a Python layer remembers only "
                    "its last pass. Call backward after each forward."
                )
            wanted = ctx.needs_input_grad[1 : 1 + len(layer.bottom)]
            return None, *layer.run_backward(diffs, wanted), *[None] * len(layer.blobs)
        except CaffeError as error:
            error.locate(layer.place)
            raise
        except Exception as error:
            error.add_note(f"in {layer.place}")
            raise
