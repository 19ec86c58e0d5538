"""Running one net in Caffe and in each of our ways, and comparing everything."""

import numpy as np
import torch

from caffe_on_torch import NetBuilder
from caffe_on_torch.net.by_blob import BlobRunner
from tests.compare import assert_close
from tests.reference.packing import seeded, seeded_blob


def labels(shape, classes, seed=7):
    return np.random.RandomState(seed).randint(classes, size=shape).astype(np.float32)


def as_arrays(inputs):
    """Shapes become seeded values in [-1, 1]; arrays stay as they are."""
    return {
        name: seeded(item, index) if isinstance(item, tuple) else np.asarray(item, np.float32)
        for index, (name, item) in enumerate(inputs.items())
    }


def input_layer(inputs):
    """An Input layer for a dict of shapes or arrays."""
    tops = " ".join(f'top: "{name}"' for name in inputs)
    shapes = " ".join(f"shape {{ dim: {list(a.shape)} }}" for a in as_arrays(inputs).values())
    return f'layer {{ name: "inputs" type: "Input" {tops} input_param {{ {shapes} }} }}\n'


def one_layer(layer, bottoms, tops=1):
    """The net and the inputs for the body of one `layer { }`: bottoms x0.., tops y0.."""
    inputs = as_arrays({f"x{index}": bottom for index, bottom in enumerate(bottoms)})
    wiring = [f'bottom: "{name}"' for name in inputs] + [f'top: "y{i}"' for i in range(tops)]
    text = f'layer {{ name: "tested" {" ".join(wiring)} {layer} }}'
    return (input_layer(inputs) if inputs else "") + text, inputs


def seed_weights(net):
    """The values that jobs.nets.seed_weights gives Caffe."""
    with torch.no_grad():
        for index, layer in enumerate(net.layers):
            for position, blob in enumerate(layer.blobs):
                values = seeded_blob(layer.spec.type, index, position, blob.shape)
                blob.copy_(torch.from_numpy(values))
    return net


def weights_of(net):
    return [[blob.detach().clone() for blob in layer.blobs] for layer in net.layers]


def _diff(tensor):
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def weight_diffs_of(net):
    return [
        [_diff(layer.storage(i)).reshape(blob.shape) for i, blob in enumerate(layer.blobs)]
        for layer in net.layers
    ]


def _output_diffs(net, outputs, backward):
    """Seeded diffs for the outputs that have no loss weight."""
    weighted = {net.graph.values[value].name for value in net.graph.loss_weights}
    return {
        name: torch.from_numpy(seeded(top.shape, 500 + index)).to(top)
        for index, (name, top) in enumerate(outputs.items())
        if backward == "seeded" and name not in weighted
    }


def run_whole(net, inputs, backward, repeats=1):
    for _ in range(repeats):
        tensors = {
            name: torch.tensor(array).to(net._anchor).requires_grad_(net.force_backward)
            for name, array in inputs.items()
        }
        loss, outputs = net.evaluate(tensors)
    answer = {"loss": loss, "outputs": outputs, "weights": weights_of(net)}
    if backward:
        diffs = _output_diffs(net, outputs, backward)
        objective = loss + sum((outputs[name] * diff).sum() for name, diff in diffs.items())
        if objective.requires_grad:
            objective.backward()
        answer["input_diffs"] = {name: _diff(tensor) for name, tensor in tensors.items()}
        answer["weight_diffs"] = weight_diffs_of(net)
    return answer


def run_untuned(net, inputs, backward, repeats=1):
    net.layers[0].register_forward_hook(lambda *_: None)
    assert not net.runs_tuned()
    return run_whole(net, inputs, backward, repeats)


def run_by_blob(net, inputs, backward, repeats=1):
    runner = BlobRunner(net)
    for _ in range(repeats):
        for name, array in inputs.items():
            runner.blobs[name].data = torch.tensor(array).to(net._anchor)
        loss = runner.forward()
    outputs = {name: runner.blobs[name].data for name in net.output_names}
    answer = {"loss": loss, "outputs": outputs, "weights": weights_of(net)}
    if backward:
        for name, diff in _output_diffs(net, outputs, backward).items():
            runner.blobs[name].diff = diff
        runner.backward()
        answer["input_diffs"] = {name: runner.blobs[name].diff for name in inputs}
        answer["weight_diffs"] = weight_diffs_of(net)
    return answer


WAYS = (run_whole, run_untuned, run_by_blob)


def compare_net(
    caffe, device, prototxt, inputs, phase="TRAIN", backward="seeded", repeats=1, tolerance=1e-5
):
    """Compare the loss, the outputs, the weights afterwards, and all diffs.

    `backward` is "seeded" to force it from a diff on every output, "loss" for only what the net's
    losses ask for, or None. `inputs` may differ in shape from the prototxt's.
    """
    inputs = as_arrays(inputs)
    prototxt = ("force_backward: true\n" if backward == "seeded" else "") + prototxt
    options = {"inputs": inputs, "backward": backward, "repeats": repeats}
    expected = dict(caffe("nets.passes", prototxt=prototxt, phase=phase, seed=3, **options))
    del expected["types"]
    for run in WAYS:
        net = seed_weights(NetBuilder.from_text(prototxt).build(phase, seed=3)).to(device)
        assert_close(run(net, **options), expected, tolerance, run.__name__)
