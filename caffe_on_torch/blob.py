"""Caffe's Blob."""

import torch
from torch import Tensor

from caffe_on_torch.proto.stored import Shape


class Blob:
    """A value of a net, `data`, and the gradient of the loss with respect to it, `diff`."""

    def __init__(self, data: Tensor) -> None:
        self.data = data
        self._diff: Tensor | None = None

    @property
    def shape(self) -> Shape:
        return tuple(self.data.shape)

    @property
    def diff(self) -> Tensor:
        """Zeros until something writes it, and again once the shape changes."""
        if self._diff is None or self._diff.shape != self.data.shape:
            self._diff = torch.zeros_like(self.data)
        return self._diff

    @diff.setter
    def diff(self, diff: Tensor) -> None:
        self._diff = diff
