"""The lines that `debug_info` adds to the log. Values are means of absolute values."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from caffe_on_torch.blob import Blob, WeightBlob
from caffe_on_torch.layers import Layer
from caffe_on_torch.net.params import Learnable

log = logging.getLogger(__name__)


def _log(stage: str, layer: Layer, what: str, total: float, blob: Blob) -> None:
    mean = total / blob.count() if blob.count() else math.nan
    log.info(f"    [{stage}] Layer {layer.spec.name}, {what}: {mean:g}")


def log_forward(layer: Layer, tops: Mapping[str, Blob], weights: Sequence[WeightBlob]) -> None:
    for name, blob in tops.items():
        _log("Forward", layer, f"top blob {name} data", blob.asum_data(), blob)
    names = {index: param.name for index, param in enumerate(layer.spec.param)}
    for index, blob in enumerate(weights):
        name = names.get(index) or str(index)
        _log("Forward", layer, f"param blob {name} data", blob.asum_data(), blob)


def log_backward(
    layer: Layer, bottoms: Mapping[str, Blob], weights: Sequence[WeightBlob], forced: bool
) -> None:
    for name, blob in bottoms.items():
        _log("Backward", layer, f"bottom blob {name} diff", blob.asum_diff(), blob)
    for index, blob in enumerate(weights):
        # Caffe goes by the prototxt, so it also lists statistics that have no `param` block.
        if forced or layer.param_propagate_down(index) or index >= layer.params_written:
            _log("Backward", layer, f"param blob {index} diff", blob.asum_diff(), blob)


def log_norms(learnables: Iterable[Learnable]) -> None:
    blobs = [learnable.blob for learnable in learnables]
    l1_data, l1_diff = sum(b.asum_data() for b in blobs), sum(b.asum_diff() for b in blobs)
    l2_data, l2_diff = sum(b.sumsq_data() for b in blobs), sum(b.sumsq_diff() for b in blobs)
    log.info(
        f"    [Backward] All net params (data, diff): L1 norm = ({l1_data:g}, {l1_diff:g}); "
        f"L2 norm = ({math.sqrt(l2_data):g}, {math.sqrt(l2_diff):g})"
    )
