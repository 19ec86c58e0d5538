"""Learning-rate policies. Each gives the factor on base_lr at an iteration."""

import logging
from collections.abc import Callable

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

    def rate(self, iteration: int) -> float:
        """Call once for each iteration, in order."""
        with np.errstate(all="ignore"):
            return float(np.float32(self.param.base_lr * self._policy(self, iteration)))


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
