"""BatchNorm and Scale as one kernel, and with stored statistics, as part of the convolution."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn

from caffe_on_torch.layers.convolution import Convolution
from caffe_on_torch.layers.forks.mobile import CONVOLUTIONS
from caffe_on_torch.layers.forks.normalisation import ScaledNorm
from caffe_on_torch.layers.linear import Scale
from caffe_on_torch.layers.normalisation import BatchNorm
from caffe_on_torch.net.graph import Graph, Node


@dataclass(frozen=True)
class Normalised:
    """A BatchNorm, with the Convolution before it and the Scale after it where they exist."""

    convolution: Convolution | None
    norm: BatchNorm | ScaledNorm
    scale: Scale | None
    convolve: Callable[..., Tensor] = Convolution.convolve

    def __call__(self, x: Tensor) -> Tensor:
        if convolution := self.convolution:
            # Folding is one pass over the weights in place of one over the top.
            if not self.norm.uses_batch and convolution.weight.numel() < self._top_size(x):
                return self.convolve(convolution, x, *self.folded())
            x = self.convolve(convolution, x, convolution.weight, convolution.bias)
        if self.scale and isinstance(self.norm, BatchNorm):
            return self.norm.forward(x, self.scale.weight, self.scale.bias)
        return self.norm.forward(x)  # type: ignore[return-value]

    def _top_size(self, x: Tensor) -> int:
        assert self.convolution is not None
        size = x.numel() // self.convolution.channels * self.convolution.num_output
        for stride in self.convolution.stride:
            size //= stride
        return size

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and bias with which the convolution alone does the work of all three."""
        assert self.convolution is not None
        factor, shift = self.norm.affine()
        weight, bias = self.convolution.weight, self.convolution.bias
        bias = shift if bias is None else factor * bias + shift
        if self.scale and self.scale.weight is not None:
            factor, bias = factor * self.scale.weight, bias * self.scale.weight
        if self.scale and self.scale.bias is not None:
            bias = bias + self.scale.bias
        return weight * factor.view(-1, *[1] * (weight.ndim - 1)), bias


def _chains(graph: Graph) -> Iterator[tuple[list[int], Normalised]]:
    """Each BatchNorm that can join a neighbour, and the indices of the nodes involved."""
    readers = graph.sole_readers()
    producers = {node.tops[0]: i for i, node in enumerate(graph.nodes) if len(node.tops) == 1}
    for index, node in enumerate(graph.nodes):
        norm = node.layer
        if not (type(norm) is BatchNorm or (isinstance(norm, ScaledNorm) and len(node.tops) == 1)):
            continue
        indices, convolution, scale = [index], None, None
        if node.bottoms[0] in readers and (before := producers.get(node.bottoms[0])) is not None:
            layer = graph.nodes[before].layer
            if isinstance(layer, Convolution) and type(layer) in CONVOLUTIONS and layer.axis == 1:
                indices, convolution = [before, index], layer
        if type(norm) is BatchNorm and (after := readers.get(node.tops[0])) is not None:
            layer = graph.nodes[after].layer
            by_channel = type(layer) is Scale and layer.axis == 1 and layer.weight is not None
            if by_channel and layer.weight.shape == (norm.channels,):  # type: ignore[union-attr]
                indices, scale = [*indices, after], layer
        if len(indices) > 1:
            yield indices, Normalised(convolution, norm, scale)  # type: ignore[arg-type]


def fuse_batch_norm(graph: Graph) -> Graph:
    changes: dict[int, list[Node]] = {}
    for indices, op in _chains(graph):
        nodes = [graph.nodes[index] for index in indices]
        layers = tuple(node.layers[0] for node in nodes)
        changes |= {index: [] for index in indices}
        # Where the BatchNorm was, so that layers sharing its statistics keep their order.
        at = indices[layers.index(op.norm)]
        changes[at] = [replace(nodes[0], op=op, tops=nodes[-1].tops, layers=layers)]
    return graph.rewritten(changes)


def fold_for_good(graph: Graph) -> Graph:
    """Give each convolution its folded weights, and drop the layers that they replace."""
    changes: dict[int, list[Node]] = {}
    for indices, op in _chains(graph):
        hooked = any(any(graph.nodes[index].layers[0].hook_tables) for index in indices)
        if op.convolution and not (op.norm.uses_batch or hooked):
            weight, bias = (nn.Parameter(tensor, requires_grad=False) for tensor in op.folded())
            op.convolution.share_blob(0, weight)
            op.convolution.bias = bias
            changes |= {index: [] for index in indices}
            tops = graph.nodes[indices[-1]].tops
            changes[indices[0]] = [replace(graph.nodes[indices[0]], tops=tops)]
    return graph.rewritten(changes)
