"""Naming, writing and restoring a solver's snapshots."""

import logging
import os
from pathlib import Path

from torch import Tensor

from caffe_on_torch.blob import to_array
from caffe_on_torch.errors import DefinitionError, WeightsError, located
from caffe_on_torch.files import StrPath
from caffe_on_torch.net import Net
from caffe_on_torch.net.weights import copy_into
from caffe_on_torch.proto import schema, snapshots
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import SolverState, StoredBlob
from caffe_on_torch.solvers.optimizer import CaffeOptimizer

log = logging.getLogger(__name__)


def resolve_prefix(param: Message, solver_file: StrPath | None) -> str:
    """Without a prefix, or with a folder for one, snapshots are named after the solver's file."""
    prefix: str = param.snapshot_prefix
    named = Path(solver_file or "solver")
    if not param.HasField("snapshot_prefix"):
        return os.path.splitext(solver_file or named)[0]
    return f"{prefix}/{named.stem}" if os.path.isdir(prefix) else prefix


def prepare_folder(prefix: str) -> None:
    """Make the snapshots' folder, so that a problem with it shows before training does."""
    folder = Path(os.path.dirname(prefix) or ".")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        problem = None if os.access(folder, os.W_OK | os.X_OK) else "it is not writable"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise DefinitionError(
            f"snapshots cannot go in {folder.absolute()}: {problem}. Change snapshot_prefix."
        )


def _history(net: Net, optimizer: CaffeOptimizer) -> list[Tensor]:
    """The first kind of history for all blobs, then the second kind."""
    per_blob = [optimizer.history(learnable.tensor) for learnable in net.learnables]
    return [tensor for kind in zip(*per_blob, strict=True) for tensor in kind]


def write(
    net: Net, optimizer: CaffeOptimizer, param: Message, prefix: str, iteration: int, step: int
) -> str:
    """Write the weights and then the state that names them. Returns the state's path."""
    hdf5 = schema.enum_name(param, "snapshot_format") == "HDF5"
    kind, suffix = ("HDF5", ".h5") if hdf5 else ("binary proto", "")
    model, state = (f"{prefix}_iter_{iteration}.{x}{suffix}" for x in ("caffemodel", "solverstate"))
    prepare_folder(prefix)
    log.info(f"Snapshotting to {kind} file {model}")
    net.save(model, with_diff=param.snapshot_diff)
    log.info(f"Snapshotting solver state to {kind} file {state}")
    history = [StoredBlob(to_array(tensor)) for tensor in _history(net, optimizer)]
    snapshots.write_solver_state(state, SolverState(iteration, model, history, step))
    return state


def restore(net: Net, optimizer: CaffeOptimizer, path: StrPath) -> SolverState:
    """Load the weights and history of a snapshot, or raise before changing either."""
    state = snapshots.read_solver_state(path)
    history = _history(net, optimizer)
    advice = "Resume with the net and solver type that wrote it, or fine-tune from its weights."
    if len(state.history) != len(history):
        raise WeightsError(
            f"{path}: the file has {len(state.history)} blobs of history, the solver needs "
            f"{len(history)}. {advice}"
        )
    for index, (blob, tensor) in enumerate(zip(state.history, history, strict=True)):
        if not blob.fits(tuple(tensor.shape)):
            layer = net.learnables[index % len(net.learnables)].users[0][0]
            raise WeightsError(
                f"{path}: the history of layer {layer.spec.name!r} has shape "
                f"{list(blob.data.shape)}, the net needs {list(tensor.shape)}. {advice}"
            )
    if state.learned_net is not None:
        # A snapshot that was moved or copied has its own weights beside it.
        beside = Path(path).with_name(Path(state.learned_net).name or "_")
        with located(f"the weights of {path}"):
            net.load_weights(beside if beside.exists() else state.learned_net, strict=False)
    for blob, tensor in zip(state.history, history, strict=True):
        copy_into(tensor, blob.data)
    return state
