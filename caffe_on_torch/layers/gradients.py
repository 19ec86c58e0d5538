"""For the gradients that Caffe, on purpose, does not take from its forward formula."""

from torch import Tensor


def with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    """`value` in the forward pass, and `source` in the backward pass."""
    return value.detach() + (source - source.detach())


def with_own_gradient(weight: Tensor) -> Tensor:
    """A copy. Where a diff reaches weights unchanged, autograd would give them all one buffer."""
    return weight * 1
