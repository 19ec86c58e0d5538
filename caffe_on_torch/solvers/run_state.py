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
        self._before_testing: State | None = None

    def _parts(self, with_statistics: bool) -> dict[str, Part]:
        """The names are part of the side file's format."""
        train, *tests = self.nets
        parts: dict[str, Part] = {
            "random numbers": _Randomness(train.layers[0].stream),
            "loss window": _Losses(self.losses, train),
            "rate schedule": self.schedule,
        }
        if train.device.type == "cuda":
            parts["GPU random numbers"] = _GpuRandomness(train.device)
        if with_statistics:
            blobs = (learnable.tensor for learnable in train.learnables)
            parts["statistics"] = _Values([b for b in blobs if not isinstance(b, nn.Parameter)])
        parts |= _named("train net", train)
        for index, net in enumerate(tests):
            shared = {layer for layer, _ in pair_up(net.layers, train.layers)}
            own = [blob for layer in net.layers if layer not in shared for blob in layer.blobs]
            parts[f"test net {index}, own weights"] = _Values(own)
            parts |= _named(f"test net {index}", net)
        return parts

    def capture(self, with_statistics: bool = False) -> State:
        """`with_statistics` adds the blobs that a forward pass changes, such as BatchNorm's."""
        states = {name: part.run_state() for name, part in self._parts(with_statistics).items()}
        return {"seed": self._seed, "parts": {name: s for name, s in states.items() if s}}

    @property
    def _seed(self) -> int:
        return self.schedule.param.random_seed

    def resume(self, ranks: Sequence[State], rank: int = 0, count: int = 1) -> None:
        """Go on from a snapshot's states, as one of `count` ranks. Say so if that is not exact."""
        self.losses.clear()
        if not ranks:
            reason = "The snapshot has no .runstate file of its own"
        elif len(ranks) != count:
            reason = f"The snapshot was made on {len(ranks)} devices, not {count}"
        elif ranks[rank]["seed"] != self._seed:
            reason = "The snapshot was made with another random_seed"
        else:
            self._take(ranks[rank])
            return
        log.warning(f"{reason}. As in Caffe, the data and the random numbers do not resume.")

    def _take(self, saved: State) -> None:
        """Take every part that fits, and say which do not."""
        afresh = []
        for layer in (layer for net in self.nets for layer in net.layers):
            if layer.spec.type == "Python" and not (layer.spec.bottom or layer.run_state()):
                log.warning(f"{layer.place} has no run_state method, so its data starts afresh.")
        for name, part in self._parts(with_statistics=False).items():
            if current := part.run_state():
                try:
                    state = _like(current, saved["parts"][name])
                except (KeyError, ValueError):
                    afresh.append(name)
                else:
                    part.set_run_state(state)
        if afresh:
            log.warning(f"Changed since the snapshot, so starting afresh: {'; '.join(afresh)}.")

    def _rewind(self, state: State) -> None:
        parts = self._parts(with_statistics=True)
        for name, value in state["parts"].items():
            parts[name].set_run_state(value)

    @contextmanager
    def testing(self) -> Iterator[Callable[[], None]]:
        """A block that a resumed run repeats from its start. Yields a function that undoes it."""
        self._before_testing = self.capture(with_statistics=True)
        try:
            yield partial(self._rewind, self._before_testing)
        finally:
            self._before_testing = None

    @contextmanager
    def between_iterations(self) -> Iterator[None]:
        """For the block, undo what a test that is under way has done."""
        if self._before_testing is None:
            yield
            return
        now = self.capture(with_statistics=True)
        self._rewind(self._before_testing)
        try:
            yield
        finally:
            self._rewind(now)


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
