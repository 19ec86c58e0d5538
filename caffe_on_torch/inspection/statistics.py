"""The range, mean and spread of many values, in one pass and little memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_VALUES_IN_CACHE = 2**16


class Statistics:
    """NaNs and infinities are counted, and left out of the rest."""

    def __init__(self, *arrays: NDArray[Any]) -> None:
        self.count = self.zeros = self.nan = self.inf = 0
        self.least, self.most = math.inf, -math.inf
        self.mean = self.squares = 0.0  # the sum of squared distances from the mean
        for array in arrays:
            self.add(array)

    def add(self, array: NDArray[Any]) -> None:
        flat = array.ravel("K")
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, flat.size, _VALUES_IN_CACHE):
                self._add(flat[start : start + _VALUES_IN_CACHE].astype(np.float64))

    def _add(self, values: NDArray[np.float64]) -> None:
        if not math.isfinite(total := float(values.sum())):
            self.nan += int(np.isnan(values).sum())
            self.inf += int(np.isinf(values).sum())
            values = values[np.isfinite(values)]
            total = float(values.sum())
        if not (count := len(values)):
            return
        self.least = min(self.least, float(values.min()))
        self.most = max(self.most, float(values.max()))
        self.zeros += int(np.count_nonzero(values == 0))
        values -= total / count
        shift, share = total / count - self.mean, count / (self.count + count)
        self.squares += float(values @ values) + shift * shift * self.count * share
        self.mean += shift * share
        self.count += count

    def summary(self) -> dict[str, float | None]:
        spread = math.sqrt(self.squares / max(self.count, 1))
        moments = {"min": self.least, "max": self.most, "mean": self.mean, "std": spread}
        known = {k: v if self.count and math.isfinite(v) else None for k, v in moments.items()}
        return known | {"zeros": self.zeros, "nan": self.nan, "inf": self.inf}
