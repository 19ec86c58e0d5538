"""Which gradients Caffe computes.

Running a net whole leaves that to autograd. The log and the by-blob runner need the
answer ahead of time.
"""

from caffe_on_torch.net.graph import Graph


def plan_backward(graph: Graph, force: bool) -> dict[int, tuple[bool, ...]]:
    """For the index of each node that runs backward: which of its bottoms get a diff."""
    depends_on_weights: set[int] = set()
    candidates = {}
    for index, node in enumerate(graph.nodes):
        layer = node.layer
        given = list(layer.spec.propagate_down) if layer else []
        wanted = [value in depends_on_weights for value in node.bottoms]
        learns = layer is not None and any(blob.requires_grad for blob in layer.blobs)
        if force or learns or any(wanted):
            depends_on_weights.update(node.tops)
            labels = layer.label_bottoms if layer else (1,)
            asked = enumerate(given or wanted)
            candidates[index] = tuple((force or flag) and i not in labels for i, flag in asked)
    if force:
        return candidates

    plan = {}
    has_diff = set(graph.loss_weights)
    for index, flags in reversed(candidates.items()):
        node = graph.nodes[index]
        if has_diff.intersection(node.tops):
            plan[index] = flags
            has_diff.update(value for value, flag in zip(node.bottoms, flags, strict=True) if flag)
    return plan
