"""Caffe, running on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

from caffe_on_torch.errors import CaffeError

__version__ = "0.2.0"

# Imported on first use, so that `cot --help` and `caffe_on_torch.proto` do not wait for torch.
_HOMES = {
    "Blob": "blob",
    "export_model": "export.exporter",
    "Layer": "layers",
    "register_layer": "layers",
    "BlobRunner": "net",
    "Net": "net",
    "NetBuilder": "net",
    "load": "net",
    "read_weights": "net",
    "Action": "solvers",
    "Solver": "solvers",
    "register_solver": "solvers",
}

__all__ = [
    "Action",
    "Blob",
    "BlobRunner",
    "CaffeError",
    "Layer",
    "Net",
    "NetBuilder",
    "Solver",
    "export_model",
    "load",
    "read_weights",
    "register_layer",
    "register_solver",
]

if TYPE_CHECKING:
    from caffe_on_torch.blob import Blob
    from caffe_on_torch.export.exporter import export_model
    from caffe_on_torch.layers import Layer, register_layer
    from caffe_on_torch.net import BlobRunner, Net, NetBuilder, load, read_weights
    from caffe_on_torch.solvers import Action, Solver, register_solver
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
