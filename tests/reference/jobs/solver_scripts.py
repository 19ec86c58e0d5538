"""Scripts that use the solver classes. Each runs under real pycaffe and under ours."""

import numpy as np
from packing import seeded

import caffe
from caffe import layers as L
from caffe.proto import caffe_pb2
from jobs import text_file
from jobs.net_scripts import XAVIER, body, convolution, python, state


def solver_file(n, header="", **fields):
    options = {"base_lr": 0.05, "lr_policy": "fixed", "momentum": 0.9, "weight_decay": 0.01}
    options.update(random_seed=3, snapshot_prefix="snap", test_iter=[2], test_interval=2)
    options.update(fields, net=text_file(header + str(n.to_proto())))
    return text_file(str(caffe_pb2.SolverParameter(**options)))


def fed_by_hand():
    n = caffe.NetSpec()
    n.data, n.label = L.Input(shape=[{"dim": [4, 3, 6, 5]}, {"dim": [4]}], ntop=2)
    body(n)
    n.accuracy = L.Accuracy(n.score, n.label, include={"phase": caffe.TEST})
    n.loss = L.SoftmaxWithLoss(n.score, n.label, loss_weight=0.7)
    return n


def feed(net, seed):
    net.blobs["data"].data[...] = seeded((4, 3, 6, 5), seed)
    net.blobs["label"].data[...] = (np.arange(4) + seed) % 3


def train(solver, steps):
    for _ in range(steps):
        feed(solver.net, solver.iter)
        feed(solver.test_nets[0], 50 + solver.iter)
        solver.step(1)


def blobs_after_steps(header="", **fields):
    solver = caffe.SGDSolver(solver_file(fed_by_hand(), header, **fields))
    seen = []
    for steps in (5, 2):
        train(solver, steps)
        seen += [state(solver.net), state(solver.test_nets[0], False)]
    return seen


def each_class(kind):
    """The class beats the file's type."""
    momentum = 0 if kind in ("AdaGrad", "RMSProp") else 0.9
    options = {"momentum": momentum, "delta": 1e-3}
    path = solver_file(fed_by_hand(), type="Nesterov" if kind == "SGD" else "SGD", **options)
    seen = []
    for make in (
        lambda: getattr(caffe, kind + "Solver")(path),
        lambda: caffe.get_solver(solver_file(fed_by_hand(), type=kind, **options)),
    ):
        solver = make()
        train(solver, 3)
        seen.append([type(solver).__name__, solver.iter, state(solver.net)[1]["left"]])
    return seen


def editing_between_steps():
    solver = caffe.SGDSolver(solver_file(fed_by_hand()))
    net = solver.net
    train(solver, 4)
    net.params["conv"][0].data[1] = 0  # pruning
    net.blobs["loss"].diff[...] = 2
    train(solver, 4)
    solver.test_nets[0].params["left"][0].data[...] *= 0.5
    net.forward()
    net.backward()
    after_backward = state(net)
    train(solver, 2)
    return [after_backward, state(net)]


def holding_views():
    solver = caffe.SGDSolver(solver_file(fed_by_hand()))
    weights, blob = solver.net.params["conv"][0], solver.net.blobs["left"]
    held, seen = [weights.data, weights.diff, blob.data, blob.diff], []
    for _ in range(3):
        train(solver, 1)
        seen.append([view.copy() for view in held])
    return seen


def callbacks():
    solver = caffe.SGDSolver(solver_file(fed_by_hand(), clip_gradients=0.1))
    seen, layers = [], []

    def gradients_ready():
        diff = solver.net.params["score"][0].diff
        seen.append([solver.iter, diff.copy(), solver.net.blobs["loss"].data.copy()])
        diff[0] = 1

    solver.add_callback(lambda: feed(solver.net, solver.iter), gradients_ready)
    solver.step(5)
    solver.net.after_backward(layers.append)
    solver.step(1)
    return [seen, layers, state(solver.net)]


def snapshots_and_sharing():
    path = solver_file(fed_by_hand(), max_iter=6, display=3)
    first = caffe.get_solver(path)
    train(first, 3)
    first.snapshot()
    second, third = caffe.get_solver(path), caffe.get_solver(path)
    second.restore("snap_iter_3.solverstate")
    follower = caffe.Net(text_file(str(fed_by_hand().to_proto())), caffe.TEST)
    second.share_weights(follower)
    train(second, 2)
    feed(third.net, 0)
    third.solve("snap_iter_3.solverstate")
    param = [third.param.max_iter, third.param.display, third.param.layer_wise_reduce]
    weights = [state(net, False)[1] for net in (second.net, follower)]
    return [second.iter, third.iter, param, weights, state(third.net, False)]


def python_net():
    n = caffe.NetSpec()
    n.data, n.label = python([], "Blobs", '{"sizes": [3, 4, 6]}', ntop=2)
    n.conv = convolution(n.data, 3)
    n.gain = python([n.conv], "Gain", "0.5", param=[{"lr_mult": 2}])
    n.squash = L.TanH(n.gain, in_place=True)
    n.score = L.InnerProduct(n.squash, num_output=1, **XAVIER)
    n.loss = python([n.score, n.label], "Squares", loss_weight=2)
    return n


def python_training():
    solver = caffe.get_solver(solver_file(python_net(), base_lr=0.01, iter_size=2))
    losses = []
    for _ in range(8):
        solver.step(1)
        losses.append(float(solver.net.blobs["loss"].data[0]))
    calls = [net.layers[0].calls for net in (solver.net, solver.test_nets[0])]
    return [losses, calls, solver.net.layers[-1].asked, state(solver.net)]


def seeded_dropout():
    """set_random_seed reaches a solver with no seed of its own, and a net that exists."""
    n = caffe.NetSpec()
    n.data = L.DummyData(shape={"dim": [3, 8]}, data_filler={"type": "uniform"})
    n.hidden = L.InnerProduct(n.data, num_output=8, **XAVIER)
    n.drop = L.Dropout(n.hidden, in_place=True)
    n.target = L.DummyData(shape={"dim": [3, 8]}, data_filler={"type": "uniform"})
    n.loss = L.EuclideanLoss(n.drop, n.target)
    caffe.set_random_seed(8)
    solver = caffe.SGDSolver(solver_file(n, random_seed=-1))
    solver.step(3)
    caffe.set_random_seed(9)
    solver.step(1)
    return state(solver.net)


def placeholders():
    """Constant DummyData and idle Python layers serve as inputs."""
    n = caffe.NetSpec()
    fillers = [{"type": "uniform"}, {"value": 2}]
    n.noise, n.data = L.DummyData(shape={"dim": [3, 2]}, data_filler=fillers, ntop=2)
    n.target = python([], "Placeholder")
    n.score = L.InnerProduct(L.Eltwise(n.data, n.noise), num_output=2, **XAVIER)
    n.loss = L.EuclideanLoss(n.score, n.target)
    solver = caffe.SGDSolver(solver_file(n))
    seen = [state(solver.net)]
    for step in range(5):
        solver.net.blobs["data"].data[0] = step
        solver.net.blobs["target"].data[1] = -step
        solver.step(1)
    seen.append(state(solver.net))
    solver.net.blobs["data"].data[1] = 9
    solver.net.forward()
    return [*seen, state(solver.net)]


def seeding_diffs_without_a_loss():
    n = caffe.NetSpec()
    n.x = L.Input(shape={"dim": [2, 3]})
    n.y = L.InnerProduct(n.x, num_output=2, **XAVIER)
    solver = caffe.SGDSolver(solver_file(n, "force_backward: true\n"))
    solver.net.blobs["x"].data[...] = seeded((2, 3), 0)
    solver.net.blobs["y"].diff[...] = seeded((2, 2), 1)
    solver.step(5)
    return state(solver.net)


def gradients_made_on_start():
    solver = caffe.SGDSolver(solver_file(fed_by_hand()))

    def extra_pass():
        solver.net.forward()
        solver.net.backward()

    solver.add_callback(extra_pass, lambda: None)
    train(solver, 5)
    return state(solver.net)


def weights_that_get_one_diff():
    """Nothing is summed on the way from the loss to any of these weights."""
    n = caffe.NetSpec()
    n.x = L.Input(shape={"dim": [2, 3]})
    n.a = L.Bias(n.x, axis=0, num_axes=-1)
    n.b = L.Bias(n.a, axis=0, num_axes=-1)
    n.loss = L.Reduction(n.b, operation=caffe.params.Reduction.SUMSQ, loss_weight=1)
    solver = caffe.SGDSolver(solver_file(n, iter_size=2, clip_gradients=1))
    solver.net.blobs["x"].data[...] = seeded((2, 3), 0)
    solver.step(5)
    return state(solver.net)
