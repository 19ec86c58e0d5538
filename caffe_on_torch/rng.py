"""Caffe's stream of random numbers on the CPU: one MT19937, read as Boost reads it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_WORDS = np.float32(2**32)


class RandomStream:
    """With a seed, the words, uniform values and coin flips are Caffe's, bit for bit.

    Without one the stream starts from torch's generator, so `torch.manual_seed` governs it.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._generator = np.random.Generator(np.random.MT19937())
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """Start again. Layers keep their net's stream, so this reaches nets that exist."""
        self.seeded = seed is not None
        if seed is None:
            seed = int(torch.randint(2**32, (), device="cpu"))
        # Only RandomState seeds MT19937 in the way that Boost does.
        self.state = np.random.RandomState(seed % 2**32).get_state(legacy=False)

    @property
    def state(self) -> Any:
        return self._generator.bit_generator.state

    @state.setter
    def state(self, state: Any) -> None:
        self._generator.bit_generator.state = state

    def words(self, count: int) -> NDArray[np.uint32]:
        """The next raw 32-bit outputs."""
        return self._generator.integers(2**32, size=count, dtype=np.uint32)

    def word(self) -> int:
        return int(self.words(1)[0])

    def uniform(self, count: int, low: float, high: float) -> NDArray[np.float32]:
        """Values in [low, high]."""
        start = np.float32(low)
        end = np.nextafter(np.float32(high), np.float32(np.inf))
        values = np.empty(0, np.float32)
        # Boost draws again when rounding lands on the open end: about once in 2^24 values.
        while missing := count - len(values):
            drawn = self.words(missing).astype(np.float32)
            drawn /= _WORDS
            drawn *= end - start
            drawn += start
            if drawn.max() >= end:
                drawn = drawn[drawn < end]
            values = np.concatenate([values, drawn]) if len(values) else drawn
        return values

    def bernoulli(self, count: int, probability: float) -> NDArray[np.bool_]:
        if probability == 0:
            return np.zeros(count, bool)
        return self.words(count).astype(np.float32) <= np.float32(probability) * _WORDS

    def gaussian(self, count: int, mean: float, std: float) -> NDArray[np.float32]:
        """Caffe's distribution, but not its values, which depend on the version of Boost."""
        values = self._generator.standard_normal(count, dtype=np.float32)
        values *= std
        values += mean
        return values
