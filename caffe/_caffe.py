"""The names of pycaffe's extension module, which scripts also reach as `caffe._caffe`."""

from caffe._nccl import NCCL
from caffe._solvers import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)
from caffe._state import (
    Timer,
    has_nccl,
    init_log,
    layer_type_list,
    log,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_multiprocess,
    set_random_seed,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from caffe.pycaffe import Net
from caffe_on_torch.array_blob import ArrayBlob as Blob
from caffe_on_torch.layers.python import BlobVec
from caffe_on_torch.layers.python import UserLayer as Layer
