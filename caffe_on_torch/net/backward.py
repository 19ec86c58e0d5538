"""Which gradients Caffe computes, and where its reuse of buffers makes them wrong.

Running a net whole leaves the first question to autograd. The log and the by-blob runner need the
answer ahead of time.
"""

from collections.abc import Iterator, Mapping

from caffe_on_torch.layers import Layer
from caffe_on_torch.net.graph import Graph, Node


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


def buffer_differences(
    node: Node, overwriters: Mapping[int, list[Layer]], runs_backward: bool
) -> Iterator[str]:
    """A sentence for each way that Caffe would corrupt this node's values or gradients."""
    (layer,) = node.layers
    buffers = layer.caffe_buffers
    if not buffers.works_in_place and any(layer in overwriters.get(v, ()) for v in node.bottoms):
        yield "in place, Caffe overwrites the bottom while it reads it. Here it stays intact."
        return
    for what in buffers.backward_reads if runs_backward else ():
        for value in node.tops if what == "top" else node.bottoms:
            for writer in overwriters.get(value, ()):
                if not (what == "sign of bottom" and writer.caffe_buffers.keeps_sign):
                    yield (
                        f"Caffe's gradient is wrong, because an in-place {writer.spec.type} "
                        "overwrites a value that it needs. "
                        "Here it is the true gradient."
                    )
                    return
