"""Learning-rate policies. Each gives the factor on base_lr at an iteration."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.registry import Registry

log = logging.getLogger(__name__)

POLICIES: "Registry[Callable[[Schedule, int], float]]" = Registry("lr_policy")


class Schedule:
    """A solver's rate over time. `current_step` is state that snapshots keep."""

    def __init__(self, param: Message) -> None:
        self.param = param
        self.current_step = 0
        self._policy = POLICIES.find(param.lr_policy)
        for field, policy in (("stepsize", "step"), ("max_iter", "poly")):
            if param.lr_policy == policy and getattr(param, field) <= 0:
                raise DefinitionError(f"lr_policy {policy!r} needs a positive {field}.")
        if param.lr_policy == "multifixed" and not 0 < len(param.stagelr) == len(param.stageiter):
            raise DefinitionError("lr_policy 'multifixed' needs a stagelr for each stageiter.")
        # For "plateau": the least smoothed loss so far, and when it or the rate last changed.
        self.least_loss = math.inf
        self.last_event: int | None = None

    @property
    def watches_loss(self) -> bool:
        return self.param.lr_policy == "plateau"

    def observe(self, iteration: int, loss: float) -> None:
        """Take in the smoothed loss, before `rate`."""
        if loss < self.least_loss or self.last_event is None:
            self.least_loss, self.last_event = min(self.least_loss, loss), iteration

    def run_state(self) -> dict[str, Any]:
        state = {"least_loss": self.least_loss, "last_event": self.last_event}
        return state if self.watches_loss else {}

    def set_run_state(self, state: dict[str, Any]) -> None:
        self.least_loss, self.last_event = state["least_loss"], state["last_event"]

    def rate(self, iteration: int) -> float:
        """Call once for each iteration, in order."""
        param = self.param
        with np.errstate(all="ignore"):
            if iteration < param.warmup_iter:
                climb = (param.base_lr - param.warmup_start_lr) * iteration / param.warmup_iter
                return float(np.float32(param.warmup_start_lr + climb))
            base = 1 if param.lr_policy == "multifixed" else param.base_lr
            return float(np.float32(base * self._policy(self, iteration)))


@POLICIES.register("fixed")
def _fixed(schedule: Schedule, iteration: int) -> float:
    return 1


@POLICIES.register("step")
def _step(schedule: Schedule, iteration: int) -> float:
    schedule.current_step = iteration // schedule.param.stepsize
    return np.power(schedule.param.gamma, schedule.current_step)


@POLICIES.register("multistep")
def _multistep(schedule: Schedule, iteration: int) -> float:
    steps = schedule.param.stepvalue
    if schedule.current_step < len(steps) and iteration >= steps[schedule.current_step]:
        schedule.current_step += 1
        log.info(f"MultiStep Status: Iteration {iteration}, step = {schedule.current_step}")
    return np.power(schedule.param.gamma, schedule.current_step)


@POLICIES.register("exp")
def _exp(schedule: Schedule, iteration: int) -> float:
    return np.power(schedule.param.gamma, iteration)


@POLICIES.register("inv")
def _inv(schedule: Schedule, iteration: int) -> float:
    base = np.float32(1) + np.float32(schedule.param.gamma) * np.float32(iteration)
    return np.power(float(base), -schedule.param.power)


@POLICIES.register("poly")
def _poly(schedule: Schedule, iteration: int) -> float:
    left = np.float32(1) - np.float32(iteration) / np.float32(schedule.param.max_iter)
    # Past max_iter the rate stays 0, where Caffe's would be negative or NaN.
    return np.power(max(float(left), 0.0), schedule.param.power)


@POLICIES.register("sigmoid")
def _sigmoid(schedule: Schedule, iteration: int) -> float:
    return 1 / (1 + np.exp(-schedule.param.gamma * (iteration - schedule.param.stepsize)))


@POLICIES.register("plateau")
def _plateau(schedule: Schedule, iteration: int) -> float:
    """From PVANet: step down when a window of iterations brings no new least loss."""
    windows, step, since = (
        schedule.param.plateau_winsize,
        schedule.current_step,
        schedule.last_event,
    )
    if step < len(windows) and since is not None and iteration >= since + windows[step]:
        schedule.current_step, schedule.last_event = step + 1, iteration
        log.info(f"Plateau Status: Iteration {iteration}, step = {schedule.current_step}")
    return np.power(schedule.param.gamma, schedule.current_step)


@POLICIES.register("multifixed")
def _multifixed(schedule: Schedule, iteration: int) -> float:
    """From Intel's Caffe. This gives the rate itself, whatever base_lr is."""
    stages = zip(schedule.param.stageiter, schedule.param.stagelr, strict=True)
    return next((rate for last, rate in stages if iteration <= last), schedule.param.stagelr[-1])
