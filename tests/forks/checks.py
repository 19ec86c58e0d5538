"""Comparing a fork's layer with OpenCV, and with a plain loop."""

from pathlib import Path

import numpy as np
import torch

from tests.compare import assert_close, to_numpy
from tests.helpers import build
from tests.parity import WAYS, one_layer, seed_weights, weights_of
from tests.reference.packing import seeded


def body(kind, block="", options=""):
    return f'type: "{kind}"' + (f" {block} {{ {options} }}" if block else "")


def ours_and_opencvs(opencv, device, kind, text, bottoms):
    """The first top of one layer, twice."""
    prototxt, inputs = one_layer(text, bottoms)
    net = seed_weights(build(prototxt, "TEST"))
    net.save("weights")
    answer = opencv(
        "opencv.layer",
        kind=kind,
        prototxt=prototxt,
        weights=Path("weights").read_bytes(),
        inputs=inputs,
    )
    top = net.to(device)(**inputs)["y0"]
    assert_close(net.freeze()(**inputs)["y0"], top)
    return to_numpy(top), answer["top"]


def assert_matches_loop(device, text, bottoms, loop, tops=1, phase="TRAIN", tolerance=1e-5):
    """Compare tops and diffs, in each way of running, with those of `loop(*bottoms, *blobs)`.

    The loop works on float64 tensors, and autograd differentiates it.
    """
    prototxt, inputs = one_layer(text, bottoms, tops)
    for run in WAYS:
        net = seed_weights(build("force_backward: true " + prototxt, phase))
        leaves = [
            torch.as_tensor(value).double().requires_grad_()
            for value in (*inputs.values(), *weights_of(net)[-1])
        ]
        expected = loop(*leaves)
        expected = list(expected) if isinstance(expected, tuple) else [expected]
        diffs = [
            1 if index == 0 and net.layers[-1].is_loss else seeded(top.shape, 500 + index)
            for index, top in enumerate(expected)
        ]
        total = sum((top * torch.tensor(d)).sum() for top, d in zip(expected, diffs, strict=True))
        if total.requires_grad:
            total.backward()
        answer = run(net.to(device), inputs, "seeded")
        assert_close(list(answer["outputs"].values()), expected, tolerance, f"{run.__name__} tops")
        assert_close(
            [*answer["input_diffs"].values(), *answer["weight_diffs"][-1]],
            [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves],
            tolerance,
            f"{run.__name__} diffs",
        )


def tabulate(shape, value):
    """A tensor with `value(*index)` at each index."""
    items = [torch.as_tensor(value(*index), dtype=torch.float64) for index in np.ndindex(*shape)]
    return torch.stack(items).reshape(shape)


def as_ssd_lists_them(detections):
    """OpenCV's rows without its padding of zeros, by image, then label, then falling score."""
    rows = detections[0, 0][detections[0, 0, :, 2] > 0]
    return rows[np.lexsort([-rows[:, 2], rows[:, 1], rows[:, 0]])][None, None]
