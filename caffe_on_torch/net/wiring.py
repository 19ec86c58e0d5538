"""Turning Caffe's named, overwritten and aliased blobs into a Graph."""

from torch import Tensor

from caffe_on_torch.errors import DefinitionError, did_you_mean
from caffe_on_torch.layers import Layer
from caffe_on_torch.net.graph import Graph, Node, Value
from caffe_on_torch.proto.stored import Shape

UNNAMED_TOP = "(automatic)"


def reread(written: Tensor, stale: Tensor) -> Tensor:
    """What an alias shows after its memory was written under another name."""
    return written.reshape(stale.shape)


class Wiring:
    """A graph under construction, one layer at a time."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.inputs: dict[str, int] = {}
        self.loss_weights: dict[int, float] = {}
        # For each value that Caffe loses to an in-place layer: the first such layer.
        self.overwriters: dict[int, Layer] = {}
        self._latest: dict[str, int] = {}
        self._unread: set[str] = set()
        self._memory: dict[int, list[int]] = {}  # for each value, those that its buffer now holds

    def shapes(self, names: list[str]) -> list[Shape]:
        return [self.values[self._latest[name]].shape for name in names]

    def add(
        self, layer: Layer, shapes: list[Shape], weights: list[float], blocked: tuple[int, ...]
    ) -> None:
        spec = layer.spec
        bottoms = tuple(self._latest[name] for name in spec.bottom)
        self._unread.difference_update(spec.bottom)
        in_place = [top == bottom for top, bottom in zip(spec.top, spec.bottom, strict=False)]
        tops = []
        for index, shape in enumerate(shapes):
            name = spec.top[index] if spec.top else UNNAMED_TOP
            if any(in_place[index : index + 1]):
                tops.append(self._define(name, shape, bottoms[index]))
            elif spec.top and name in self._latest:
                raise DefinitionError(
                    f"the top {name!r} is produced by multiple sources. Give it a new name; a "
                    "layer can work in place only on a blob that no earlier layer reads."
                )
            else:
                tops.append(
                    self._define(name, shape, bottoms[0] if layer.caffe_buffers.aliases else None)
                )
        self._unread.update(spec.top)
        self.loss_weights.update({t: w for t, w in zip(tops, weights, strict=False) if w})
        if layer.is_input:
            self.inputs.update(zip(spec.top, tops, strict=True))
            return
        self.nodes.append(Node(layer.forward, bottoms, tuple(tops), (layer,), blocked))
        for top, overwrites in zip(tops, in_place, strict=False):
            if overwrites and not layer.caffe_buffers.aliases:
                self._overwrite(layer, top)

    def _define(self, name: str, shape: Shape, sharing: int | None) -> int:
        value = self._latest[name] = len(self.values)
        self.values.append(Value(name, shape))
        self._memory[value] = [] if sharing is None else self._memory[sharing]
        self._memory[value].append(value)
        return value

    def _overwrite(self, layer: Layer, written: int) -> None:
        """Caffe's aliases see an in-place write, and trained weights depend on that."""
        lost = [value for value in self._memory[written] if value != written]
        self._memory[written][:] = [written]
        for value in lost:
            self.overwriters[value] = layer
            name, shape = self.values[value].name, self.values[value].shape
            if self._latest[name] == value:
                self.nodes.append(
                    Node(reread, (written, value), (self._define(name, shape, value),))
                )

    def finish(self) -> Graph:
        """The graph whose outputs are Caffe's: the unread blobs, sorted by name."""
        outputs = self.find(sorted(self._unread, key=str.encode))
        return Graph(tuple(self.values), tuple(self.nodes), self.inputs, outputs, self.loss_weights)

    def find(self, names: list[str]) -> dict[str, int]:
        """The last value of each blob."""
        for name in names:
            if name not in self._latest:
                raise DefinitionError(
                    f"the net has no blob {name!r}.{did_you_mean(name, self._latest)}"
                )
        return {name: self._latest[name] for name in names}
