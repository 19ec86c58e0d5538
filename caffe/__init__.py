"""pycaffe's names, over caffe_on_torch."""

from importlib import import_module
from typing import Any

from caffe_on_torch.proto.schema import TEST, TRAIN

# The release of Caffe whose interface this is.
__version__ = "1.0.0"

# Imported on first use, so that scripts that only read and write messages do not wait for torch.
_NAMES = {
    "_caffe": [
        *("Layer", "Net", "Timer", "get_solver", "has_nccl", "init_log", "layer_type_list", "log"),
        "NCCL",
        *("AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "NesterovSolver", "RMSPropSolver"),
        *("SGDSolver", "set_device", "set_mode_cpu", "set_mode_gpu", "set_multiprocess"),
        *("set_random_seed", "set_solver_count", "set_solver_rank", "solver_count", "solver_rank"),
    ],
    "classifier": ["Classifier"],
    "detector": ["Detector"],
    "net_spec": ["NetSpec", "layers", "params", "to_proto"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
_MODULES = [*_NAMES, "coord_map", "draw", "io", "proto", "pycaffe"]

__all__ = ["TEST", "TRAIN"]
__all__.extend([*_HOMES, "io", "proto"])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_MODULES})
