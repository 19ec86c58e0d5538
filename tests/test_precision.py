"""--precision and --compile."""

import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from caffe_on_torch.cli import demo_project

from caffe_on_torch import Solver, load, read_weights
from caffe_on_torch.precision import cudnn_may_round, tf32
from tests.compare import assert_close
from tests.helpers import build, conv, cot, layer, linear, messages, refused
from tests.layer_cases import CASES, type_of
from tests.parity import as_arrays, input_layer, seed_weights, weights_of
from tests.project import write_project
from tests.reference.packing import seeded


def tensors(inputs, device):
    return {name: torch.tensor(array, device=device) for name, array in as_arrays(inputs).items()}


def both_ways(prototxt, device, hooked=False):
    """The same net in fp32 and in bf16."""
    nets = [seed_weights(build(prototxt, seed=1)).to(device) for _ in range(2)]
    if hooked:
        nets[1].layers[1].register_forward_hook(lambda *_: None)
    return nets[0], nets[1].run_with("bf16")


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][1]])
def test_every_layer_takes_bfloat16_and_keeps_float32(case, device):
    """Its first bottom comes through an identity in bfloat16, and has values that this holds."""
    options, bottoms, *tops = CASES[case]
    inputs = tensors({f"x{index}": bottom for index, bottom in enumerate(bottoms)}, device)
    inputs["x0"] = inputs["x0"].bfloat16().float()
    size, axis = inputs["x0"].shape[-1], inputs["x0"].ndim - 1
    identity = f"inner_product_param {{ num_output: {size} axis: {axis} bias_term: false }}"
    names = " ".join(f"y{index}" for index in range(*tops or [1]))
    prototxt = (
        input_layer({name: tuple(x.shape) for name, x in inputs.items()})
        + layer("InnerProduct", "x0", "narrow", identity)
        + layer(type_of(case), " ".join(["narrow", *list(inputs)[1:]]), names, options, "tested")
    )
    results = []
    for net in both_ways(prototxt, device):
        net.narrow.weight.data.copy_(torch.eye(size))
        torch.manual_seed(0)
        outputs = net(**inputs)
        assert all(top.dtype == torch.float32 for top in outputs.values())
        if learned := [top.sum() for top in outputs.values() if top.requires_grad]:
            sum(learned).backward()
            assert all(w.grad is None or w.grad.dtype == torch.float32 for w in net.parameters())
        results.append((outputs, weights_of(net)))
    (outputs, blobs), (expected, expected_blobs) = results[::-1]
    assert_close(blobs, expected_blobs)  # statistics
    if type_of(case) != "Dropout":  # whose mask may depend on the type
        assert_close(outputs, expected, 1e-5 if "Loss" in case else 2e-2)


@pytest.mark.parametrize("hooked", [False, True])
def test_bfloat16_rounds_products_but_no_label_or_index(hooked, device):
    shrink = "convolution_param { num_output: 1 kernel_size: 1 stride: 2 bias_term: false }"
    inputs = tensors({"x": (1, 3, 34, 34), "mask": np.full((1, 1, 32, 32), 301)}, device)
    prototxt = (
        input_layer({name: tuple(x.shape) for name, x in inputs.items()})
        + conv("x", "features", 302)
        + layer("Pooling", "features", "scores where", "pooling_param { kernel_size: 1 stride: 2 }")
        + layer("Convolution", "mask", "labels", f"{shrink} param {{ lr_mult: 0 }}")
        + layer("Crop", "scores labels", "cropped")
        + layer("SoftmaxWithLoss", "cropped labels", "loss")
        + layer("Concat", "cropped labels", "joined")
    )
    prototxt = prototxt.replace("kernel_size: 1 stride: 2 }", "kernel_size: 2 stride: 2 }")
    net = both_ways(prototxt, device, hooked)[1]
    net.labels.weight.data.fill_(1)
    outputs = net(**inputs)
    scores, labels = outputs["joined"].split([302, 1], 1)
    assert torch.equal(scores, scores.bfloat16().float()) and (labels == 301).all()
    assert (outputs["where"][outputs["where"] > 512] % 2 == 1).any()
    assert_close(outputs["loss"], -scores.double().log_softmax(1)[:, 301].mean().float())


def test_options_reach_copies_and_the_frozen_net(device):
    Path("net.prototxt").write_text(input_layer({"x": (2, 8)}) + linear("x", "y"))
    net, x = load("net.prototxt", precision="bf16").to(device), seeded((2, 8), 0)
    y = net(x)["y"]
    for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), net.freeze()):
        assert torch.equal(other(x)["y"], y)
    exact = net.run_with("fp32")(x)["y"]
    assert torch.equal(y, y.bfloat16().float()) and not torch.equal(y, exact)
    with refused("precision is 'fp16'", "fp32, tf32, bf16"):
        net.run_with("fp16")


def test_tf32_lasts_only_for_its_block():
    def settings():
        return torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.fp32_precision

    before = settings()
    with tf32():
        assert settings() == ("high", "tf32") and not cudnn_may_round()
    assert settings() == before and cudnn_may_round()


def test_compiled_training_gives_the_same_weights(device):
    write_project(iter_size=2, test_iter=3, test_interval=100)
    plain, compiled = (Solver.from_file("solver.prototxt", device, compile=c) for c in (0, 1))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for solver in (plain, compiled):
        solver.step(10)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 2  # train and test
    assert_close(weights_of(compiled.net), weights_of(plain.net))
    assert_close(compiled.test_scores, plain.test_scores)


def test_compiled_pooling_has_the_same_gradients(device):
    prototxt = input_layer({"x": (2, 3, 6, 7)})
    for method, kernel, stride, pad in [("AVE", 3, 2, 0), ("AVE", 3, 2, 1), ("MAX", 3, 2, 1)]:
        options = f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad}"
        prototxt += layer("Pooling", "x", f"y{len(prototxt)}", f"pooling_param {{ {options} }}")
    net, results = build(prototxt).to(device).run_with(compile=True), []
    for _ in ("uncompiled, as the shape is new", "compiled"):
        x = tensors({"x": (2, 3, 6, 7)}, device)["x"].requires_grad_()
        tops = net(x)
        sum(top.sum() for top in tops.values()).backward()
        results.append((tops, x.grad))
    assert_close(*results)


def test_a_compiled_net_still_names_a_bad_shape(device):
    net = build(input_layer({"x": (2, 8)}) + linear("x", "y")).to(device).run_with(compile=True)
    with refused("layer 'y' (InnerProduct)", "need 8"):
        net(seeded((2, 7), 0))


def test_the_demo_learns_as_well_in_bfloat16():
    demo_project.write(Path())
    scores = []
    for flags in ([], ["--precision", "bf16"]):
        done = cot("train", "-solver", "solver.prototxt", *flags)
        assert done.returncode == 0, done.stderr
        scores.append(float(re.findall(r"accuracy = (\S+)", done.stderr)[-1]))
    assert scores[1] == pytest.approx(scores[0], abs=0.02)
    weights = read_weights("fashion_iter_600.caffemodel")["fc1"][0]
    assert not torch.equal(weights, weights.bfloat16().float())

    model = ["-model", "train_test.prototxt", "-iterations", "5", "-precision=bf16", "-nocompile"]
    tested = cot("test", "-weights", "fashion_iter_600.caffemodel", *model)
    assert float(messages(tested.stderr)[-2].split()[-1]) == pytest.approx(scores[1], abs=0.01)
    assert "Whole tuned step" in cot("time", *model).stderr
