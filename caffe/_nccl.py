"""pycaffe's NCCL: joining the solvers of several processes."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from caffe import _state
from caffe_on_torch import distributed

if TYPE_CHECKING:
    from caffe._solvers import Solver


class NCCL:
    """From now on, the solver averages its gradients with those of the others that have `uid`.

    Each has a process of its own, on one machine. Without a GPU they use gloo.
    """

    def __init__(self, solver: "Solver", uid: str) -> None:
        self._solver = solver
        if not isinstance(solver._solver.team, distributed.Group):
            solver._solver.join(distributed.join(_state.shard(), uid))

    @staticmethod
    def new_uid() -> str:
        """The name of a file at which the processes meet. It lasts as long as this process."""
        folder = tempfile.mkdtemp(prefix="caffe-on-torch-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return str(Path(folder, "ranks"))

    def bcast(self) -> None:
        """Take rank 0's weights."""
        self._solver._placed().copy_from_root()
