"""pycaffe's solver classes."""

from collections.abc import Callable
from copy import copy
from typing import ClassVar

from caffe import _state
from caffe._nccl import NCCL
from caffe.io import InputError
from caffe.pycaffe import Net
from caffe_on_torch import solvers
from caffe_on_torch.errors import located
from caffe_on_torch.files import StrPath
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import read_prototxt
from caffe_on_torch.proto.upgrade import upgrade_solver


class Solver:
    """Trains where `set_mode_cpu` or `set_mode_gpu` says; solver_mode has no effect."""

    _type: ClassVar[str | None] = None  # overrides the file's

    def __init__(self, solver_file: StrPath) -> None:
        _state.start()
        param = schema.SolverParameter()
        origin = read_prototxt(solver_file, param)
        if self._type:
            param.ClearField("solver_type")
            param.type = self._type
        stream, team = _state.thread.stream, _state.team()
        self._solver = solvers.Solver(param, _state.device(), origin, stream, team=team)
        if param.random_seed >= 0:
            _state.seed_gpus(param.random_seed + team.rank)
        runners = self._solver.keep_blobs()
        self.net, *self.test_nets = (Net._around(runner, self._solver) for runner in runners)

    def _placed(self) -> solvers.Solver:
        self.net._place()
        return self._solver

    @property
    def param(self) -> Message:
        """The SolverParameter in use: a new `base_lr` acts from the next iteration."""
        return self._solver.param

    @property
    def iter(self) -> int:
        return self._solver.iter

    @property
    def lr(self) -> float:
        """The rate of the next iteration."""
        return copy(self._solver.schedule).rate(self.iter)

    def step(self, iters: int) -> None:
        self._placed().step(iters)

    def solve(self, resume_file: StrPath | None = None) -> None:
        self._placed().solve(resume_file)

    def apply_update(self) -> None:
        """Update the weights from their diffs, and count an iteration."""
        self._placed().apply_update()

    def snapshot(self) -> None:
        self._solver.snapshot()

    def restore(self, resume_file: StrPath) -> None:
        self._solver.restore(resume_file)

    def share_weights(self, net: Net) -> None:
        """Make `net` use the weights that this solver trains."""
        net.share_with(self.net)

    def add_callback(
        self,
        on_start: Callable[[], object] | NCCL,
        on_gradients_ready: Callable[[], object] | None = None,
    ) -> None:
        """Called before and after the passes of each iteration. An NCCL is already at work."""
        if isinstance(on_start, NCCL):
            return
        if on_gradients_ready is None:
            raise InputError("give two functions, on_start and on_gradients_ready, or an NCCL.")
        self._solver.on_start.append(on_start)
        self._solver.on_gradients_ready.append(on_gradients_ready)


class SGDSolver(Solver):
    _type = "SGD"


class NesterovSolver(Solver):
    _type = "Nesterov"


class AdaGradSolver(Solver):
    _type = "AdaGrad"


class RMSPropSolver(Solver):
    _type = "RMSProp"


class AdaDeltaSolver(Solver):
    _type = "AdaDelta"


class AdamSolver(Solver):
    _type = "Adam"


def get_solver(solver_file: StrPath) -> Solver:
    """A solver of the type that the file names."""
    param = schema.SolverParameter()
    with located(read_prototxt(solver_file, param).at("solver_type")):
        upgrade_solver(param)
    return globals().get(f"{param.type}Solver", Solver)(solver_file)
