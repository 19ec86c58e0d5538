"""Spreading work that releases the GIL, such as decoding images, over the cores."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 16
_BYTES_HELD = 2**25
# For quicker items, passing the GIL around costs more than a second core gives.
_SECONDS_WORTH_A_THREAD = 2e-4


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The results in order. The first item, which must exist, shows whether threads would pay."""
    start = time.perf_counter()
    first = function(items[0])
    is_slow = time.perf_counter() - start > _SECONDS_WORTH_A_THREAD
    threads = min(_cores(), len(items) - 1, _MOST_THREADS) if is_slow else 1
    if threads < 2:
        return [first, *map(function, items[1:])]
    with ThreadPoolExecutor(threads, "caffe-on-torch decode") as pool:
        return [first, *pool.map(function, items[1:])]


def parallel_stream(
    function: Callable[[Item], Result], items: Iterable[Item], size: Callable[[Result], int]
) -> Iterator[Result]:
    """`parallel_map` for any number of items. `size` gives a result's bytes, to bound memory."""
    rest, count = iter(items), _MOST_THREADS
    while group := list(islice(rest, count)):
        results = parallel_map(function, group)
        yield from results
        count = min(max(_BYTES_HELD // (max(map(size, results)) + 1), _MOST_THREADS), 256)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
