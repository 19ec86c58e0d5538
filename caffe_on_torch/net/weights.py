"""Moving weights between layers, files and other nets, by layer name."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from caffe_on_torch.blob import to_array
from caffe_on_torch.errors import WeightsError, located
from caffe_on_torch.files import StrPath
from caffe_on_torch.layers import Layer
from caffe_on_torch.memory import flush_views
from caffe_on_torch.net.params import Learnable
from caffe_on_torch.proto import snapshots
from caffe_on_torch.proto.stored import Floats, SavedLayer, StoredBlob, StoredLayer

log = logging.getLogger(__name__)

_MISMATCH_ADVICE = (
    "Use the prototxt that these weights were trained with, or give the layer a new name to "
    "start it from its filler."
)


def copy_into(tensor: Tensor, array: Floats) -> None:
    flush_views()
    array = array.reshape(tensor.shape)
    if tensor.is_cpu and tensor.dtype == torch.float32:
        # Straight from the file's bytes, which torch would refuse as read-only.
        np.copyto(tensor.detach().numpy(), array)
        torch.autograd.graph.increment_version(tensor)
    else:
        tensor.detach().copy_(torch.from_numpy(array.copy()))


def _by_name(layers: Iterable[Layer]) -> dict[str, list[Layer]]:
    """Layers that have blobs. Names may repeat; the nth of a name pairs with the nth."""
    named: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.blobs:
            named.setdefault(layer.spec.name, []).append(layer)
    return named


def load(layers: Sequence[Layer], paths: Sequence[StrPath], required: Collection[Layer]) -> None:
    """Copy the files' weights into `layers`, in order, or raise before changing any."""
    filled: set[int] = set()
    copies = [copy for path in paths for copy in _match_file(layers, path, filled)]
    files = ", ".join(map(str, paths))
    unfilled = [
        layer
        for layer in layers
        if any(id(layer.storage(index)) not in filled for index in range(len(layer.blobs)))
    ]
    if missing := [layer.spec.name for layer in unfilled if layer in required]:
        raise WeightsError(
            f"{files}: there are no weights for {_listed(missing)}. Use the prototxt that these "
            "weights were trained with; to start those layers from their fillers, fine-tune "
            "with a solver or load with strict=False."
        )
    for target, blob in copies:
        copy_into(target, blob.data)
    if unfilled:
        log.info(f"Not in {files}, so not loaded: {', '.join(x.spec.name for x in unfilled)}")


def _match_file(
    layers: Sequence[Layer], path: StrPath, filled: set[int]
) -> list[tuple[Tensor, StoredBlob]]:
    """Each blob of the file with its target. Adds the ids of the targets' storage to `filled`."""
    waiting, names = _by_name(layers), {layer.spec.name: i for i, layer in enumerate(layers)}
    stored_layers = snapshots.read_weights(path)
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
