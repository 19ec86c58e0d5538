"""For inference on the CPU: each stretch of layers as one tape for each shape that recurs."""

import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.layers import Layer
from caffe_on_torch.layers.forks.priors import PriorBox
from caffe_on_torch.memory import WatchedWeight, WeightMemory, memories_of
from caffe_on_torch.net.graph import Graph, Node
from caffe_on_torch.net.passes.convolution import is_finite
from caffe_on_torch.net.program import Program, several
from caffe_on_torch.net.tape import Tape, record

# Each shape has packed weights of its own. Past either limit, the oldest shapes are forgotten.
_MOST_SHAPES = 64
_MOST_BYTES = 2**29

# These run for every weight at every call, so they stay out of Python.
_address, _version, _mode = Tensor.data_ptr, attrgetter("_version"), attrgetter("training")
_resizable = torch.UntypedStorage.resizable
_uses_onednn, _autocasts = torch._C._get_mkldnn_enabled, torch.is_autocast_enabled


def tape_stretches(graph: Graph) -> Graph:
    # A user's layer may write to weights that it shares with ours, in any way.
    for layer in chain.from_iterable(node.layers for node in graph.nodes):
        for index in range(0 if layer.only_launches_kernels else len(layer.blobs)):
            layer.blob(index).memory().share()
    nodes: list[Node] = []
    for places, stretch in graph.stretches(_suits_tape):
        if stretch:
            nodes.append(stretch.as_node(Taped(stretch)))
        else:
            nodes += [graph.nodes[index] for index in places]
    return replace(graph, nodes=tuple(nodes))


def _suits_tape(node: Node) -> bool:
    # Layers with labels look at their values, and the recurrent ones also keep a state.
    return bool(node.bottoms) and all(
        layer.only_launches_kernels and (not layer.label_bottoms or type(layer) is PriorBox)
        for layer in node.layers
    )


def _one_by_one(layers: Sequence[Layer], *bottoms: Tensor) -> Sequence[Tensor]:
    for layer in layers:
        count = len(layer.spec.bottom)
        bottoms = (*several(layer.forward(*bottoms[:count])), *bottoms[count:])
    return bottoms


def _untuned(graph: Graph) -> Graph:
    nodes = (replace(x, op=partial(_one_by_one, x.layers)) if x.layers else x for x in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _weight_tables(nodes: Iterable[Node]) -> list[Iterable[Any]]:
    layers = (layer for node in nodes for layer in node.layers)
    return [table.values() for x in layers for table in (x._parameters, x._buffers) if table]


class Taped:
    """Runs a graph, records it when its inputs' layout comes again, and replays it from then on.

    It notices every change of a weight, but a write to `.data` or `.numpy()` only in a
    WatchedWeight. If an input or a weight is not finite, the layers run untuned.
    """

    def __init__(self, graph: Graph) -> None:
        self._program, self._untuned = Program(graph), Program(_untuned(graph))
        self._layers = [layer for node in graph.nodes for layer in node.layers]
        self._tables = _weight_tables(graph.nodes)
        # Some kernels would lose or spread a NaN, so what can reach them is checked first.
        fussy = (i + 1 for i, node in enumerate(graph.nodes) if hasattr(node.op, "needs_finite"))
        self._upstream = _weight_tables(graph.nodes[: max(fussy, default=0)])
        self._suspects: list[Tensor] = []  # those among them that are not known to be finite
        # Those with no tape have been seen once, or if False, cannot be recorded.
        self.tapes: dict[Hashable, Tape | bool] = {}
        self._state: object = None
        self._stamps: list[int | None] = []
        self._openings = -1
        self._storages: list[Tensor] = []
        self._unexposed: list[torch.UntypedStorage] = []  # those that NumPy has never had
        self._lock = threading.Lock()

    def __call__(self, *bottoms: Tensor) -> list[Tensor]:
        weights = list(chain.from_iterable(self._tables))
        try:
            state = [*map(_address, weights), *map(_version, weights), *map(_mode, self._layers)]
        except (RuntimeError, TypeError):  # made in inference mode, so with no version; or removed
            return self._untuned.run_in_order(bottoms)
        layouts = [(type(x), x.dtype, x.shape, x.stride()) for x in bottoms]
        key = (_uses_onednn(), _autocasts("cpu"), *layouts)
        if (
            state != self._state
            or self._openings != WeightMemory.openings
            or not all(map(_resizable, self._unexposed))
        ):
            self._follow(weights, state)
        if self._upstream and not all(map(is_finite, (*bottoms, *self._suspects))):
            return self._untuned.run_in_order(bottoms)
        tape = self.tapes.get(key)
        if isinstance(tape, Tape):
            # Autograd is off, but would still track views and versions.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return tape.replay(*bottoms)
        if tape and all(type(x) is Tensor for x in bottoms):
            return self._record(key, bottoms, weights)
        tops = self._program.run_in_order(bottoms)
        if tape is None:
            self._keep(key, True)
        return tops

    def _follow(self, weights: list[Tensor], state: object) -> None:
        with self._lock:
            openings, stamps = WeightMemory.openings, [memories_of(x)[0].stamp for x in weights]
            if (state, stamps) != (self._state, self._stamps):
                self.tapes.clear()
                # While these are held, no new weights can turn up at the same addresses.
                self._storages = [x.detach() for x in weights]
                upstream = zip(chain.from_iterable(self._upstream), stamps, strict=False)
                self._suspects = [x for x, stamp in upstream if stamp is None or not is_finite(x)]
            watched = (x.untyped_storage() for x in weights if isinstance(x, WatchedWeight))
            self._unexposed = list(filter(_resizable, watched))
            self._state, self._stamps, self._openings = state, stamps, openings

    def _record(
        self, key: Hashable, bottoms: Sequence[Tensor], weights: list[Tensor]
    ) -> list[Tensor]:
        stamped = list(zip(weights, self._stamps, strict=True))
        fixed = [x for x, stamp in stamped if stamp is not None]
        live = [x for x, stamp in stamped if stamp is None]
        tops, tape = record(self._program.run_in_order, bottoms, fixed, live)
        self._keep(key, tape or False)
        return tops

    def _keep(self, key: Hashable, tape: Tape | bool) -> None:
        with self._lock:
            self.tapes.pop(key, None)
            while len(self.tapes) >= _MOST_SHAPES or self._bytes() > _MOST_BYTES:
                del self.tapes[next(iter(self.tapes))]
            self.tapes[key] = tape

    def _bytes(self) -> int:
        return sum(x.derived_bytes for x in self.tapes.values() if isinstance(x, Tape))
