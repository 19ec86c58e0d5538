"""A small training project, and comparing its logs with Caffe's."""

import re
from pathlib import Path

import pytest

from tests.helpers import conv, data_layer, images, layer, linear, make_lmdb

# Smooth, so that rounding differences cannot flip anything.
NET = (
    'name: "tiny"\n'
    + data_layer(transform="scale: 0.01 mean_value: 128", options="include { phase: TRAIN }")
    + data_layer(
        batch_size=5, transform="scale: 0.01 mean_value: 128", options="include { phase: TEST }"
    )
    + conv("data", "conv", geometry="kernel_size: 3 bias_term: false")
    + layer("BatchNorm", "conv", "conv")
    + layer(
        "Scale",
        "conv",
        "conv",
        "param { lr_mult: 0 } param { decay_mult: 0 } scale_param { bias_term: true }",
    )
    + layer("LRN", "conv", "norm", "lrn_param { local_size: 3 }")
    + layer("Pooling", "norm", "pool", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }")
    + linear("pool", "a", options="param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0.5 }")
    + linear("a", "b", options='param { name: "twice" }')
    + linear("b", "scores", options='param { name: "twice" }')
    + linear("a", "off_the_loss", 1)
    + layer("Accuracy", "scores label", "accuracy", "include { phase: TEST }")
    + layer("SoftmaxWithLoss", "scores label", "loss", "loss_weight: 0.7")
)

DEFAULTS = {
    "net": '"net.prototxt"',
    "base_lr": 0.05,
    "lr_policy": '"fixed"',
    "momentum": 0.9,
    "weight_decay": 0.01,
    "random_seed": 5,
    "snapshot_prefix": '"snap"',
    "solver_mode": "CPU",
}


def write_project(prototxt=NET, **fields):
    """Write the database, net and solver, and return the solver's text. None drops a field."""
    if not Path("db").exists():
        make_lmdb("db", images(22))
    Path("net.prototxt").write_text(prototxt)
    lines = [
        f"{name}: {value}\n" for name, value in (DEFAULTS | fields).items() if value is not None
    ]
    Path("solver.prototxt").write_text("".join(lines))
    return "".join(lines)


NUMBER = r"(?<![\w#])-?\d+(?:\.\d+)?(?:e[-+]\d+)?"


def assert_same_log(ours, theirs, start, tolerance=1e-4):
    """From the message that begins with `start`: equal words, and close numbers but for speeds."""

    def tail(log):
        first = next(index for index, message in enumerate(log) if message.startswith(start))
        return [re.sub(r"\(\S+ iter/s, \S+s/", "(", message) for message in log[first:]]

    ours, theirs = tail(ours), tail(theirs)
    assert [re.sub(NUMBER, "N", m) for m in ours] == [re.sub(NUMBER, "N", m) for m in theirs]
    for mine, expected in zip(ours, theirs, strict=True) if tolerance else ():
        numbers = [list(map(float, re.findall(NUMBER, message))) for message in (mine, expected)]
        assert numbers[0] == pytest.approx(numbers[1], rel=tolerance, abs=1e-6), (mine, expected)
