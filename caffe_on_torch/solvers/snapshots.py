"""Naming, writing and restoring a solver's snapshots."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from caffe_on_torch.blob import to_array
from caffe_on_torch.errors import DefinitionError, WeightsError, located
from caffe_on_torch.files import StrPath, writing
from caffe_on_torch.net import Net
from caffe_on_torch.net.weights import copy_into
from caffe_on_torch.proto import binary, schema, snapshots
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.span import open_span
from caffe_on_torch.proto.stored import SolverState, StoredBlob
from caffe_on_torch.solvers import side_file
from caffe_on_torch.solvers.divergence import check_weights
from caffe_on_torch.solvers.optimizer import CaffeOptimizer
from caffe_on_torch.solvers.run_state import State
from caffe_on_torch.staging import Stage

log = logging.getLogger(__name__)


def resolve_prefix(param: Message, solver_file: StrPath | None) -> str:
    """Without a prefix, or with a folder for one, snapshots are named after the solver's file."""
    prefix: str = param.snapshot_prefix
    named = Path(solver_file or "solver")
    if not param.HasField("snapshot_prefix"):
        return os.path.splitext(solver_file or named)[0]
    # A folder that is yet to be made must give the same names as it will on the next run.
    is_folder = os.path.isdir(prefix) or prefix.endswith("/")
    return f"{prefix}/{named.stem}" if is_folder else prefix


def _stage(prefix: str) -> Stage:
    folder, name = os.path.split(prefix)
    return Stage(Path(folder), f"{name}_iter")


def _recover(prefix: str) -> None:
    """Finish a snapshot that a killed process had written, but not yet moved into place."""
    with suppress(OSError):  # a folder that is only read from need not be writable
        _stage(prefix).recover()


def latest(prefix: str) -> str | None:
    """The solver state of the whole snapshot with the highest iteration, if there is one."""
    _recover(prefix)
    folder, name = os.path.split(prefix)
    pattern = re.compile(re.escape(name) + r"_iter_([0-9]+)\.solverstate(\.h5)?")
    with writing(folder, WeightsError):
        names = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
        paths = {os.path.join(folder, m[0]): int(m[1]) for m in map(pattern.fullmatch, names) if m}
        newest_first = sorted(paths, key=lambda p: (paths[p], os.lstat(p).st_mtime), reverse=True)
    for path in newest_first:
        try:
            # Opened files are checked, but their values are left for `restore` to read.
            with open_span(path) as file:
                weights = _weights_of(path, snapshots.read_solver_state(path, file))
            if weights:
                with open_span(weights) as file:
                    snapshots.read_weights(weights, file)
            return path
        except WeightsError as error:
            log.warning(f"Skipping the snapshot {path}, which is not whole: {error}")
    log.info(f"There is no snapshot of {prefix} to resume from. Starting afresh.")
    return None


def prepare(net: Net, optimizer: CaffeOptimizer, param: Message, prefix: str) -> None:
    """Meet before training whatever would stop the first snapshot."""
    if not _is_hdf5(param):
        copies = 1 + param.snapshot_diff
        model = sum(_size(layer.blobs) * copies + layer.spec.ByteSize() for layer in net.layers)
        state = _size([x.tensor for x in net.learnables]) * len(optimizer.history_names)
        if (size := max(model, state)) > binary.SIZE_LIMIT:
            raise DefinitionError(
                f"a snapshot of this net needs a file of {size} bytes, past the 2 GiB limit of "
                "binary proto. Put `snapshot_format: HDF5` in the solver."
            )
    _make_folder(prefix)


def _size(blobs: Sequence[Tensor]) -> int:
    return sum(4 * blob.numel() + 16 + 5 * blob.ndim for blob in blobs)


def _is_hdf5(param: Message) -> bool:
    return schema.enum_name(param, "snapshot_format") == "HDF5"


def _make_folder(prefix: str) -> None:
    folder = Path(os.path.dirname(prefix) or ".")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        problem = None if os.access(folder, os.W_OK | os.X_OK) else "it is not writable"
        with suppress(FileNotFoundError):
            os.lstat(f"{prefix}_iter_{2**31}.solverstate.h5")  # the name may be too long
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", str(error))
    if problem:
        raise DefinitionError(
            f"snapshots cannot go in {folder.absolute()}: {problem}. Change snapshot_prefix."
        )


def _history(net: Net, optimizer: CaffeOptimizer) -> list[Tensor]:
    """The first kind of history for all blobs, then the second kind."""
    per_blob = [optimizer.history(learnable.tensor) for learnable in net.learnables]
    return [tensor for kind in zip(*per_blob, strict=True) for tensor in kind]


def write(
    net: Net,
    optimizer: CaffeOptimizer,
    param: Message,
    prefix: str,
    iteration: int,
    step: int,
    ranks: list[State],
) -> str:
    """Write the weights, the solver state and the side file as one. Returns the state's path."""
    kind, suffix = ("HDF5", ".h5") if _is_hdf5(param) else ("binary proto", "")
    model, state = (f"{prefix}_iter_{iteration}.{x}{suffix}" for x in ("caffemodel", "solverstate"))
    check_weights(net, iteration)
    _make_folder(prefix)
    with (
        located(f"the snapshot of iteration {iteration} failed; earlier ones are untouched"),
        writing(state, WeightsError),
        _stage(prefix).writing() as folder,
    ):
        staged = [folder / os.path.basename(path) for path in (model, state)]
        log.info(f"Snapshotting to {kind} file {model}")
        net.save(staged[0], with_diff=param.snapshot_diff)
        log.info(f"Snapshotting solver state to {kind} file {state}")
        history = [StoredBlob(to_array(tensor)) for tensor in _history(net, optimizer)]
        snapshots.write_solver_state(staged[1], SolverState(iteration, model, history, step))
        content = side_file.SideFile(side_file.digests(staged), ranks)
        side_file.write(side_file.beside(staged[1]), content)
    return state


def _weights_of(path: StrPath, state: SolverState) -> StrPath | None:
    if state.learned_net is None:
        return None
    # A snapshot that was moved or copied has its own weights beside it.
    beside = os.path.join(os.path.dirname(path), os.path.basename(state.learned_net))
    return beside if os.path.isfile(beside) else state.learned_net


def restore(net: Net, optimizer: CaffeOptimizer, path: StrPath) -> tuple[SolverState, list[State]]:
    """Load the weights and history of a snapshot, or raise before changing either.

    Also gives the run state of each rank, or of none if no side file belongs to the snapshot.
    """
    _recover(os.fspath(path).rpartition("_iter_")[0])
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
    side = side_file.beside(path)
    content = side_file.read(side) if os.path.exists(side) else None
    if (weights := _weights_of(path, state)) is not None:
        with located(f"the weights of {path}"):
            net.load_weights(weights, strict=False)
    for blob, tensor in zip(state.history, history, strict=True):
        copy_into(tensor, blob.data)
    if content and content.snapshot != side_file.digests([weights or path, path]):
        log.warning(f"Ignoring {side}: the snapshot has been changed or replaced since.")
        content = None
    return state, content.ranks if content else []
