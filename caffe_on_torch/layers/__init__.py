"""Caffe's layer types. Importing a family's module registers its layers."""

from caffe_on_torch.layers import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    data,
    linear,
    losses,
    normalisation,
    pooling,
    shaping,
)
from caffe_on_torch.layers.base import LAYERS, Layer, at_least, register_layer

__all__ = ["LAYERS", "Layer", "at_least", "register_layer"]
