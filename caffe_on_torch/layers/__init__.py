"""Caffe's layer types, one module for each family."""

import importlib
import pkgutil

from caffe_on_torch.layers.base import LAYERS, Layer, at_least, register_layer

__all__ = ["LAYERS", "Layer", "at_least", "register_layer"]

# Importing a family registers its layers.
for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
