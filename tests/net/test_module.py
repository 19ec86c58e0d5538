"""A Net behaves as a PyTorch user expects of an nn.Module."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

from caffe_on_torch import load, read_weights
from tests.compare import assert_close
from tests.helpers import build, conv, layer, linear, refused
from tests.parity import input_layer, seed_weights

PROTOTXT = (
    input_layer({"data": (2, 3, 9, 8)})
    + conv("data", "c", name="conv/1")
    + layer("BatchNorm", "c", "c", name="norm")
    + layer("Scale", "c", "c", "scale_param { bias_term: true }", name="scale")
    + layer("ReLU", "c", "c")
    + layer("LRN", "c", "n", "lrn_param { local_size: 3 }")
    + layer("Pooling", "n", "p", "pooling_param { kernel_size: 3 stride: 2 }")
    + layer("Pooling", "p", "g", "pooling_param { pool: AVE global_pooling: true }")
    + layer("Dropout", "g", "g")
    + linear("g", "fc")
    + layer("Softmax", "fc", "prob")
)


@pytest.fixture
def net(device):
    return seed_weights(build(PROTOTXT, "TEST")).to(device)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 9, 8, device=device)


def test_inputs_by_position_or_name_as_tensors_or_arrays(net, x):
    expected = net(x)
    assert list(expected) == ["prob"]
    assert_close(net(data=x), expected, 0)
    assert_close(net(x.cpu().double().numpy()[:, :, ::-1][:, :, ::-1]), expected, 0)


def test_any_batch_and_image_size(net, device):
    x = torch.randn(5, 3, 20, 11, device=device)
    assert_close(net(x)["prob"][3:4], net(x[3:4])["prob"])


def test_wrong_inputs_are_named(net, x):
    with refused("the net's inputs are ['data']", "['image'] by name"):
        net(image=x)
    with refused("layer 'conv/1'", "shape [2, 9, 8, 3]", "need 3 channels"):
        net(x.permute(0, 2, 3, 1))


def test_callers_tensor_is_never_written():
    x = -torch.ones(2, 2)
    build(
        input_layer({"x": (2, 2)}) + layer("Dropout", "x", "x") + layer("ReLU", "x", "x"), "TEST"
    )(x)
    assert x.eq(-1).all()


def test_outputs_picks_blobs_and_needs_only_their_inputs(x):
    prototxt = PROTOTXT + input_layer({"label": (2,)}) + layer("Accuracy", "fc label", "accuracy")
    net = build(prototxt, "TEST", outputs=["p", "c"]).to(x.device)
    outputs = net(x)
    assert [list(top.shape) for top in outputs.values()] == [[2, 4, 3, 3], [2, 4, 7, 6]]
    assert outputs["c"].min() == 0  # the value after the last in-place layer
    assert outputs["c"].is_contiguous()
    with refused("no blob 'porb'. Did you mean 'prob'?"):
        build(PROTOTXT, outputs=["porb"])


def test_state_dict_is_keyed_by_layer_name(net, x):
    assert [name for name, _ in net.named_parameters()] == [
        f"{name}.{blob}" for name in ("conv/1", "scale", "fc") for blob in ("weight", "bias")
    ]
    other = build(PROTOTXT, "TEST").to(x.device)
    other.load_state_dict(net.state_dict())
    assert_close(other(x), net(x), 0)


def test_awkward_layer_names_get_distinct_keys():
    names = ["a.b", "a_b", "train", "name", "", "same", "same"]
    prototxt = input_layer({"b0": (1, 3)})
    prototxt += "".join(linear(f"b{i}", f"b{i + 1}", name=name) for i, name in enumerate(names))
    net, other = build(prototxt), build(prototxt)
    keys = [key.removesuffix(".bias") for key in net.state_dict() if key.endswith(".bias")]
    assert keys == ["a_b", "a_b_", "train_", "name_", "_", "same", "same_"]
    net.save("weights")
    other.load_weights("weights")
    assert_close(other.state_dict(), net.state_dict(), 0)


def test_train_and_eval_switch_layers_without_a_phase_of_their_own(net, x):
    assert not net.training
    assert_close(net(x), net(x), 0)
    before = net.norm.total_weight.clone()
    assert not net.train()(x)["prob"].equal(net(x)["prob"])
    assert net.norm.total_weight > before
    pinned = build(input_layer({"x": (99,)}) + layer("Dropout", "x", "y", "phase: TRAIN"), "TEST")
    assert pinned.eval()(torch.ones(99))["y"].min() == 0


def test_double_passes_gradcheck_twice(net, x):
    net.double()
    x = x[:1, :, :5, :5].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: net(x)["prob"], x, nondet_tol=1e-9)
    assert torch.autograd.gradgradcheck(lambda x: net(x)["prob"], x, nondet_tol=1e-9)


def test_sharing_survives_conversion():
    names = "".join(f'param {{ name: "{name}" lr_mult: 0 }}' for name in "mvs")
    twins = layer("BatchNorm", "x", "a", names) + layer("BatchNorm", "x", "b", names)
    net = build(input_layer({"x": (2, 3)}) + twins).double()
    assert net.a.mean_sum is net.b.mean_sum
    assert net.a.mean_sum.dtype == torch.float64


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_are_equal_and_independent(duplicate, net, x):
    expected = net(x)
    twin, frozen = duplicate(net), duplicate(net.freeze())
    for parameter in net.parameters():
        parameter.data.zero_()
    assert twin.runs_tuned()
    assert_close(twin(x), expected, 0)
    assert_close(frozen(x), expected)


def test_edited_weights_are_never_served_stale(net, x):
    with torch.no_grad():
        before = net(x)["prob"]
        net.norm.mean_sum.data += 1
        fresh = build(PROTOTXT, "TEST").to(x.device)
        fresh.load_state_dict(net.state_dict())
        assert not net(x)["prob"].equal(before)
        assert_close(net(x), fresh(x), 0)


def test_hooks_see_each_layers_own_output(net, x):
    seen = []
    with net.scale.register_forward_hook(lambda _, bottoms, top: seen.append(top)):
        hooked = net(x)
    assert seen[0].min() < 0
    assert_close(hooked, net(x))


def test_a_replaced_layer_is_used(net, x):
    net.fc = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 11)).to(x.device)
    assert net(x)["prob"].shape == (2, 11)
    with refused("layer 'fc' was replaced by a Sequential"):
        net.save("weights")


def test_autocast(net, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        prob = net(x)["prob"]
    prob[0, 0].backward()
    assert_close(prob.float(), net(x)["prob"], 0.03)


def test_function_transforms(net, x):
    gradient = torch.func.grad(lambda x: net(x)["prob"][0, 0])(x)
    net(x.requires_grad_())["prob"][0, 0].backward()
    assert_close(gradient, x.grad)


def test_compile_makes_one_graph(net, x):
    net.cpu()
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x.cpu()), net(x.cpu()))


def test_export_with_a_dynamic_batch(net, x):
    net.cpu()
    shapes = torch.export.ShapesCollection()
    shapes[x := x.cpu()] = {0: torch.export.Dim("batch")}
    exported = torch.export.export(net, (x,), dynamic_shapes=shapes).module()
    larger = torch.randn(5, 3, 9, 8)
    assert_close(exported(larger), net(larger))


def test_frozen_copy_has_no_batch_norm_left(net, x):
    frozen = net.freeze()
    kinds = {module.spec.type for module in frozen.children()}
    assert kinds.isdisjoint({"BatchNorm", "Scale"})
    for _ in range(5):  # on a GPU, the later calls are replays
        x = torch.randn_like(x)
        assert_close(frozen.train()(x), net(x))
    assert not frozen(x)["prob"].requires_grad


def test_using_the_library_leaves_the_process_alone():
    Path("net.prototxt").write_text(PROTOTXT)
    assert load("net.prototxt").output_names == ["prob"]
    script = """if True:
        import sys, caffe_on_torch.proto.definitions, caffe_on_torch.proto.snapshots
        assert "torch" not in sys.modules
        import torch, caffe_on_torch as cot
        settings = lambda: (torch.get_num_threads(), torch.backends.cudnn.allow_tf32,
                            torch.is_grad_enabled(), torch.get_default_dtype())
        before = settings()
        open("solver.prototxt", "w").write('net: "net.prototxt" lr_policy: "fixed"')
        cot.Solver.from_file("solver.prototxt").step(2)
        assert settings() == before and "torch._dynamo" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["conv/1", "scale"])
def test_frozen_copy_keeps_hooks_where_they_were(name, net, x):
    getattr(net, name).register_forward_hook(lambda _, bottoms, top: top.abs())
    assert_close(net.freeze()(x), net(x))


def test_net_frozen_in_inference_mode_still_sees_new_weights(net, x):
    with torch.inference_mode():
        frozen = net.freeze()
        frozen(x)
    getattr(net, "conv/1").weight.data.neg_()
    frozen.load_state_dict(net.freeze().state_dict())
    assert_close(frozen(x), net(x))


@pytest.mark.filterwarnings("ignore")
def test_tracing(net, x):
    assert_close(torch.jit.trace(net, x, strict=False)(-x), net(-x))


def test_pruned_weights_are_saved_pruned(net):
    prune.l1_unstructured(net.fc, "weight", 0.5)
    net.save("weights")
    assert read_weights("weights")["fc"][0].count_nonzero() == 6


@pytest.mark.parametrize("given", [None, {"data": 1}, "cat.jpg"])
def test_input_that_is_no_array_is_named(given, net):
    with refused(f"an input is a {type(given).__name__}"):
        net(given)


def test_empty_batch_leaves_the_statistics_alone(net, x):
    before = net.norm.total_weight.clone()
    assert net.norm.train()(x.new_zeros(0, 4, 2, 2)).shape == (0, 4, 2, 2)
    assert net.norm.total_weight == before


def test_parameters_never_share_a_gradient_buffer():
    whole = "parameter_param { shape { dim: 6 } }"
    prototxt = layer("Parameter", "", "a", whole) + layer("Parameter", "", "b", whole)
    for name in "ab":
        prototxt += layer("Reshape", name, name * 2, "reshape_param { shape { dim: [2, 3] } }")
    net = build(prototxt + layer("Eltwise", "aa bb", "y"))
    for _ in range(2):
        (net()["y"] * torch.ones(2, 3)).sum().backward()
    assert net.a.weight.grad.tolist() == net.b.weight.grad.tolist() == [2] * 6
