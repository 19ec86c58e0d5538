"""Running a net as Caffe does: layer by layer, with every named blob kept."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from caffe_on_torch.blob import Blob
from caffe_on_torch.devices import working_on
from caffe_on_torch.errors import DefinitionError, located
from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.data import DummyData
from caffe_on_torch.layers.python import Python
from caffe_on_torch.memory import Memory, flush_views
from caffe_on_torch.net import debug
from caffe_on_torch.net.backward import plan_backward
from caffe_on_torch.net.graph import Node
from caffe_on_torch.net.module import total_loss
from caffe_on_torch.net.net import Net
from caffe_on_torch.net.passes import tune, tune_at_rest
from caffe_on_torch.net.program import Step
from caffe_on_torch.net.segments import keeping
from caffe_on_torch.net.wiring import UNNAMED_TOP
from caffe_on_torch.proto.stored import Shape

Callback = Callable[[int], object]

# How many times over the ranges of layers that keep packed weights may cover the net.
_COPIES = 6


class BlobRunner:
    """Autograd is cut at every blob, so data can be edited, diffs seeded and backward repeated.

    Backward overwrites the diffs of bottoms, and adds to the `grad` of weights. Layers are
    numbered as in `net.layers`, and ranges include both ends.
    """

    def __init__(self, net: Net, every_layer: bool = False, owns_weights: bool = False) -> None:
        """With `every_layer`, backward also visits the layers that no loss needs.

        `owns_weights` promises that nobody writes to a weight's `.data` or `.numpy()`.
        """
        self.owns_weights = owns_weights
        self.net, self.layers, graph = net, net.layers, net.graph
        self.debug_info = net.debug_info
        # Each is called with the index of a layer.
        self.before_forward: list[Callback] = []
        self.after_forward: list[Callback] = []
        self.before_backward: list[Callback] = []
        self.after_backward: list[Callback] = []

        self._name_blobs()
        self.weights = [list(map(layer.blob, range(len(layer.blobs)))) for layer in self.layers]
        self._plan_passes(every_layer)
        for top, bottom in self._aliased.items():
            if self.blob_of[top] is not self.blob_of[bottom]:
                self.blob_of[top].alias(self.blob_of[bottom], graph.values[top].shape)
        self._weighted_shapes: dict[int, Shape] = {}
        for weighted in graph.loss_weights:
            self.loss_diff(weighted)

        self._segments: dict[tuple[int, int, str], list[Step]] = {}
        self._packed: list[tuple[int, int, str]] = []  # the keys of those at rest, oldest first
        self._tapes: dict[Layer, tuple[list[Tensor], Sequence[Tensor]]] = {}
        self._solver_ran = False

    def _name_blobs(self) -> None:
        graph = self.net.graph
        # A Python layer's tops are the net's blobs, so it sees what the user writes to them.
        self._python_tops = {
            value: top.blob
            for node in graph.nodes
            if isinstance(node.layer, Python)
            for value, top in zip(node.tops, node.layer.top, strict=True)
            if top not in node.layer.bottom
        }
        self.blobs: dict[str, Blob] = {}
        self.blob_of: list[Blob] = []  # by value of the graph
        self.names: list[str] = []
        for index, value in enumerate(graph.values):
            name = value.name
            while name in self.blobs and value.name == UNNAMED_TOP:
                name += "_"
            if name not in self.blobs:
                self.blobs[name] = self._python_tops.get(index) or Blob(value.shape)
            self.blob_of.append(self.blobs[name])
            self.names.append(name)
        # DummyData fills these once, and scripts use them as inputs.
        self.constants: set[int] = set()
        for node in graph.nodes:
            if isinstance(node.layer, DummyData):
                for index, top in enumerate(node.tops):
                    constant = node.layer.constant_top(index)
                    if constant is not None and self.names.count(self.names[top]) == 1:
                        self.blob_of[top].data = constant
                        self.constants.add(top)

    def _plan_passes(self, every_layer: bool) -> None:
        graph = self.net.graph
        # A layer's node, and the nodes that stand for the aliases of what it overwrites.
        self._nodes: dict[Layer, Node] = {}
        self._rereads: dict[Layer, list[Node]] = {layer: [] for layer in self.layers}
        self._aliased: dict[int, int] = {}
        self.plan: dict[Layer, tuple[bool, ...]] = {}  # who runs backward, and to which bottoms
        plan = plan_backward(graph, self.net.force_backward)
        for index, node in enumerate(graph.nodes):
            if node.layers:
                self._nodes[layer := node.layers[0]] = node
                if index in plan or every_layer:
                    self.plan[layer] = plan.get(index, (False,) * len(node.bottoms))
                if layer.caffe_buffers.aliases:
                    self._aliased |= dict.fromkeys(node.tops, node.bottoms[0])
            else:
                self._rereads[layer].append(node)
        self._read = {value for node in self._nodes.values() for value in node.bottoms}
        # Weighted tops whose diff backward writes to, so that it cannot hold the weight for long.
        self._overwritten = {
            value
            for value in graph.loss_weights
            if value in self._read or self.names.index(self.names[value]) != value
        }

    @property
    def is_watched(self) -> bool:
        """Whether something happens between one layer and the next."""
        forward = self.before_forward or self.after_forward
        return bool(self.debug_info or forward or self.before_backward or self.after_backward)

    def bottom_names(self, index: int) -> list[str]:
        return list(self.layers[index].spec.bottom)

    def top_names(self, index: int) -> list[str]:
        layer = self.layers[index]
        node = self._nodes.get(layer)
        return [self.names[value] for value in node.tops] if node else list(layer.spec.top)

    def loss_weights(self) -> dict[str, float]:
        """For every blob."""
        given = {self.names[value]: w for value, w in self.net.graph.loss_weights.items()}
        return dict.fromkeys(self.blobs, 0.0) | given

    def loss_diff(self, value: int) -> Blob:
        """The blob of a weighted top, whose diff holds the weight, unless the user changed it."""
        blob = self.blob_of[value]
        if self._weighted_shapes.get(value) != blob.shape or value in self._overwritten:
            self._weighted_shapes[value] = blob.shape
            blob.diff = self.net._anchor.new_full(blob.shape, self.net.graph.loss_weights[value])
        return blob

    def store(self, value: int, tensor: Tensor) -> None:
        if value in self._aliased:
            self.blob_of[value].alias(self.blob_of[self._aliased[value]], tuple(tensor.shape))
        elif value not in self._python_tops:
            self.blob_of[value].data = tensor

    def reshape(self) -> None:
        """Give every blob the shape that follows from the inputs', without running the layers."""
        for layer, node in self._nodes.items():
            with located(layer.place):
                shapes = layer.reshape(*(self.blob_of[value].shape for value in node.bottoms))
            for value, shape in zip(node.tops, shapes, strict=True):
                if value in self._aliased:
                    self.blob_of[value].alias(self.blob_of[self._aliased[value]], shape)
                elif shape != self.blob_of[value].shape and value not in self.constants:
                    self.blob_of[value].reshape(*shape)

    def forward(self, start: int = 0, end: int | None = None) -> Tensor:
        """Run layers on what their bottoms hold. Returns their part of the loss."""
        end = len(self.layers) - 1 if end is None else end
        self._check_range(start, end)
        with working_on(self.net.device):
            if not self.is_watched:
                return total_loss(self.forward_range(start, end), self.net._anchor)
            losses = []
            for index in range(start, end + 1):
                _call(self.before_forward, index)
                losses += self.forward_range(index, index)
                if self.debug_info:
                    tops = {name: self.blobs[name] for name in self.top_names(index)}
                    debug.log_forward(self.layers[index], tops, self.weights[index])
                _call(self.after_forward, index)
            return total_loss(losses, self.net._anchor)

    def backward(self, start: int | None = None, end: int = 0) -> None:
        """Take the tops' diffs back through layers, from `start` down to `end`."""
        start = len(self.layers) - 1 if start is None else start
        self._check_range(start, end)
        with working_on(self.net.device):
            for index in range(start, end - 1, -1):
                _call(self.before_backward, index)
                self.backward_layer(index)
                if self.debug_info and (layer := self.layers[index]) in self.plan:
                    flagged = zip(layer.spec.bottom, self.plan[layer], strict=True)
                    bottoms = {name: self.blobs[name] for name, flag in flagged if flag}
                    debug.log_backward(layer, bottoms, self.weights[index], self.net.force_backward)
                _call(self.after_backward, index)

    def _check_range(self, *indices: int) -> None:
        for index in indices:
            if not 0 <= index < len(self.layers):
                raise DefinitionError(
                    f"{self.net.source}: there is no layer {index}; "
                    f"they are numbered from 0 to {len(self.layers) - 1}."
                )

    def _steps_for(self, start: int, end: int) -> list[Step]:
        key = (start, end, self.net.device.type)
        if key not in self._segments:
            layers = [layer for layer in self.layers[start : end + 1] if layer in self._nodes]
            nodes = [self._nodes[layer] for layer in layers]
            # Only the earlier values of an in-place chain can go, and only if backward skips it.
            kept = list({self.names[top]: top for node in nodes for top in node.tops}.values())
            for layer, node in zip(layers, nodes, strict=True):
                kept += [reread.bottoms[0] for reread in self._rereads[layer]]
                kept += [*node.bottoms, *node.tops] if layer in self.plan else []
            # A reread goes through its blob, which must be filled by then.
            rests = not any(layer in self.plan or self._rereads[layer] for layer in layers)
            rewrite = tune_at_rest if self.owns_weights and rests else tune
            if rewrite is tune_at_rest:
                self._make_room(key)
            graph = rewrite(keeping(self.net.graph, nodes, kept), key[2])
            self._segments[key] = list(map(Step, graph.nodes))
        return self._segments[key]

    def _make_room(self, key: tuple[int, int, str]) -> None:
        """Each range at rest packs weights of its own, and a script may ask for every one."""
        self._packed.append(key)
        while sum(end - start + 1 for start, end, _ in self._packed) > _COPIES * len(self.layers):
            self._segments.pop(self._packed.pop(0), None)

    def forward_range(self, start: int, end: int) -> list[tuple[Tensor, float]]:
        """`forward` with no callbacks. Returns the terms of the loss."""
        flush_views()
        weights, like = self.net.graph.loss_weights, self.net._anchor
        values: dict[int, Tensor] = {}
        losses: list[tuple[Tensor, float]] = []
        with torch.no_grad():
            for step in self._steps_for(start, end):
                tops = self._run(step, values)
                for value, top in zip(step.node.tops, tops, strict=True):
                    if value in self.constants:
                        top = self.blob_of[value].data.to(like)
                    else:
                        self.store(value, top)
                    values[value] = top
                    if value in weights:
                        losses.append((top * self.loss_diff(value).diff.to(like), 1))
        return losses

    def _run(self, step: Step, values: dict[int, Tensor]) -> Sequence[Tensor]:
        node = step.node
        bottoms = [
            values.pop(value) if value in values else self.blob_of[value].data.to(self.net._anchor)
            for value in node.bottoms
        ]
        if not node.layers:
            # Many layers at once. Their last tops go first, so that the new ones reuse the memory.
            read = [self.blob_of[value].memory() for value in node.bottoms]
            for value in node.tops:
                memory = self.blob_of[value].memory()
                if isinstance(memory, Memory) and memory not in read:
                    memory.release()
        if not node.layers or (layer := node.layers[0]) not in self.plan:
            return step(node.op, bottoms)
        self._tapes.pop(layer, None)
        flagged = zip(bottoms, self.plan[layer], strict=True)
        bottoms = [bottom.detach().requires_grad_(flag) for bottom, flag in flagged]
        # The hooks turn off autograd's refusal to run once a weight has changed.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_saved, _same):
            tops = step(node.op, list(bottoms))
        self._tapes[layer] = bottoms, tops
        return [top.detach() for top in tops]

    def forget_passes(self) -> None:
        """A solver has run the net whole, which leaves nothing for backward to start from."""
        self._tapes.clear()
        self._solver_ran = True

    def backward_layer(self, index: int) -> None:
        """`backward` for one layer, with no callbacks."""
        layer, like = self.layers[index], self.net._anchor
        if layer not in self.plan:
            return
        flush_views()
        for reread in reversed(self._rereads[layer]):
            if reread.tops[0] in self._read:
                written, alias = (self.blob_of[value] for value in reread.bottoms)
                written.diff = written.diff.to(like) + alias.diff.to(like).reshape(written.shape)
                alias.diff = like.new_zeros(alias.shape)
        node, (bottoms, tops) = self._nodes[layer], self._tape(index)
        seeded = [
            (top, self.blob_of[value].diff.to(top))
            for value, top in zip(node.tops, tops, strict=True)
            if top.requires_grad
        ]
        # Given no `grad` to add to, autograd may adopt the memory of a top's diff for one.
        for tensor in (blob.weight for blob in self.weights[index]):
            if tensor.requires_grad and tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor)
        if seeded:
            roots, diffs = zip(*seeded, strict=True)
            torch.autograd.backward(roots, diffs, retain_graph=True)
        for value, bottom in zip(node.bottoms, bottoms, strict=True):
            if bottom.requires_grad:
                diff = torch.zeros_like(bottom) if bottom.grad is None else bottom.grad
                bottom.grad, weight = None, self.net.graph.loss_weights.get(value)
                self.blob_of[value].diff = diff + weight if weight else diff
        if layer.in_place and 0 in node.blocked:
            # The blob still holds the top's diff, which must go no further.
            self.blob_of[node.bottoms[0]].diff = torch.zeros_like(bottoms[0])

    def _tape(self, index: int) -> tuple[list[Tensor], Sequence[Tensor]]:
        layer = self.layers[index]
        if layer not in self._tapes and not self._solver_ran:
            # Scripts use backward alone as a transposed convolution.
            self._run(self._steps_for(index, index)[0], {})
        node, tape = self._nodes[layer], self._tapes.get(layer)
        shapes = [self.blob_of[value].shape for value in (*node.bottoms, *node.tops)]
        if tape is None or shapes != [tensor.shape for tensor in (*tape[0], *tape[1])]:
            why = "a solver's step" if tape is None else "a change of shape"
            raise DefinitionError(f"{layer.place}: after {why}, run forward before backward.")
        return tape


def _saved(tensor: Tensor) -> Tensor:
    """A weight is kept itself, since viewing it may move its values to another layout."""
    return tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _call(callbacks: list[Callback], index: int) -> None:
    for callback in callbacks:
        callback(index)
