"""For the gradients that Caffe, on purpose, does not take from its forward formula."""

from torch import Tensor


def with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    """`value` in the forward pass, and `source` in the backward pass."""
    return value.detach() + (source - source.detach())
