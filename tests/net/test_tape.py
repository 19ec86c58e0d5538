"""A replay gives what running the layers would, whatever has changed since the recording."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from caffe_on_torch import BlobRunner, Layer
from caffe_on_torch.layers import LAYERS
from caffe_on_torch.memory import memories_of
from caffe_on_torch.net.passes import taping
from caffe_on_torch.net.tape import Tape, record
from tests.compare import assert_close
from tests.helpers import build, conv, layer, linear
from tests.layer_cases import CASES, case_net
from tests.parity import input_layer, seed_weights

SHAPE = (2, 3, 8, 8)
FEATURES = (
    input_layer({"x": SHAPE})
    + conv("x", "a", 16, "kernel_size: 3 pad: 1")
    + layer("BatchNorm", "a", "a", name="norm")
    + layer("Scale", "a", "a", name="scale")
    + layer("ReLU", "a", "a")
    + layer("LRN", "a", "b")
)
NET = FEATURES + layer("Dropout", "b", "b", name="drop") + linear("b", "y")


def make(text=NET):
    return seed_weights(build(text, "TEST"))


def tapes(nodes):
    stretches = [node.op for node in nodes if isinstance(node.op, taping.Taped)]
    return [tape for op in stretches for tape in op.tapes.values() if isinstance(tape, Tape)]


def warmed(net):
    frozen = net.freeze()
    for _ in range(2):
        frozen(torch.randn(SHAPE))
    assert len(tapes(frozen._program().graph.nodes)) == 1
    return frozen


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
@pytest.mark.parametrize("case", CASES)
def test_every_layer_replays_on_new_values(case, phase):
    ours, theirs = (
        BlobRunner(case_net(case, phase, forced=False)[0], False, own) for own in (1, 0)
    )
    inputs = case_net(case)[1]
    for turn in range(4):
        for runner in ours, theirs:
            torch.manual_seed(turn)
            for name, array in inputs.items():
                runner.blobs[name].data = torch.tensor(array).flatten().roll(turn).view(array.shape)
            runner.forward()
        assert_close(*({k: x.data for k, x in r.blobs.items()} for r in (ours, theirs)))


def assign(net):
    net.a.weight = torch.nn.Parameter(net.a.weight * 2, requires_grad=False)


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: net.a.weight.mul_(2),
        lambda net: net.y.bias.add_(1),
        lambda net: setattr(net.a.weight, "data", net.a.weight * 2),
        lambda net: net.a.blob(0).data_view().fill(0.5),
        lambda net: net.load_state_dict({k: x * 2 for k, x in net.state_dict().items()}),
        assign,
    ],
)
def test_a_frozen_net_follows_edits(edit):
    frozen, unused, x = warmed(make()), make().freeze(), torch.randn(SHAPE)
    before = frozen(x)["y"]
    edit(frozen), edit(unused)
    expected = unused(x)
    assert not torch.allclose(before, expected["y"])
    for _ in range(3):
        assert_close(frozen(x), expected)


def test_a_layer_that_starts_to_draw_is_not_replayed():
    frozen, x = warmed(make()), torch.randn(SHAPE)
    frozen.drop.train()
    assert len({frozen(x)["y"].sum().item() for _ in range(5)}) == 5


@pytest.mark.parametrize("name", ["a", "norm", "scale", "y"])
def test_edits_through_a_view_are_seen_while_it_lives_and_after(name):
    ours, theirs = BlobRunner(make(), owns_weights=True), BlobRunner(make())

    def compare():
        for x in torch.randn(3, *SHAPE):
            for runner in ours, theirs:
                runner.blobs["x"].data = x
                runner.forward()
            assert_close(*({k: x.data for k, x in r.blobs.items()} for r in (ours, theirs)))
        assert len(tapes(step.node for step in ours._steps_for(0, len(ours.layers) - 1))) == 1

    def views():
        return [getattr(runner.net, name).blob(0).data_view()[1:] for runner in (ours, theirs)]

    compare()
    kept = views()
    for _ in range(2):
        compare()
        for view in kept:
            view += 0.25
    del kept, view
    compare()
    for view in views():
        view *= 2
    del view
    compare()


def test_inputs_in_any_layout_or_given_twice():
    net = make(input_layer({"x": SHAPE, "z": SHAPE}) + layer("Concat", "x z", "c") + conv("c", "y"))
    frozen, wide = net.freeze(), torch.randn(4, 2, 3, 8, 16)
    layouts = [
        lambda x: x[..., 3:11],
        lambda x: x[..., ::2],
        lambda x: x[..., :8].contiguous(memory_format=torch.channels_last),
        lambda x: x[..., :8].contiguous(),
    ]
    for layout in layouts:
        a, b, c, d = map(layout, wide)
        for pair in (a, a), (b, b), (c, d), (d, a):
            assert_close(frozen(*pair), net(*pair))


def test_outputs_are_ordinary_tensors_of_their_own():
    frozen, x = warmed(make()), torch.randn(SHAPE)
    first = frozen(x)["y"]
    expected = first.clone()
    frozen(x + 1)["y"].zero_()
    assert torch.equal(first, expected)
    weight = torch.ones_like(first, requires_grad=True)
    (first * weight).sum().backward()
    assert torch.equal(weight.grad, expected)


def test_threads_share_a_frozen_net():
    net = make(FEATURES)
    frozen, xs = net.freeze(), [torch.randn(1, 3, 8, 8 + i % 5) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(frozen, xs)), list(map(net, xs)))


@pytest.mark.parametrize("limit, most", [("_MOST_SHAPES", 3), ("_MOST_BYTES", 8000)])
def test_old_shapes_are_forgotten(limit, most, monkeypatch):
    monkeypatch.setattr(taping, limit, most)
    frozen = make(FEATURES).freeze()
    for width in sorted([*range(8, 20)] * 2):
        frozen(torch.randn(1, 3, 8, width))
    assert 1 <= len(tapes(frozen._program().graph.nodes)) <= 3


COUNT = torch.zeros(3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x + torch.rand(3),
        lambda x: x + COUNT.add_(1),
        lambda x: torch.zeros(3).add_(x),
    ],
)
def test_what_a_replay_would_get_wrong_gives_no_tape(function):
    assert record(lambda xs: [function(*xs)], [torch.ones(3)], [COUNT], [])[1] is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_edits_by_another_process_are_seen():
    frozen, expected, x = make().freeze().share_memory(), make().freeze(), torch.randn(SHAPE)
    for _ in range(3):
        frozen(x)
    if not (child := os.fork()):
        frozen.a.weight.mul_(2)
        os._exit(0)
    os.waitpid(child, 0)
    expected.a.weight.mul_(2)
    assert_close(frozen(x), expected(x))


def test_edits_by_a_users_layer_to_a_shared_weight_are_seen(monkeypatch):
    class Halve(Layer):
        def setup(self, bottom):
            self.weight = self.add_blob((4, 3, 3, 3))

        def forward(self, x):
            self.weight.data.mul_(0.5)
            return x + 0

    monkeypatch.setitem(LAYERS._entries, "Halve", Halve)
    shared = 'param { name: "w" }'
    text = input_layer({"x": SHAPE}) + conv("x", "a", 4, "kernel_size: 3 pad: 1", shared)
    net, x = make(text + layer("Halve", "a", "y", shared)), torch.randn(SHAPE)
    frozen = net.freeze()
    for _ in range(4):
        assert_close(frozen(x), net(x))


def test_weights_are_packed_again_once_the_last_view_is_gone():
    net, sizes = make(input_layer({"x": SHAPE}) + conv("x", "a", 16, "kernel_size: 3 pad: 1")), []
    runner, views = BlobRunner(net, owns_weights=True), [net.a.blob(0).data_view()]
    for _ in range(2):
        runner.forward(), runner.forward()
        (steps,) = runner._segments.values()
        sizes.append(sum(tape.derived_bytes for tape in tapes(step.node for step in steps)))
        views.clear()
    assert sizes[1] - sizes[0] >= 4 * net.a.weight.numel()


def test_running_every_range_keeps_only_a_few_copies_of_the_weights():
    convolutions = (conv(f"x{i}", f"x{i + 1}", 3, "kernel_size: 3 pad: 1") for i in range(30))
    net, x = make(input_layer({"x0": SHAPE}) + "".join(convolutions)), torch.randn(SHAPE)
    runner = BlobRunner(net, owns_weights=True)
    runner.blobs["x0"].data = x
    for end in sorted([*range(1, 31)] * 2):
        runner.forward(0, end)
    kept = tapes(step.node for steps in runner._segments.values() for step in steps)
    assert sum(tape.derived_bytes for tape in kept) <= 7 * kept[-1].derived_bytes
    runner.forward(0, 1)
    assert_close(runner.blobs["x1"].data, net.x1(x))


NORM_FIRST = (
    input_layer({"x": SHAPE})
    + layer("BatchNorm", "x", "n")
    + conv("n", "a")
    + layer("BatchNorm", "a", "a")
    + linear("a", "y")
)


@pytest.mark.parametrize(
    "other",
    [
        lambda net: net,
        copy.deepcopy,
        lambda net: pickle.loads(pickle.dumps(net)),
        lambda net: net.double().float(),
    ],
)
@pytest.mark.parametrize("alias", [lambda x: x.data, lambda x: x.detach().numpy()])
@pytest.mark.parametrize("name", ["n", "a", "y"])
def test_a_frozen_net_follows_writes_that_torch_does_not_count(name, alias, other):
    frozen, x = other(make(NORM_FIRST).freeze()), torch.randn(SHAPE)
    (target,) = (layer for layer in frozen.children() if layer.spec.top[0] == name)
    for _ in range(3):
        frozen(x)
    held = alias(target.storage(0))
    for _ in range(3):
        before = [frozen(x)["y"] for _ in range(3)][-1]
        held += 0.25
        assert_close(frozen(x), frozen._plain.run({"x": x}, frozen._modules, {})[0])
        assert not torch.allclose(frozen(x)["y"], before)


def test_a_frozen_net_from_torch_load_is_packed_once():
    torch.save(make().freeze(), "net.pt")
    frozen = torch.load("net.pt", weights_only=False)
    assert None not in [memories_of(x)[0].stamp for x in frozen.state_dict(keep_vars=True).values()]


@pytest.mark.parametrize(
    "convert",
    [
        lambda net, x: torch.compile(net, backend="aot_eager", fullgraph=True),
        lambda net, x: torch.export.export(net, (x,)).module(),
    ],
)
def test_torchs_tools_take_a_frozen_net(convert):
    net, x = make(NORM_FIRST), torch.randn(SHAPE)
    assert_close(convert(net.freeze(), x)(x), net(x))
