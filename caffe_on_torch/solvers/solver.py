"""Solver: Caffe's training loop."""

import enum
import logging
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from itertools import compress
from typing import Any, Self

import torch
from torch import Tensor

from caffe_on_torch.devices import choose_device, working_on
from caffe_on_torch.distributed import Group, Team, find_team
from caffe_on_torch.errors import DefinitionError, located
from caffe_on_torch.files import StrPath
from caffe_on_torch.memory import flush_views, memories_of, settle_views
from caffe_on_torch.net import BlobRunner, Net, weights
from caffe_on_torch.net.passes import arrange_weights
from caffe_on_torch.net.recorder import Recorder, learns_without_a_loss
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import Origin, format_prototxt, read_prototxt
from caffe_on_torch.proto.upgrade import upgrade_solver
from caffe_on_torch.rng import RandomStream
from caffe_on_torch.solvers import parallel, report, scores, snapshots
from caffe_on_torch.solvers.divergence import LossWatch
from caffe_on_torch.solvers.nets import build_nets, check_data
from caffe_on_torch.solvers.optimizer import SOLVERS
from caffe_on_torch.solvers.rates import Schedule
from caffe_on_torch.solvers.replayed import ReplayedUpdate
from caffe_on_torch.solvers.run_state import RunState
from caffe_on_torch.solvers.update import Update, make_optimizer

log = logging.getLogger(__name__)


class Action(enum.Enum):
    NONE = "none"
    STOP = "stop"
    SNAPSHOT = "snapshot"
    SNAPSHOT_AND_STOP = "snapshot and stop"  # whatever snapshot_after_train says


class Solver:
    """Trains `net` as a SolverParameter says, logging Caffe's lines at level INFO.

    `poll` is asked for an Action after each iteration and each test batch. The functions in
    `on_start` are called before an iteration's passes, and those in `on_gradients_ready` after.
    """

    def __init__(
        self,
        param: Message,
        device: torch.device | str | None = None,
        origin: Origin | None = None,
        stream: RandomStream | None = None,
        *,
        precision: str = "fp32",
        compile: bool = False,
        team: Team | None = None,
    ) -> None:
        """`device` overrides solver_mode and device_id. `origin` is where `param` is from.

        Random numbers come from `stream`, if there is one, and random_seed seeds it. For
        `precision` and `compile`, see `Net.run_with`. `team` is by default all the processes that
        were launched together; give `Team()` to train alone among them.
        """
        team = team or find_team()
        self.param = param = schema.SolverParameter.FromString(param.SerializeToString())
        self.snapshot_prefix = snapshots.resolve_prefix(param, origin.name if origin else None)
        origin = origin or Origin("<solver>")
        _check(param, origin)
        with located(origin.at("lr_policy")):
            self.schedule = Schedule(param)
        with located(origin.at("device_id")) if device is None else nullcontext():
            self.device = choose_device(device, param)
        log.info(f"Initializing solver from parameters: \n{format_prototxt(param).rstrip()}")

        seed = param.random_seed + team.rank if param.random_seed >= 0 else None
        if stream and seed is not None:
            stream.seed(seed)
        stream = stream or RandomStream(seed)
        self.net, self.test_nets = build_nets(param, origin, stream)
        for net in (self.net, *self.test_nets):
            net.to(self.device).run_with(precision, compile)
            net.debug_info = param.debug_info
        arrange_weights(self.net.graph, self.device.type)
        self._shared = [weights.pair_up(net.layers, self.net.layers) for net in self.test_nets]
        self._recorders: dict[Net, Recorder] = {}
        with located(origin.name):
            self._make_update()
        if param.debug_info or learns_without_a_loss(self.net):
            self.keep_blobs()
        self.join(team)
        log.info("Solver scaffolding done.")

        self.iter = 0
        self.test_scores: dict[int, dict[str, Tensor]] = {}  # the latest of each test net
        self.poll: Callable[[], Action] = lambda: Action.NONE
        self.harmless_poll = self.poll  # any other may edit weights in the middle of a test
        self.on_start: list[Callable[[], object]] = []
        self.on_gradients_ready: list[Callable[[], object]] = []
        self._losses: deque[Tensor] = deque(maxlen=param.average_loss)
        self._run = RunState([self.net, *self.test_nets], self.schedule, self._losses)
        self._watch = LossWatch(self.net)
        self._stopped = self._resumed = self._can_snapshot = False
        self._pace = report.Pace(0)
        for paths in param.weights:
            for path in paths.split(","):
                self.load_weights(path.strip())

    @classmethod
    def from_file(
        cls, path: StrPath, device: torch.device | str | None = None, **options: Any
    ) -> Self:
        """`options` are the constructor's: precision, compile and team."""
        param = schema.SolverParameter()
        origin = read_prototxt(path, param)
        return cls(param, device, origin, **options)

    def join(self, team: Team) -> None:
        """Train on this rank's records, with gradients averaged over the team."""
        self.team, self._is_level = team, False
        self._averager = parallel.Averager(team) if isinstance(team, Group) else None
        team.share_out(self.net.layers)

    def copy_from_root(self) -> None:
        """Take rank 0's weights, history and iteration, as the first step does by itself."""
        if isinstance(self.team, Group):
            with working_on(self.device):
                parallel.copy_from_root(self.team, self._update)
            progress = self.team.from_root((self.iter, self.schedule.current_step))
            self.iter, self.schedule.current_step = progress
        self._is_level = True

    def _make_update(self) -> None:
        self.optimizer = make_optimizer(self.net, self.param)
        kind = ReplayedUpdate if self.device.type == "cuda" else Update
        self._update = kind(self.net, self.optimizer, self.param)

    def keep_blobs(self) -> list[BlobRunner]:
        """A runner for the train net and for each test net.

        From now on the solver reads their input blobs, and leaves in their blobs, and in the
        weights' diffs, what Caffe would.
        """
        for net in (self.net, *self.test_nets):
            if net not in self._recorders:
                self._recorders[net] = Recorder(BlobRunner(net))
        self._update.passes, self._update.keep_updates = self._recorders[self.net], True
        for tensor in self._update.tensors:
            memories_of(tensor)[0].followers = self.optimizer.history(tensor)
        return [recorder.runner for recorder in self._recorders.values()]

    def to(self, device: torch.device | str) -> Self:
        """Go on training on another device."""
        self._watch.check()
        self.device = choose_device(device)
        history = [self.optimizer.history(tensor) for tensor in self._update.tensors]
        tested = [all(a.storage(0) is b.storage(0) for a, b in pairs) for pairs in self._shared]
        for net in (self.net, *self.test_nets):
            net.to(self.device)
        for net, pairs in compress(zip(self.test_nets, self._shared, strict=True), tested):
            weights.share(pairs, net.learnables)
        self._make_update()
        for tensor, before in zip(self._update.tensors, history, strict=True):
            for new, old in zip(self.optimizer.history(tensor), before, strict=True):
                new.copy_(old)
        self._losses.clear()
        if self._recorders:
            self.keep_blobs()
        return self

    @property
    def loss(self) -> float | None:
        """The mean over the last `average_loss` iterations."""
        return torch.stack(list(self._losses)).mean().item() if self._losses else None

    def load_weights(self, path: StrPath) -> None:
        """Fine-tune: copy a file's layers, by name, into the train and test nets."""
        log.info(f"Finetuning from {path}")
        self.net.load_weights(path, strict=False)
        for net, pairs in zip(self.test_nets, self._shared, strict=True):
            weights.share(pairs, net.learnables)
            if len(pairs) < sum(bool(layer.blobs) for layer in net.layers):
                net.load_weights(path, strict=False)

    def solve(self, resume: StrPath | None = None) -> None:
        """Train up to max_iter, then snapshot, display and test as Caffe does at the end."""
        param = self.param
        log.info(f"Solving {self.net.name}")
        log.info(f"Learning Rate Policy: {param.lr_policy}")
        if resume is not None:
            self.restore(resume)
        if self.team.is_root:
            check_data([self.net, *self.test_nets])
        self._prepare(param.snapshot_after_train)
        with self._watch.indices.watching():
            self.step(param.max_iter - self.iter)
        self._watch.check()
        if param.snapshot_after_train and not self._due(param.snapshot):
            self._snapshot(together=True)
        if self._stopped:
            log.info("Optimization stopped early.")
        else:
            with self._run.testing(self.team):
                self._finish()
        self.team.any(True, patient=True)  # so that the snapshot is there when any rank returns

    def _prepare(self, will_snapshot: bool) -> None:
        if will_snapshot and self.team.is_root and not self._can_snapshot:
            snapshots.prepare(self.net, self.optimizer, self.param, self.snapshot_prefix)
            self._can_snapshot = True
        if not self._is_level:
            self.copy_from_root()

    def _finish(self) -> None:
        param = self.param
        if self._due(param.display):
            with torch.no_grad():
                self._losses.append(self._update.passes.evaluate().loss)
            self._publish()
            log.info(f"Iteration {self.iter}, loss = {self.loss:g}")
        if self._due(param.test_interval):
            self.test_all()
        log.info("Optimization Done.")

    def step(self, iterations: int = 1) -> None:
        """Train for this many iterations, with the tests, displays and snapshots that fall due."""
        param = self.param
        self._prepare(param.snapshot > 0)
        if not self._resumed:
            self._losses.clear()
        self._stopped = self._resumed = False
        with working_on(self.device, self.net.run_options.precision):
            for _ in range(iterations):
                if self._due(param.test_interval) and (self.iter or param.test_initialization):
                    self._watch.check()
                    with self._run.testing(self.team) as undo:
                        self.test_all()
                    (self._stopped,) = self.team.any(self._stopped, patient=True)
                    if self._stopped:
                        undo()
                        break
                self._iterate()
                if not self._obey_poll(self.team, snapshot_anyway=self._due(param.snapshot)):
                    break

    def _iterate(self) -> None:
        display = self._due(self.param.display)
        earlier = self._update.gradients_from(self.on_start)
        if recorder := self._recorders.get(self.net):
            recorder.runner.debug_info = display and self.param.debug_info
        flush_views()
        self._watch.before_passes()
        update, averager = self._update, self._averager
        result = averager.compute_gradients(update) if averager else update.compute_gradients()
        update.add_gradients(earlier)
        self._publish()
        self._watch.after_passes(self.iter, result.loss, self.param.iter_size)
        self._losses.append(result.loss)
        if display:
            self._watch.check()  # first, as it waits for the device
            self._pace.display(self.iter, self.param.display, self.loss)
            report.outputs("Train", self.net, result.outputs)
        for callback in self.on_gradients_ready:
            self._settle_diffs()
            callback()
        self._apply_update()

    def _publish(self) -> None:
        if recorder := self._recorders.get(self.net):
            recorder.publish()

    def _settle_diffs(self) -> None:
        if self._recorders and self.device.type == "cpu":
            settle_views(self._update.tensors)

    def apply_update(self) -> None:
        """End an iteration: turn the weights' diffs into an update, apply it, and count."""
        with working_on(self.device):
            self._apply_update()

    def _apply_update(self) -> None:
        display = self._due(self.param.display)
        if self.schedule.watches_loss:
            self.schedule.observe(self.iter, self.team.from_root(self.loss or 0))
        rate = self.schedule.rate(self.iter)
        if display:
            log.info(f"Iteration {self.iter}, lr = {rate:g}")
        flush_views()
        self._update.follow_edits()
        self._update.apply(self.optimizer.effective_rate(rate, self.iter))
        self._settle_diffs()
        self.iter += 1
        if self._update.norm is not None and (display or self.device.type == "cpu"):
            report.clipping(self._update.norm.item(), self.param.clip_gradients)

    def test_all(self) -> None:
        for index in range(len(self.test_nets)):
            if self.team.is_root and not self._stopped:
                self.test(index)

    def test(self, index: int = 0) -> dict[str, Tensor]:
        """Run a test net on the current weights; return its mean outputs, or none if stopped."""
        log.info(f"Iteration {self.iter}, Testing net (#{index})")
        net, batches = self.test_nets[index], self.param.test_iter[index]
        weights.share(self._shared[index], net.learnables)
        if batches <= 0:
            return {}
        recorder, at_rest = self._recorders.get(net), self.poll is self.harmless_poll
        mean = scores.average(net, batches, lambda *_: self._obey_poll(), recorder, at_rest)
        if mean is None:
            log.info("Test interrupted.")
            return {}
        if self.param.test_compute_loss:
            log.info(f"Test loss: {mean.loss.item():g}")
        report.outputs("Test", net, mean.outputs)
        self.test_scores[index] = mean.outputs
        return mean.outputs

    def snapshot(self) -> str:
        """Write this iteration's snapshot, and return the path of its .solverstate.

        Only rank 0 writes. On the others the path is empty.
        """
        return self._snapshot(together=False)

    def _snapshot(self, together: bool) -> str:
        self._watch.check()
        with self._run.for_snapshot(self.team, together) as ranks:
            if not self.team.is_root:
                return ""
            where = (self.snapshot_prefix, self.iter, self.schedule.current_step)
            return snapshots.write(self.net, self.optimizer, self.param, *where, ranks)

    def latest_snapshot(self) -> str | None:
        """The .solverstate of this solver's newest whole snapshot, to give to `solve`."""
        return snapshots.latest(self.snapshot_prefix)

    def restore(self, path: StrPath) -> None:
        """Go on from a .solverstate; exactly, if its side file is with it."""
        log.info(f"Resuming from {path}")
        state, ranks = snapshots.restore(self.net, self.optimizer, path)
        self.iter, self.schedule.current_step = state.iter, state.current_step
        self._pace = report.Pace(self.iter)
        self._run.resume(ranks, self.team)
        self._resumed = True

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _obey_poll(self, team: Team | None = None, snapshot_anyway: bool = False) -> bool:
        """Act on `poll`, or on that of any rank of `team`, and say whether to go on."""
        action = self.poll()
        is_both = action is Action.SNAPSHOT_AND_STOP
        insists = is_both and not self.param.snapshot_after_train  # else `solve` writes one
        asked = [insists or action is Action.SNAPSHOT, is_both or action is Action.STOP]
        snapshot, self._stopped = team.any(*asked) if team else asked
        if snapshot_anyway or snapshot:
            self._snapshot(together=team is not None)
        return not self._stopped


def _check(param: Message, origin: Origin) -> None:
    with located(origin.at("solver_type")):
        upgrade_solver(param)
    with located(origin.at("type")):
        SOLVERS.find(param.type)
    for field in ("iter_size", "average_loss"):
        if (value := getattr(param, field)) < 1:
            raise DefinitionError(f"{origin.at(field)}: {field} is {value}; it must be at least 1.")
