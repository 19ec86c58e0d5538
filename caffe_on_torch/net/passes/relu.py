"""Making ReLU touch less memory."""

from dataclasses import replace
from functools import partial

from caffe_on_torch.layers.activations import ReLU
from caffe_on_torch.layers.arithmetic import Eltwise
from caffe_on_torch.layers.forks.mobile import CONVOLUTIONS, Axpy
from caffe_on_torch.layers.forks.normalisation import BN, MovingBN, NVCaffeBatchNorm
from caffe_on_torch.layers.linear import InnerProduct, Scale
from caffe_on_torch.layers.normalisation import BatchNorm
from caffe_on_torch.layers.pooling import Pooling
from caffe_on_torch.net.graph import Graph, Node

# Their top is new memory that their own backward pass does not read.
_DISPOSABLE_TOPS: tuple[type, ...] = (
    *CONVOLUTIONS,
    InnerProduct,
    BatchNorm,
    Scale,
    Eltwise,
    Pooling,
)
_DISPOSABLE_TOPS += (BN, MovingBN, NVCaffeBatchNorm, Axpy)


def pool_before_relu(graph: Graph) -> Graph:
    """ReLU keeps order, so it gives the same after MAX pooling, where there are fewer values."""
    readers = graph.sole_readers()
    changes: dict[int, list[Node]] = {}
    for index, relu in enumerate(graph.nodes):
        if type(relu.layer) is not ReLU or relu.layer.slope < 0 or relu.tops[0] not in readers:
            continue
        pool = graph.nodes[readers[relu.tops[0]]]
        if type(pool.layer) is Pooling and pool.layer.method == "MAX" and len(pool.tops) == 1:
            changes[index] = []
            changes[readers[relu.tops[0]]] = [
                replace(pool, bottoms=relu.bottoms, tops=relu.tops, blocked=relu.blocked),
                replace(relu, bottoms=relu.tops, tops=pool.tops, blocked=()),
            ]
    return graph.rewritten(changes)


def relu_in_place(graph: Graph) -> Graph:
    readers = graph.sole_readers()
    changes: dict[int, list[Node]] = {}
    for producer in graph.nodes:
        if not producer.layers or type(producer.layers[-1]) not in _DISPOSABLE_TOPS:
            continue
        for index in (readers[top] for top in producer.tops if top in readers):
            node = graph.nodes[index]
            if type(node.layer) is ReLU and node.layer.slope >= 0:
                changes[index] = [replace(node, op=partial(node.layer.forward, in_place=True))]
    return graph.rewritten(changes)
