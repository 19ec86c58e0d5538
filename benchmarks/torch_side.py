"""Times one job on PyTorch, in a process of its own: JOB SECONDS DEVICE."""

import itertools
import sys

import torch

import caffe_on_torch as cot
from benchmarks.inputs import read_inputs
from benchmarks.plain import PlainPort
from benchmarks.timer import median_ms, peak_mb
from caffe_on_torch.proto.definitions import NetDefinition


def library_training(device):
    return cot.Solver.from_file("solver.prototxt", device).step


def plain_training(device):
    calls = read_inputs()
    source = cot.load("net.prototxt", phase="TRAIN", outputs=[*calls[0], "label"])
    made = [{k: x.clone() for k, x in source().items()} for _ in calls]
    del source
    for batch in made:
        batch["label"] = batch["label"].long()
    port = _plain_port("net.prototxt", made[0]).to(device)
    batches = itertools.cycle([{k: x.to(device) for k, x in batch.items()} for batch in made])
    optimizer = torch.optim.SGD(port.parameters(), 1e-5, momentum=0.9, weight_decay=5e-4)

    def step():
        optimizer.zero_grad()
        sum(port(next(batches))).backward()
        optimizer.step()

    return step


def _plain_port(prototxt, example):
    torch.backends.cudnn.allow_tf32 = False  # the same precision as ours
    return PlainPort(NetDefinition.from_file(prototxt).param, example)


def _inference(device, run):
    calls = [{k: torch.from_numpy(x).to(device) for k, x in xs.items()} for xs in read_inputs()]
    torch.set_grad_enabled(False)
    return lambda: [run(**tensors) for tensors in calls]


def library_inference(device):
    return _inference(device, cot.load("deploy.prototxt", "weights.caffemodel").to(device))


def frozen_inference(device):
    net = cot.load("deploy.prototxt", "weights.caffemodel").to(device).freeze()
    return _inference(device, net)


def plain_inference(device):
    example = {name: torch.from_numpy(x) for name, x in read_inputs()[0].items()}
    port = _plain_port("deploy.prototxt", example).eval().to(device)
    return _inference(device, lambda **tensors: port(tensors))


if __name__ == "__main__":
    job, seconds, device = sys.argv[1:]
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    print(median_ms(globals()[job](device), float(seconds), wait), peak_mb())
