"""A solver's whole pass must leave in every blob what running layer by layer leaves."""

import os

import pytest
import torch

from caffe_on_torch import BlobRunner
from caffe_on_torch.net.recorder import Recorder
from tests.helpers import build
from tests.parity import seed_weights, weight_diffs_of
from tests.random_nets.judge import Trial, disagreements
from tests.random_nets.recipes import draw_net


def after_a_pass(trial, device, whole):
    net = seed_weights(build(trial.prototxt, trial.phase, seed=3)).to(device, torch.float64)
    runner = BlobRunner(net)
    for name, array in trial.options["inputs"].items():
        runner.blobs[name].data = torch.tensor(array)
    if whole:
        recorder = Recorder(runner)
        loss = recorder.evaluate().loss
        if loss.requires_grad:
            loss.backward()
        recorder.publish()
    else:
        loss = runner.forward()
        runner.backward()
    # Where an in-place layer overwrites an alias, its gradient has no one place to be shown in.
    aliases = {runner.names[node.tops[0]] for node in net.graph.nodes if not node.layers}
    return {
        "loss": loss,
        "data": [blob.data for blob in runner.blobs.values()],
        "diffs": [blob.diff for name, blob in runner.blobs.items() if name not in aliases],
        "weight_diffs": weight_diffs_of(net),
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("COT_RANDOM_NETS", 60))))
def test_a_recorded_pass_equals_one_by_blob(seed, device):
    trial = Trial(draw_net(f"{seed}.0", seeded_dropout=device.type == "cpu"))
    print(trial.prototxt)
    assert not disagreements(*(after_a_pass(trial, device, whole) for whole in (True, False)))
