"""Seeded random graphs, with their aliases, shared blobs and losses, in their deploy form."""

import os
from pathlib import Path

import pytest
import torch

import caffe_on_torch as cot
from tests.export.cases import export, runner
from tests.parity import as_arrays, seed_weights
from tests.random_nets.judge import disagreements
from tests.random_nets.recipes import draw_net


@pytest.mark.parametrize("suffix", [".onnx", ".py"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("COT_RANDOM_NETS", 60))))
def test_random_net(seed, suffix):
    sketch = draw_net(f"{seed}.0", seeded_dropout=False)
    Path("net.prototxt").write_text(sketch.prototxt)
    seed_weights(cot.load("net.prototxt")).save("net.caffemodel")
    report, inputs = export(suffix), as_arrays(sketch.inputs)
    ours = runner(report.files[0])({name: inputs[name] for name in report.inputs})
    # The whole net, losses and all, must give the same blobs.
    whole = cot.BlobRunner(cot.load("net.prototxt", "net.caffemodel"))
    ours = {name: top for name, top in ours.items() if name in whole.blobs}
    for name, x in inputs.items():
        whole.blobs[name].data = torch.tensor(x)
    whole.forward()
    assert not disagreements(ours, {name: whole.blobs[name].data for name in ours})
