"""A small training run that meets every step of an iteration, for each of the six solvers."""

from pathlib import Path

from caffe_on_torch import Solver
from tests.helpers import conv, data_layer, images, layer, linear, make_lmdb

RULES = {
    "SGD": "base_lr: 0.1 momentum: 0.9",
    "Nesterov": "base_lr: 0.1 momentum: 0.9",
    "AdaGrad": "base_lr: 0.05 delta: 1e-3",
    "RMSProp": "base_lr: 0.01 rms_decay: 0.9 delta: 1e-3",
    "AdaDelta": "base_lr: 1 momentum: 0.9 delta: 1e-4",
    "Adam": "base_lr: 0.02 momentum: 0.8 momentum2: 0.95 delta: 1e-3",
}

SHARED = 'param { name: "shared" }'
# With iter_size 2 the data repeats every 5 iterations, so resuming at 10 needs no position.
NET = (
    data_layer(transform="scale: 0.02 mean_value: 128")
    + layer("BatchNorm", "data", "normal")
    + conv("normal", "conv", options="param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0 }")
    + layer("Softmax", "conv", "smooth")
    + linear("smooth", "first", 4, "param { decay_mult: 2 } param { lr_mult: 0 }")
    + linear("first", "second", 4, SHARED)
    + linear("second", "third", 4, SHARED)
    + linear("first", "off_the_loss_path", 2)
    + layer("SoftmaxWithLoss", "third label", "loss")
)


def solver_text(rule, prefix, options="", net=NET):
    """Also makes the net's database."""
    if not Path("db").exists():
        make_lmdb("db", images(40, (2, 4, 5)))
    return f"""
        net_param {{ {net} }} type: "{rule}" {RULES[rule]} random_seed: 5 solver_mode: CPU
        lr_policy: "multistep" stepvalue: 7 stepvalue: 14 gamma: 0.5 weight_decay: 0.01
        iter_size: 2 clip_gradients: 1.5 snapshot_prefix: "{prefix}" {options}
    """


def our_solver(device, rule, options="", prefix="ours", net=NET):
    Path("solver.prototxt").write_text(solver_text(rule, prefix, options, net))
    return Solver.from_file("solver.prototxt", device)


def caffe_snapshots(caffe, rule, options, stops, net=NET, **arguments):
    """Caffe's weights at each stop. Its files are left in the folder as caffe_iter_N.*."""
    text = solver_text(rule, "caffe", options, net)
    # HDF5 files have times in them.
    answers = caffe("rules.snapshots", steady=False, solver=text, stops=stops, **arguments)
    for answer in answers:
        for path, content in answer["files"].items():
            Path(path).write_bytes(content)
    return [answer["weights"] for answer in answers]
