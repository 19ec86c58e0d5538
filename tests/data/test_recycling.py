import numpy as np
import pytest
import torch

from caffe_on_torch.data.recycling import Recycler

SHAPE = (4, 2**17)


def test_memory_is_used_again_once_it_is_free():
    memory = Recycler()
    memory.empty(SHAPE, np.float32)[...] = 7
    blocker = np.zeros(SHAPE, np.float32)  # would take the memory, had it gone back to malloc
    assert (memory.empty(SHAPE, np.float32) == 7).all() and not blocker.any()


@pytest.mark.parametrize(
    "keep", [lambda a: a[1:][0], lambda a: torch.from_numpy(a)[1].detach(), lambda a: a.data]
)
def test_memory_is_not_used_while_any_view_lives(keep):
    memory = Recycler()
    array = memory.empty(SHAPE, np.float32)
    array[...] = 7
    view = keep(array)
    del array
    memory.empty(SHAPE, np.float32)[...] = 0
    assert (np.asarray(view) == 7).all()
