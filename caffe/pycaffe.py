"""pycaffe's Net."""

import os
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from caffe import _state
from caffe._nccl import NCCL
from caffe.io import Array, InputError
from caffe_on_torch import BlobRunner, Layer, NetBuilder, Solver
from caffe_on_torch.array_blob import ArrayBlob
from caffe_on_torch.distributed import Team
from caffe_on_torch.errors import CaffeError, did_you_mean
from caffe_on_torch.files import StrPath, reading
from caffe_on_torch.layers.data import MemoryData
from caffe_on_torch.layers.python import BlobVec, Python, UserLayer
from caffe_on_torch.net.by_blob import Callback
from caffe_on_torch.net.passes import arrange_weights


class _MissingFile(CaffeError, RuntimeError):
    """pycaffe raises RuntimeError for this."""


def _shown(layer: Layer) -> Any:
    """A Python layer is the user's own object."""
    if isinstance(layer, Python):
        return layer.instance
    shown = UserLayer()
    shown.type, shown.blobs = layer.spec.type, BlobVec(layer)
    return shown


class Net:
    """`Net(prototxt, phase, level=0, stages=None, weights=None)`, or `(prototxt, weights, phase)`.

    The arrays in `blobs` and `params`, and those that passes return, are live views.
    """

    def __init__(
        self,
        network_file: StrPath,
        phase: Any,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: StrPath | None = None,
    ) -> None:
        _state.start()
        if isinstance(phase, str | os.PathLike):
            if level is None:
                raise InputError("give the phase too, as in Net(prototxt, weights, caffe.TEST).")
            weights, phase, level = phase, level, 0
        for path in filter(None, (network_file, weights)):
            with reading(path, _MissingFile) as file:
                file.stat()
        builder = NetBuilder(network_file)
        state = builder.state(phase, level or 0, stages or ())
        paths = [] if weights is None else [weights]
        net = builder.build_for(state, _state.thread.stream, weights=paths, strict=False)
        if net.training and _state.solver_count() > 1:
            Team(_state.shard()).share_out(net.layers)
        net.to(_state.device())
        arrange_weights(net.graph, net.device.type)
        self._adopt(BlobRunner(net, owns_weights=True), None)

    @classmethod
    def _around(cls, runner: BlobRunner, solver: Solver) -> Self:
        net = cls.__new__(cls)
        net._adopt(runner, solver)
        return net

    def _adopt(self, runner: BlobRunner, solver: Solver | None) -> None:
        self._runner, self._net, self._solver = runner, runner.net, solver
        self._shares: list[Net] = []
        self.blobs = OrderedDict((name, ArrayBlob(blob)) for name, blob in runner.blobs.items())
        self.blob_loss_weights = OrderedDict(runner.loss_weights())
        self.inputs, self.outputs = list(self._net.graph.inputs), self._net.output_names
        self.layers = [_shown(layer) for layer in runner.layers]
        self._layer_names = names = [layer.spec.name for layer in runner.layers]
        self.layer_dict = OrderedDict(zip(names, self.layers, strict=True))
        self.params = OrderedDict(
            (name, x.blobs) for name, x in zip(names, self.layers, strict=True) if x.blobs
        )
        self.top_names = OrderedDict((x, runner.top_names(i)) for i, x in enumerate(names))
        self.bottom_names = OrderedDict((x, runner.bottom_names(i)) for i, x in enumerate(names))
        self._blob_names, self._blobs = list(self.blobs), list(self.blobs.values())
        self._blob_places = {name: index for index, name in enumerate(self.blobs)}
        # The first layer of each name.
        self._layer_places = {name: index for index, name in reversed([*enumerate(names)])}
        self._blob_loss_weights = list(self.blob_loss_weights.values())
        self._inputs, self._outputs = self._blob_ids(self.inputs), self._blob_ids(self.outputs)

    def _blob_ids(self, names: Iterable[str]) -> list[int]:
        return [self._blob_places[name] for name in names]

    def _top_ids(self, index: int) -> list[int]:
        return self._blob_ids(self._runner.top_names(index))

    def _bottom_ids(self, index: int) -> list[int]:
        return self._blob_ids(self._runner.bottom_names(index))

    def _place(self) -> BlobRunner:
        """The mode may have changed since the net was built."""
        device = _state.device(self._net.device)
        if device != self._net.device:
            (self._solver or self._net).to(device)
            sources, self._shares = self._shares, []
            for source in sources:
                self.share_with(source)
        return self._runner

    def _forward(self, start: int, end: int) -> float:
        return self._place().forward(start, end).item()

    def _backward(self, start: int, end: int) -> None:
        self._place().backward(start, end)

    def _index(self, name: str | None, default: int) -> int:
        if name is None:
            return default
        if name not in self._layer_places:
            raise InputError(f"there is no layer {name!r}.{did_you_mean(name, self._layer_names)}")
        return self._layer_places[name]

    def _fill(self, kind: str, given: Mapping[str, Array], names: Collection[str]) -> None:
        """Copy arrays into the data or the diffs of these blobs."""
        if set(given) != set(names):
            raise InputError(f"arrays were given for {list(given)}. Give none, or {list(names)}.")
        for name, array in given.items():
            shape = self.blobs[name].shape
            try:
                if np.ndim(array) and np.shape(array)[:1] != shape[:1]:
                    raise ValueError("the batch sizes differ")
                getattr(self.blobs[name], kind)[...] = array
            except ValueError as error:
                raise InputError(
                    f"the array for {name!r} has shape {np.shape(array)}, the blob {shape}: "
                    f"{error}. Reshape one of them, as in net.blobs[{name!r}].reshape(...)."
                ) from None

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **kwargs: Array,
    ) -> dict[str, Array]:
        """Copy in the inputs given by name, and run the layers from `start` to `end`.

        Returns the data of the outputs, or else of the tops of `end`, and of `blobs`.
        """
        first, last = self._index(start, 0), self._index(end, len(self.layers) - 1)
        if kwargs:
            self._fill("data", kwargs, self.inputs)
        self._place().forward(first, last)
        names = self.outputs if end is None else self._runner.top_names(last)
        return {name: self.blobs[name].data for name in (*names, *(blobs or ()))}

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **kwargs: Array,
    ) -> dict[str, Array]:
        """Copy in the outputs' diffs given by name, and run backward from `start` down to `end`.

        Returns the diffs of the inputs, or else of the bottoms of `end`, and of `diffs`.
        """
        first, last = self._index(start, len(self.layers) - 1), self._index(end, 0)
        if kwargs:
            self._fill("diff", kwargs, self.outputs)
        self._backward(first, last)
        names = self.inputs if end is None else self._runner.bottom_names(last)
        return {name: self.blobs[name].diff for name in (*names, *(diffs or ()))}

    def forward_all(self, blobs: Iterable[str] | None = None, **kwargs: Array) -> dict[str, Array]:
        """`forward` on any number of items, a batch at a time. Returns copies."""
        names, count = list(blobs or ()), _count(kwargs)
        passes = [_copied(self.forward(names, None, None, **x)) for x in self._batch(kwargs)]
        return self._joined(passes, count)

    def forward_backward_all(
        self,
        blobs: Iterable[str] | None = None,
        diffs: Iterable[str] | None = None,
        **kwargs: Array,
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """As `forward_all`, with backward. `kwargs` holds the inputs, and any outputs' diffs."""
        blobs, diffs, count = list(blobs or ()), list(diffs or ()), _count(kwargs)
        forwards, backwards = [], []
        for batch in self._batch(kwargs):
            inputs = {name: batch.pop(name) for name in self.inputs if name in batch}
            forwards.append(_copied(self.forward(blobs, None, None, **inputs)))
            backwards.append(_copied(self.backward(diffs, None, None, **batch)))
        return self._joined(forwards, count), self._joined(backwards, count)

    def _batch(self, blobs: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        """Batches as large as the net's first blob. The last is filled up with zeros."""
        size = self._blobs[0].shape[0]
        for start in range(0, _count(blobs), size):
            batch = {}
            for name, array in blobs.items():
                items = np.asarray(array[start : start + size])
                zeros = np.zeros((size - len(items), *items.shape[1:]), items.dtype)
                batch[name] = np.concatenate([items, zeros]) if len(zeros) else items
            yield batch

    def _joined(self, passes: list[dict[str, Array]], count: int) -> dict[str, Array]:
        """Without the padding. A scalar, such as a loss, gives one value for each batch."""
        padding = -count % self._blobs[0].shape[0]
        joined = {}
        for name, first in passes[0].items():
            parts = [arrays[name] for arrays in passes]
            if first.ndim:
                joined[name] = np.concatenate(parts)[: -padding or None]
            else:
                joined[name] = np.array(parts)
        return joined

    def reshape(self) -> None:
        """Give every blob the shape that follows from the inputs'. `forward` also does."""
        self._runner.reshape()

    def clear_param_diffs(self) -> None:
        self._net.clear_param_diffs()

    def copy_from(self, weights_file: StrPath) -> None:
        """Copy weights in by layer name, from either format."""
        self._net.load_weights(weights_file, strict=False)

    load_hdf5 = copy_from

    def share_with(self, other: "Net") -> None:
        """Use the weights of `other`'s layers of the same names."""
        self._place().net.share_weights(other._place().net)
        if other not in self._shares:
            self._shares.append(other)

    def save(self, filename: StrPath) -> None:
        self._net.save(filename)

    def save_hdf5(self, filename: StrPath) -> None:
        self._net.save(filename, hdf5=True)

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        """Give the first layer, a MemoryData, its images and labels."""
        first = self._runner.layers[0]
        if not isinstance(first, MemoryData):
            raise InputError(f"{first.place}: set_input_arrays needs a MemoryData layer first.")
        first.set_arrays(data, labels)

    _set_input_arrays = set_input_arrays

    def before_forward(self, callback: Callback) -> None:
        """Have `callback` called with the index of each layer. The next three are alike."""
        self._runner.before_forward.append(callback)

    def after_forward(self, callback: Callback) -> None:
        self._runner.after_forward.append(callback)

    def before_backward(self, callback: Callback) -> None:
        self._runner.before_backward.append(callback)

    def after_backward(self, callback: Callback | NCCL) -> None:
        """An NCCL needs no callback: it follows the solver's layer_wise_reduce."""
        if not isinstance(callback, NCCL):
            self._runner.after_backward.append(callback)


def _count(arrays: Mapping[str, Array]) -> int:
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(counts := set(lengths.values())) != 1 or 0 in counts:
        raise InputError(f"give arrays by name, with equally many items; found {lengths}.")
    return counts.pop()


def _copied(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array.copy() for name, array in arrays.items()}
