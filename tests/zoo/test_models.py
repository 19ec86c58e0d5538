"""Real architectures against Caffe: outputs and gradients, from the same weights."""

from functools import partial

import pytest
import torch

from benchmarks.nets import CASES, training_net
from caffe_on_torch import NetBuilder
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.text import format_prototxt
from caffe_on_torch.rng import RandomStream
from tests.compare import assert_close, relative_error
from tests.parity import labels, weight_diffs_of
from tests.reference.packing import seeded

TOLERANCE = 1e-4
# Values this close, as a share of their blob's largest, are tied as far as float32 can tell.
TIE = 1e-4


def fed_by_hand(zoo, name, stored_statistics):
    param = training_net(zoo, CASES[name])
    size = param.layer[0].transform_param.crop_size or CASES[name].record[1]
    inputs = {
        "data": seeded((2, CASES[name].record[0], size, size), 0) * 100,
        "label": labels(2, 10),
    }
    shapes = {"shape": [{"dim": array.shape} for array in inputs.values()]}
    param.layer[0].CopyFrom(
        schema.LayerParameter(name="in", type="Input", top=inputs, input_param=shapes)
    )
    for layer in param.layer:
        if layer.type == "BatchNorm" and stored_statistics:
            layer.batch_norm_param.use_global_stats = True
        if layer.type == "Scale":  # not the identity, which would hide a mistake
            layer.scale_param.filler.MergeFrom(schema.FillerParameter(type="uniform", min=0.5))
            layer.scale_param.bias_filler.type = "uniform"
    return param, inputs


def our_pass(param, inputs, dtype, hook=None):
    net = NetBuilder(param).build("TRAIN", seed=0)
    net.load_weights("weights")
    net.to(dtype).layers[0].stream.state = RandomStream(9).state
    for layer in net.layers if hook else ():
        layer.register_forward_pre_hook(hook)
    loss, outputs = net.evaluate({k: torch.from_numpy(v).to(dtype) for k, v in inputs.items()})
    loss.backward()
    return outputs, weight_diffs_of(net)


def break_ties_as_caffe_did(blobs, layer, bottoms):
    """Rounding decides a ReLU near 0, or a near-equal maximum, and the gradient jumps with it."""
    x = bottoms[0].detach()
    if layer.spec.type == "ReLU":
        passed = torch.from_numpy(blobs[layer.spec.top[0]]) > 0
        flipped = (passed != (x > 0)) & (x.abs() < TIE * x.abs().max())
        return bottoms[0] - 2 * x * flipped
    if layer.spec.type == "Pooling":
        theirs = torch.from_numpy(blobs[layer.spec.bottom[0]]).to(x)
        assert relative_error(x, theirs) < TIE
        return theirs + (bottoms[0] - x)
    return None


def worst(ours, theirs):
    """Each layer's blobs count together: a bias before BatchNorm has nothing but rounding."""
    flat = [
        [torch.cat([torch.as_tensor(b).flatten() for b in x]) for x in side if x]
        for side in (ours, theirs)
    ]
    return max(map(relative_error, *flat))


@pytest.mark.parametrize(
    ("name", "stored_statistics"),
    [*((name, False) for name in CASES), ("ResNet-50", True), ("MobileNet", True)],
)
def test_outputs_and_gradients(name, stored_statistics, zoo, live_caffe):
    start = NetBuilder(fed_by_hand(zoo, name, False)[0]).build("TRAIN", seed=0)
    param, inputs = fed_by_hand(zoo, name, stored_statistics)
    with torch.no_grad():
        start(**inputs)  # gives BatchNorm real statistics
    start.save("weights")
    theirs = live_caffe(
        "models.gradients", prototxt=format_prototxt(param), path="weights", inputs=inputs, seed=9
    )

    scores = [layer.bottom[0] for layer in param.layer if layer.type == "SoftmaxWithLoss"]
    outputs, diffs = our_pass(param, inputs, torch.float32)
    net = NetBuilder(param).build("TRAIN", seed=0, outputs=scores)
    net.load_weights("weights")
    net.layers[0].stream.state = RandomStream(9).state
    outputs |= net(inputs["data"])
    expected = {blob: theirs["blobs"][blob] for blob in outputs}
    forward = max(map(relative_error, outputs.values(), expected.values()))
    report = f"{name}: outputs {forward:.1e}, gradients {worst(diffs, theirs['diffs']):.1e}"
    if worst(diffs, theirs["diffs"]) > TOLERANCE:
        # Then float32 must be the cause: with Caffe's ties, exact arithmetic agrees with Caffe.
        hook = partial(break_ties_as_caffe_did, theirs["blobs"])
        exact = our_pass(param, inputs, torch.float64)[1]
        ours, caffes = worst(diffs, exact), worst(theirs["diffs"], exact)
        report += f"; against float64, ours {ours:.1e} and Caffe's {caffes:.1e}"
        diffs = our_pass(param, inputs, torch.float64, hook)[1]
        report += f"; with Caffe's ties {worst(diffs, theirs['diffs']):.1e}"
    print(report)
    assert_close(outputs, expected, TOLERANCE)
    assert worst(diffs, theirs["diffs"]) <= TOLERANCE
