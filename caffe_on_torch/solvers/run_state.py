"""All that decides how a run goes on, apart from what Caffe's snapshots hold."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from caffe_on_torch.blob import to_array
from caffe_on_torch.distributed import Team
from caffe_on_torch.layers import Layer
from caffe_on_torch.net import Net
from caffe_on_torch.net.weights import copy_into, pair_up
from caffe_on_torch.rng import RandomStream
from caffe_on_torch.solvers.rates import Schedule

log = logging.getLogger(__name__)

State = dict[str, Any]


class Part(Protocol):
    """Something with state. `Layer` documents the two methods."""

    def run_state(self) -> State: ...

    def set_run_state(self, state: State) -> None: ...


class _Randomness:
    def __init__(self, stream: RandomStream) -> None:
        self.stream = stream

    def run_state(self) -> State:
        return {"caffe": self.stream.state, "torch": torch.get_rng_state().numpy()}

    def set_run_state(self, state: State) -> None:
        self.stream.state = state["caffe"]
        torch.set_rng_state(torch.from_numpy(state["torch"]))


class _GpuRandomness:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def run_state(self) -> State:
        return {"torch": torch.cuda.get_rng_state(self.device).numpy()}

    def set_run_state(self, state: State) -> None:
        torch.cuda.set_rng_state(torch.from_numpy(state["torch"]), self.device)


class _Losses:
    def __init__(self, losses: deque[Tensor], net: Net) -> None:
        self.losses, self.net = losses, net

    def run_state(self) -> State:
        return {"losses": torch.stack(list(self.losses)).tolist() if self.losses else []}

    def set_run_state(self, state: State) -> None:
        self.losses.clear()
        self.losses.extend(self.net._anchor.new_tensor(state["losses"]))


class _Values:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    def run_state(self) -> State:
        return {str(i): to_array(tensor).copy() for i, tensor in enumerate(self.tensors)}

    def set_run_state(self, state: State) -> None:
        for index, tensor in enumerate(self.tensors):
            # Only if changed, so that weights in double precision are not rounded for nothing.
            if not np.array_equal(to_array(tensor), state[str(index)]):
                copy_into(tensor, state[str(index)])


class RunState:
    """The state of one rank's run, as named parts."""

    def __init__(self, nets: Sequence[Net], schedule: Schedule, losses: deque[Tensor]) -> None:
        """`nets` are the train net and then the test nets."""
        self.nets, self.schedule, self.losses = nets, schedule, losses
        self._before_testing: tuple[list[State], State] | None = None

    def _statistics(self) -> _Values:
        """The blobs that a forward pass changes, such as BatchNorm's."""
        blobs = (learnable.tensor for learnable in self.nets[0].learnables)
        return _Values([blob for blob in blobs if not isinstance(blob, nn.Parameter)])

    def _parts(self) -> dict[str, Part]:
        """The names are part of the side file's format."""
        train, *tests = self.nets
        parts: dict[str, Part] = {
            "random numbers": _Randomness(train.layers[0].stream),
            "loss window": _Losses(self.losses, train),
            "rate schedule": self.schedule,
        }
        if train.device.type == "cuda":
            parts["GPU random numbers"] = _GpuRandomness(train.device)
        parts |= _named("train net", train)
        for index, net in enumerate(tests):
            shared = {layer for layer, _ in pair_up(net.layers, train.layers)}
            own = [blob for layer in net.layers if layer not in shared for blob in layer.blobs]
            parts[f"test net {index}, own weights"] = _Values(own)
            parts |= _named(f"test net {index}", net)
        return parts

    def _capture(self) -> State:
        states = {name: part.run_state() for name, part in self._parts().items()}
        return {"seed": self._seed, "parts": {name: s for name, s in states.items() if s}}

    @property
    def _seed(self) -> int:
        return self.schedule.param.random_seed

    def resume(self, ranks: Sequence[State], team: Team) -> None:
        """Go on from a snapshot's states, and say so if that is not exact."""
        self.losses.clear()
        if not ranks:
            reason = "The snapshot has no run state of its own"
        elif len(ranks) != team.count:
            reason = f"The snapshot's number of ranks is {len(ranks)}, not {team.count}"
        elif ranks[team.rank]["seed"] != self._seed:
            reason = "The snapshot was made with another random_seed"
        else:
            self._take(ranks[team.rank])
            return
        log.warning(f"{reason}. As in Caffe, the data and the random numbers do not resume.")

    def _take(self, saved: State) -> None:
        """Take every part that fits, and say which do not."""
        afresh = []
        for layer in (layer for net in self.nets for layer in net.layers):
            if layer.spec.type == "Python" and not (layer.spec.bottom or layer.run_state()):
                log.warning(f"{layer.place} has no run_state method, so its data starts afresh.")
        for name, part in self._parts().items():
            if current := part.run_state():
                try:
                    state = _like(current, saved["parts"][name])
                except (KeyError, ValueError):
                    afresh.append(name)
                else:
                    part.set_run_state(state)
        if afresh:
            log.warning(f"Changed since the snapshot, so starting afresh: {'; '.join(afresh)}.")

    def _rewind(self, parts: State) -> None:
        known = self._parts() | {"statistics": self._statistics()}
        for name, state in parts.items():
            known[name].set_run_state(state)

    @contextmanager
    def testing(self, team: Team) -> Iterator[Callable[[], None]]:
        """A block that a resumed run repeats from its start. Yields a function that undoes it.

        Every rank must enter it.
        """
        own, statistics = self._capture(), self._statistics().run_state()
        self._before_testing = team.gather(own), statistics
        try:
            yield partial(self._rewind, own["parts"] | {"statistics": statistics})
        finally:
            self._before_testing = None

    @contextmanager
    def for_snapshot(self, team: Team, together: bool) -> Iterator[list[State]]:
        """Yield the ranks' states, and for the block, undo what a test under way has done.

        Outside a test, the states of several ranks can be had only if all come `together`.
        """
        if self._before_testing is None:
            yield team.gather(self._capture()) if together or team.count == 1 else []
            return
        (ranks, before), statistics = self._before_testing, self._statistics()
        now = statistics.run_state()
        statistics.set_run_state(before)
        try:
            yield ranks
        finally:
            statistics.set_run_state(now)


def _named(where: str, net: Net) -> dict[str, Layer]:
    seen: Counter[str] = Counter()
    named = {}
    for layer in net.layers:
        name = f"{where}, {layer.spec.type} layer {layer.spec.name}"
        named[name + "'" * seen[name]] = layer
        seen[name] += 1
    return named


def _like(model: Any, saved: Any) -> Any:
    """`saved` with the tuples of `model`, or ValueError if the two differ in form."""
    if isinstance(model, dict) and isinstance(saved, dict) and model.keys() == saved.keys():
        return {key: _like(model[key], saved[key]) for key in model}
    if isinstance(model, tuple) and isinstance(saved, list):
        items = [_like(*pair) for pair in zip(model, saved, strict=True)]
        return getattr(model, "_make", tuple)(items)
    if isinstance(model, np.ndarray):
        fits = isinstance(saved, np.ndarray) and model.shape == saved.shape
    else:
        fits = not {type(model), type(saved)} & {dict, np.ndarray}
    if not fits:
        raise ValueError
    return saved
