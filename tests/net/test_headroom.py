"""The heap keeps what a step has used, and holding it takes no memory."""

import pickle
import platform
import subprocess
import sys

import pytest

from caffe_on_torch import allocator
from caffe_on_torch.allocator import Headroom

# Prints the megabytes in use: after the Headroom is made, and after a step that has used 160.
SCRIPT = """
import os, sys
import numpy as np
from caffe_on_torch.allocator import Headroom

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 2**20

start, headroom = resident(), Headroom(int(sys.argv[1]))
print(resident() - start)
blocks = [np.ones(16 * 2**20, np.uint8) for _ in range(10)]
del blocks
print(resident() - start)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is managed")
@pytest.mark.parametrize("size, keeps", [(2**28, True), (0, False)])
def test_freed_memory_stays_with_the_process(size, keeps):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, str(size)])
    held, kept = map(int, output.split())
    assert held < 30
    assert (kept > 140) == keeps


@pytest.mark.parametrize("free", [None, -1, 2**26])
def test_nothing_is_held_when_memory_is_short_or_unknown(free, monkeypatch):
    monkeypatch.setattr(allocator, "free_memory", lambda: free)
    assert Headroom(2**30)._end is None


def test_a_pickle_holds_only_the_size():
    pickled = pickle.dumps(Headroom(2**27))
    assert len(pickled) < 200
    assert pickle.loads(pickled).size == 2**27
