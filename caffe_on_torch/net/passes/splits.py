"""Autograd adds up the gradients of a value's readers by itself, so Splits can go."""

from dataclasses import replace

from caffe_on_torch.layers.shaping import Split
from caffe_on_torch.net.graph import Graph


def drop_splits(graph: Graph) -> Graph:
    source = list(range(len(graph.values)))
    nodes = []
    for node in graph.nodes:
        if type(node.layer) is Split and not node.blocked:
            for top in node.tops:
                source[top] = source[node.bottoms[0]]
        else:
            nodes.append(replace(node, bottoms=tuple(source[value] for value in node.bottoms)))
    weights: dict[int, float] = {}
    for value, weight in graph.loss_weights.items():
        weights[source[value]] = weights.get(source[value], 0) + weight
    outputs = {name: source[value] for name, value in graph.outputs.items()}
    return replace(graph, nodes=tuple(nodes), outputs=outputs, loss_weights=weights)
