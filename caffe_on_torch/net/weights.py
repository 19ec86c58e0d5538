"""Moving weights between layers, files and other nets, by layer name."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from caffe_on_torch.blob import to_array
from caffe_on_torch.errors import WeightsError, located
from caffe_on_torch.files import StrPath
from caffe_on_torch.layers import Layer
from caffe_on_torch.memory import flush_views
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.params import Learnable
from caffe_on_torch.proto import snapshots
from caffe_on_torch.proto.span import open_span
from caffe_on_torch.proto.stored import Floats, SavedLayer, StoredBlob, StoredLayer

log = logging.getLogger(__name__)

_MISMATCH_ADVICE = (
    "Use the prototxt that these weights were trained with, or give the layer a new name to "
    "start it from its filler."
)


class WeightFile(NamedTuple):
    path: StrPath
    layers: list[StoredLayer]

    def replaces(self, names: Iterable[str]) -> set[str]:
        """Which of a net's layers are sure to get all their blobs from here, or an error."""
        counts = Counter(names)
        return {x.name for x in self.layers if x.blobs and counts[x.name] == 1}


@contextmanager
def open_files(paths: Iterable[StrPath]) -> Iterator[list[WeightFile]]:
    """Checked files, whose large blobs can be read until the block ends."""
    with ExitStack() as stack:
        yield [
            WeightFile(path, snapshots.read_weights(path, stack.enter_context(open_span(path))))
            for path in paths
        ]


def copy_into(tensor: Tensor, array: Floats) -> None:
    flush_views()
    array = array.reshape(tensor.shape)
    if tensor.is_cpu and tensor.dtype == torch.float32:
        # Straight from the file's bytes, which torch would refuse as read-only.
        np.copyto(tensor.detach().numpy(), array)
        torch.autograd.graph.increment_version(tensor)
    else:
        tensor.detach().copy_(torch.from_numpy(array.copy()))


def _copy_blob(tensor: Tensor, blob: StoredBlob) -> None:
    if blob.unread and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():
        flush_views()
        blob.unread.read_into(tensor.detach().numpy())
        torch.autograd.graph.increment_version(tensor)
    else:
        copy_into(tensor, blob.read().data)


def _by_name(layers: Iterable[Layer]) -> dict[str, list[Layer]]:
    """Layers that have blobs. Names may repeat; the nth of a name pairs with the nth."""
    named: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.blobs:
            named.setdefault(layer.spec.name, []).append(layer)
    return named


def load(layers: Sequence[Layer], files: list[WeightFile], strict: Graph | None) -> None:
    """Copy the files' weights into `layers`, in order, or raise before changing any.

    Every layer that runs in the graph `strict` must get some.
    """
    required = {layer for node in strict.nodes for layer in node.layers} if strict else set()
    filled: set[int] = set()
    copies = [copy for file in files for copy in _match_file(layers, *file, filled)]
    paths = ", ".join(str(file.path) for file in files)
    unfilled = [
        layer
        for layer in layers
        if any(id(layer.storage(index)) not in filled for index in range(len(layer.blobs)))
    ]
    if missing := [layer.spec.name for layer in unfilled if layer in required]:
        raise WeightsError(
            f"{paths}: there are no weights for {_listed(missing)}. Use the prototxt that these "
            "weights were trained with; to start those layers from their fillers, fine-tune "
            "with a solver, load with strict=False, or export with --nostrict."
        )
    for target, blob in copies:
        _copy_blob(target, blob)
    if unfilled:
        log.info(f"Not in {paths}, so not loaded: {', '.join(x.spec.name for x in unfilled)}")


def _match_file(
    layers: Sequence[Layer], path: StrPath, stored_layers: list[StoredLayer], filled: set[int]
) -> list[tuple[Tensor, StoredBlob]]:
    """Each blob of the file with its target. Adds the ids of the targets' storage to `filled`."""
    waiting, names = _by_name(layers), {layer.spec.name: i for i, layer in enumerate(layers)}
    copies: list[tuple[Tensor, StoredBlob]] = []
    # HDF5 lists layers by name, but the owner of a shared blob must come before its borrowers.
    for stored in sorted(stored_layers, key=lambda stored: names.get(stored.name, -1)):
        if stored.name not in names:
            log.info(f"Ignoring source layer {stored.name}")
        elif stored.blobs and stored.name not in waiting:
            raise WeightsError(
                f"{path}: layer {stored.name!r}: the file has {len(stored.blobs)} blobs, "
                f"the net needs 0. {_MISMATCH_ADVICE}"
            )
        elif stored.blobs and waiting[stored.name]:
            layer = waiting[stored.name].pop(0)
            with located(f"{path}: layer {stored.name!r} ({layer.spec.type})"):
                copies += _match_layer(layer, stored, filled)
    if waiting and not copies:
        raise WeightsError(
            f"{path}: no layer of the net has weights in this file. The net needs "
            f"{_listed(waiting)}; the file has {_listed(x.name for x in stored_layers if x.blobs)}."
        )
    return copies


def _match_layer(
    layer: Layer, stored: StoredLayer, filled: set[int]
) -> Iterator[tuple[Tensor, StoredBlob]]:
    layer.prepare_to_load([blob.data.shape for blob in stored.blobs if blob is not None])
    for index, (target, blob) in enumerate(zip_longest(layer.blobs, stored.blobs)):
        # HDF5 leaves out a blob that is shared with an earlier layer.
        if target is None or (blob is None and id(layer.storage(index)) not in filled):
            raise WeightsError(
                f"the file has {sum(b is not None for b in stored.blobs)} blobs, the net needs "
                f"{len(layer.blobs)}. {_MISMATCH_ADVICE}"
            )
        if blob is not None:
            if not blob.fits(tuple(target.shape)):
                raise WeightsError(
                    f"blob {index} has shape {list(blob.data.shape)} in the file, the net needs "
                    f"{list(target.shape)}. {_MISMATCH_ADVICE}"
                )
            filled.add(id(layer.storage(index)))
            yield target, blob


def _listed(names: Iterable[str]) -> str:
    names = [repr(name) for name in names]
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more or "none"


def check_unchanged(layer: Layer, module: object, where: StrPath) -> None:
    if module is not layer:
        raise WeightsError(
            f"{where}: layer {layer.spec.name!r} was replaced by a {type(module).__name__}, which "
            "has no Caffe form. Change the prototxt instead, or use torch.save."
        )


def save(
    name: str,
    layers: Sequence[Layer],
    learnables: Iterable[Learnable],
    path: StrPath,
    with_diff: bool,
    hdf5: bool,
) -> None:
    flush_views()
    owners = {learnable.users[0] for learnable in learnables}

    def stored(layer: Layer, index: int) -> StoredBlob:
        data = to_array(layer.blobs[index])
        if not with_diff:
            return StoredBlob(data)
        gradient = layer.storage(index).grad
        diff = np.zeros_like(data) if gradient is None else to_array(gradient).reshape(data.shape)
        return StoredBlob(data, diff)

    saved = []
    for layer in layers:
        indices = range(len(layer.blobs))
        owned = [(layer, index) in owners for index in indices]
        saved.append(SavedLayer(layer.spec, [stored(layer, index) for index in indices], owned))
    snapshots.write_weights(path, name, saved, with_diff, hdf5)


def pair_up(layers: Sequence[Layer], sources: Sequence[Layer]) -> list[tuple[Layer, Layer]]:
    """Each of `layers` with the source of its name, once their blobs are known to match."""
    named, pairs = _by_name(sources), []
    for name, targets in _by_name(layers).items():
        for target, source in zip(targets, named.get(name, []), strict=False):
            mine, theirs = ([list(blob.shape) for blob in x.blobs] for x in (target, source))
            if mine != theirs:
                raise WeightsError(
                    f"{target.place}: its blobs have shapes {mine}, but the layer of that name "
                    f"that it shares them with has {theirs}. Make the two nets agree."
                )
            pairs.append((target, source))
    return pairs


def share(pairs: Iterable[tuple[Layer, Layer]], learnables: Iterable[Learnable]) -> None:
    """Make each layer use its source's tensors. Layers that share with it by `param` follow."""
    wanted = {
        (target, index): source.storage(index)
        for target, source in pairs
        for index in range(len(target.blobs))
    }
    for learnable in learnables:
        fallback = next((wanted[user] for user in learnable.users if user in wanted), None)
        for layer, index in learnable.users if fallback is not None else ():
            tensor = wanted.get((layer, index), fallback)
            if tensor is not None and layer.storage(index) is not tensor:
                layer.share_blob(index, tensor)
