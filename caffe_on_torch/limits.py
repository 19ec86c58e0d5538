"""Limits on input, far above anything real, and what to say when memory runs out."""

import os
from contextlib import suppress
from pathlib import Path

from caffe_on_torch.errors import DefinitionError

MOST_LAYERS = 100_000
DEEPEST_NESTING = 100
LARGEST_WINDOW = 2**20  # of a kernel, stride, pad or dilation

_NOT_WORTH_CHECKING = 2**27
# The ways in which torch and OpenCV say it, with no exception class to tell them by.
_OUT_OF_MEMORY = (
    *("can't allocate memory", "not enough memory", "out of memory", "std::bad_alloc"),
    *("Storage size calculation overflowed", "Insufficient memory"),
)


def free_memory() -> int | None:
    """The most bytes that this process could still get, with the machine to itself."""
    try:
        import resource

        page = os.sysconf("SC_PAGE_SIZE")
        total = os.sysconf("SC_PHYS_PAGES") * page
        mapped, resident = (int(n) * page for n in Path("/proc/self/statm").read_text().split()[:2])
    except (ImportError, OSError, ValueError):
        return None
    with suppress(OSError, ValueError):  # a container's share, if it is a number
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(total - resident, total if allowed == resource.RLIM_INFINITY else allowed - mapped)


def check_room(values: int) -> None:
    """Refuse float32 values that cannot fit. The system would grant them, and kill us later."""
    size = 4 * values
    if size > _NOT_WORTH_CHECKING and (free := free_memory()) is not None and size > free:
        raise DefinitionError(
            f"its {values} values need {size / 2**30:.1f} GiB, but only {max(free, 0) / 2**30:.1f} "
            "GiB of memory is left. Check the sizes, or use a smaller batch."
        )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)
