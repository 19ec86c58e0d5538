import copy
import io
import logging
import math

import pytest
import torch

from caffe_on_torch.proto.snapshots import read_solver_state, read_weights
from caffe_on_torch.solvers import SGD, SOLVERS, AdaDelta, AdaGrad, Adam, Nesterov, RMSProp
from tests.compare import assert_close
from tests.helpers import refused
from tests.parity import weights_of
from tests.training import RULES, caffe_snapshots, our_solver, solver_text

FORMATS = {"BINARYPROTO": "", "HDF5": ".h5"}


def state_of(path):
    state = read_solver_state(path)
    return [state.iter, state.current_step, [blob.data for blob in state.history]]


def test_every_built_in_solver_has_a_case():
    package = "caffe_on_torch."
    assert {name for name in SOLVERS if SOLVERS[name].__module__.startswith(package)} == set(RULES)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("rule", RULES)
def test_training_and_resuming_track_caffe(rule, kind, caffe, device):
    options, suffix = f"snapshot_format: {kind}", FORMATS[kind]
    _, expected = caffe_snapshots(caffe, rule, options, [10, 20])
    for resume in (None, f"caffe_iter_10.solverstate{suffix}"):
        solver = our_solver(device, rule, options)
        if resume:
            solver.restore(resume)
        solver.step(20 - solver.iter)
        assert_close(weights_of(solver.net), expected, 1e-4)
        theirs = state_of(f"caffe_iter_20.solverstate{suffix}")
        assert_close(state_of(solver.snapshot()), theirs, 1e-4)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("rule", RULES)
def test_caffe_resumes_from_our_files(rule, kind, live_caffe, device):
    options = f"snapshot_format: {kind}"
    solver = our_solver(device, rule, options)
    solver.step(10)
    text = solver_text(rule, "caffe", options)
    (theirs,) = live_caffe("rules.snapshots", solver=text, stops=[20], restore=solver.snapshot())
    solver.step(10)
    assert_close(weights_of(solver.net), theirs["weights"], 1e-4)
    expected = state_of(f"caffe_iter_20.solverstate{FORMATS[kind]}")
    assert_close(state_of(solver.snapshot()), expected, 1e-4)


def test_the_run_has_steps_with_and_without_clipping(caplog):
    with caplog.at_level(logging.INFO):
        our_solver("cpu", "SGD").step(20)
    assert 3 <= caplog.text.count("Gradient clipping") <= 17


@pytest.mark.parametrize("rule", RULES)
def test_l1_decay_and_the_updates_in_snapshots_match_caffe(rule, caffe, device):
    options = 'regularization_type: "L1" snapshot_diff: true'
    caffe_snapshots(caffe, rule, options, [5])
    solver = our_solver(device, rule, options)
    solver.step(5)
    solver.snapshot()
    ours, theirs = (
        [[(blob.data, blob.diff) for blob in layer.blobs] for layer in read_weights(path)]
        for path in ("ours_iter_5.caffemodel", "caffe_iter_5.caffemodel")
    )
    assert_close(ours, theirs, 1e-4)


def test_adam_follows_an_iteration_that_is_set_by_hand(device):
    def last_step(iteration):
        solver = our_solver(device, "Adam")
        solver.step(4)  # enough for a GPU to be replaying
        before = solver.net.first.weight.detach().clone()
        solver.iter = iteration
        solver.step()
        return solver.net.first.weight - before

    def correction(t):
        return math.sqrt(1 - 0.95**t) / (1 - 0.8**t)

    assert_close(last_step(0), last_step(4) * correction(1) / correction(5), 1e-4)


@pytest.mark.parametrize(
    ("rule", "options", "phrases"),
    [
        (AdaGrad, {"momentum": 0.9}, ["momentum is 0.9", "AdaGrad has none"]),
        (RMSProp, {"momentum": 0.5}, ["momentum is 0.5", "RMSProp has none"]),
        (RMSProp, {"rms_decay": 1}, ["rms_decay is 1", "below 1"]),
        (RMSProp, {"rms_decay": -0.1}, ["rms_decay is -0.1", "at least 0"]),
        (Adam, {"momentum": 1}, ["momentum is 1", "below 1"]),
        (Adam, {"momentum2": 1.5}, ["momentum2 is 1.5", "below 1"]),
        (Adam, {"regularization_type": "L3"}, ["L3", "'L1' or 'L2'"]),
    ],
)
def test_bad_options_are_refused(rule, options, phrases):
    with refused(*phrases):
        rule([torch.zeros(1)], 0.1, **options)


def test_a_bad_option_names_the_solver_file():
    with refused("solver.prototxt", "momentum is 0.9", "AdaGrad"):
        our_solver("cpu", "AdaGrad", "momentum: 0.9")


# Each rule's options, and the torch optimizer that its docstring says it equals.
IN_TORCH = {
    SGD: ({"momentum": 0.9}, torch.optim.SGD, {"momentum": 0.9}),
    Nesterov: ({"momentum": 0.9}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    AdaGrad: ({"delta": 0.1}, torch.optim.Adagrad, {"eps": 0.1}),
    RMSProp: ({"rms_decay": 0.9, "delta": 0.1}, torch.optim.RMSprop, {"alpha": 0.9, "eps": 0.1}),
    AdaDelta: ({"momentum": 0.9, "delta": 0.1}, torch.optim.Adadelta, {"rho": 0.9, "eps": 0.1}),
    Adam: ({"momentum": 0.9, "delta": 0}, torch.optim.Adam, {"eps": 0}),
}


@pytest.fixture
def model(device):
    layers = torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers).to(device, torch.float64)


def train(model, optimizer, steps, scheduler=None):
    x = torch.linspace(-1, 2, 15).reshape(5, 3).to(model[0].weight)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - x[:, :2].cos()).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return list(model.parameters())


@pytest.mark.parametrize("rule", IN_TORCH)
def test_optimizers_equal_torch_where_they_say_so(rule, model):
    options, torch_rule, torch_options = IN_TORCH[rule]

    def run(kind, settings):
        mine = copy.deepcopy(model)
        optimizer = kind(mine.parameters(), lr=0.05, weight_decay=0.01, **settings)
        gamma = 1 if torch_rule is torch.optim.SGD else 0.5
        return train(mine, optimizer, 10, torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma))

    assert_close(run(rule, options), run(torch_rule, torch_options), 1e-12)


@pytest.mark.parametrize("rule", IN_TORCH)
def test_a_saved_state_dict_continues_the_run(rule, model):
    optimizer = rule(model.parameters(), 0.05, **IN_TORCH[rule][0])
    train(model, optimizer, 3)
    file, twin = io.BytesIO(), copy.deepcopy(model)
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    resumed = rule(twin.parameters(), 1.0)
    resumed.load_state_dict(torch.load(file))
    assert_close(train(twin, resumed, 3), train(model, optimizer, 3), 0)


@pytest.mark.parametrize("rule", IN_TORCH)
def test_a_rate_in_a_tensor_gives_the_same_steps(rule, model, device):
    rate = torch.tensor(0.05, dtype=torch.float64, device=device)
    twin, options = copy.deepcopy(model), IN_TORCH[rule][0]
    expected = train(model, rule(model.parameters(), 0.05, **options), 3)
    assert_close(train(twin, rule(twin.parameters(), rate, **options), 3), expected, 1e-12)
    assert rate == 0.05


@pytest.mark.parametrize("rule", IN_TORCH)
def test_a_step_keeps_gradients_and_skips_parameters_without_one(rule, device):
    used, unused = (torch.ones(3, device=device, requires_grad=True) for _ in range(2))
    used.grad = torch.full_like(used, 2)
    assert rule([used, unused], 0.1, weight_decay=0.1).step(lambda: 7) == 7
    assert (used < 1).all() and (used.grad == 2).all() and (unused == 1).all()
