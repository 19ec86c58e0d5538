"""Dealing records out among the processes that train one net."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

# Takes this process's value and gives rank 0's, so that all ranks read in one order.
Agree: TypeAlias = Callable[[Any], Any]


class Shard(NamedTuple):
    """The records whose running index, modulo `ranks`, is `rank`.

    Every rank walks over the records of all ranks' batches, so all keep the same position.
    """

    rank: int = 0
    ranks: int = 1

    def own(self, passed: int = 0) -> slice:
        """This rank's part of a run of records that follows `passed` others."""
        return slice((self.rank - passed) % self.ranks, None, self.ranks)


WHOLE = Shard()
