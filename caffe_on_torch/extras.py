"""Optional dependencies, imported on first use."""

import importlib
from typing import Any

from caffe_on_torch.errors import CaffeError


def require(module_name: str, extra: str) -> Any:
    """The module, or an error that names the extra that installs it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise CaffeError(
            f"this needs the module {module_name}, which cannot be imported ({error}). "
            f"Install it with: pip install 'caffe-on-torch[{extra}]'"
        ) from None
