"""Rewrites of a graph that add speed and change results by no more than rounding."""

from collections.abc import Callable

from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.passes.convolution import choose_convolutions
from caffe_on_torch.net.passes.inference import use_inference_kernels
from caffe_on_torch.net.passes.layout import lay_out_weights, use_channels_last
from caffe_on_torch.net.passes.lrn import band_lrn
from caffe_on_torch.net.passes.normalisation import fold_for_good, fuse_batch_norm
from caffe_on_torch.net.passes.packing import pack_convolutions
from caffe_on_torch.net.passes.products import use_onednn_products
from caffe_on_torch.net.passes.recurrent import scan_by_hand
from caffe_on_torch.net.passes.relu import pool_before_relu, relu_in_place
from caffe_on_torch.net.passes.splits import drop_splits
from caffe_on_torch.net.passes.taping import tape_stretches
from caffe_on_torch.net.passes.upsampling import upsample_by_cells

Pass = Callable[[Graph], Graph]

# Each list is in the order of use. These change the graph's shape:
ACROSS_LAYERS: list[Pass] = [drop_splits, fuse_batch_norm, pool_before_relu, relu_in_place]
# These give one node a faster kernel on a kind of device, so every blob is still there:
WITHIN_A_LAYER: dict[str, list[Pass]] = {
    "cpu": [
        band_lrn,
        scan_by_hand,
        use_onednn_products,
        choose_convolutions,
        upsample_by_cells,
        use_channels_last,
    ],
    "cuda": [band_lrn, scan_by_hand],
}


def tune(graph: Graph, device_type: str) -> Graph:
    return tune_each(rewrite_across(graph), device_type)


def rewrite_across(graph: Graph) -> Graph:
    for rewrite in ACROSS_LAYERS:
        graph = rewrite(graph)
    return graph


def tune_at_rest(graph: Graph, device_type: str) -> Graph:
    """Like `tune`, where there is no backward pass, and nobody writes to a weight's `.data`."""
    if device_type != "cpu":
        return tune(graph, device_type)
    graph = pack_convolutions(fuse_batch_norm(drop_splits(graph)))
    graph = use_inference_kernels(rewrite_across(graph))
    return tape_stretches(tune_each(graph, device_type))


def tune_each(graph: Graph, device_type: str) -> Graph:
    for rewrite in WITHIN_A_LAYER.get(device_type, []):
        graph = rewrite(graph)
    return graph


def arrange_weights(graph: Graph, device_type: str) -> None:
    """Store weights as the tuned kernels read them. Only for a net whose tensors we own."""
    if use_channels_last in WITHIN_A_LAYER.get(device_type, []):
        lay_out_weights(graph)


def freeze(graph: Graph, device_type: str) -> Graph:
    """Bake in what follows from the weights. This changes the graph's layers."""
    graph = fold_for_good(drop_splits(graph))
    arrange_weights(graph, device_type)
    return graph
