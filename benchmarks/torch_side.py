"""Times one job on PyTorch, in a process of its own: JOB SECONDS DEVICE."""

import sys

import torch

import caffe_on_torch as cot
from benchmarks.plain import PlainPort
from benchmarks.timer import median_ms
from caffe_on_torch.proto.definitions import NetDefinition


def library_training(device):
    return cot.Solver.from_file("solver.prototxt", device).step


def plain_training(device):
    batch = cot.load("net.prototxt", phase="TRAIN", outputs=["data", "label"])()
    batch["label"] = batch["label"].long()
    port = _plain_port("net.prototxt", batch).to(device)
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    optimizer = torch.optim.SGD(port.parameters(), 1e-5, momentum=0.9, weight_decay=5e-4)

    def step():
        optimizer.zero_grad()
        sum(port(batch)).backward()
        optimizer.step()

    return step


def _plain_port(prototxt, example):
    torch.backends.cudnn.allow_tf32 = False  # the same precision as ours
    return PlainPort(NetDefinition.from_file(prototxt).param, example)


def _inference(device, prepare):
    net = cot.load("deploy.prototxt", "weights.caffemodel").to(device)
    data = torch.rand(net.input_shapes["data"], device=device)
    run = prepare(net)
    torch.set_grad_enabled(False)
    return lambda: run(data)


def library_inference(device):
    return _inference(device, lambda net: net)


def frozen_inference(device):
    return _inference(device, lambda net: net.freeze())


def plain_inference(device):
    def prepare(net):
        example = {"data": torch.rand(net.input_shapes["data"])}
        port = _plain_port("deploy.prototxt", example).eval().to(device)
        return lambda data: port({"data": data})

    return _inference(device, prepare)


if __name__ == "__main__":
    job, seconds, device = sys.argv[1:]
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    print(median_ms(globals()[job](device), float(seconds), wait))
