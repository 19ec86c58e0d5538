"""Python layers outside pycaffe, and their failures. test_scripts.py has them inside."""

import copy
import os
import pickle
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch

from caffe_on_torch import read_weights
from tests.compare import assert_close
from tests.helpers import build, cot, layer, linear, refused
from tests.parity import input_layer
from tests.real_caffe import TESTS

INPUT = "force_backward: true\n" + input_layer({"x": (2, 3, 2, 2)})


def python(name, param_str="", module="jobs.user_layers", top="y"):
    options = f'module: "{module}" layer: "{name}" param_str: "{param_str}"'
    return layer("Python", "x", top, f"python_param {{ {options} }}")


def test_python_layers_match_caffe_in_every_way_of_running(assert_net_matches_caffe):
    prototxt = input_layer({"x": (2, 3, 2, 2)}) + python("Gain", "1") + linear("y", "z")
    assert_net_matches_caffe(prototxt, {"x": (4, 3, 2, 2)}, repeats=2)


def train(solver, device):
    gpu = ["-gpu", "0"] if device.type == "cuda" else []
    environment = os.environ | {"PYTHONPATH": str(TESTS / "reference")}
    return cot("train", "-solver", solver, *gpu, env=environment)


def test_cot_train_with_python_layers_gives_pycaffes_weights(caffe, scripts, device):
    expected = caffe("solver_scripts.python_training")[-1][1]
    module = scripts("solver_scripts")
    done = train(
        module.solver_file(module.python_net(), base_lr=0.01, iter_size=2, max_iter=8), device
    )
    assert done.returncode == 0, done.stderr
    weights = {name: [data for data, _ in blobs] for name, blobs in expected.items()}
    assert_close(read_weights("snap_iter_8.caffemodel"), weights, 1e-4)


def test_cot_train_shows_the_users_traceback(device):
    Path("net.prototxt").write_text(INPUT + python("Failing", "forward"))
    Path("solver.prototxt").write_text('net: "net.prototxt" lr_policy: "fixed" max_iter: 1')
    done = train("solver.prototxt", device)
    assert done.returncode == 1
    for phrase in ("user_layers.py", "ZeroDivisionError: in forward", "layer 'y' (Python)"):
        assert phrase in done.stderr


@pytest.mark.parametrize("method", ["setup", "forward", "backward"])
def test_the_users_exception_comes_through(method, device):
    with pytest.raises(ZeroDivisionError, match=f"(?s)in {method}.*layer 'y'") as raised:
        net = build(INPUT + python("Failing", method)).to(device)
        net(torch.ones(2, 3, 2, 2, device=device, requires_grad=True))["y"].backward()
    assert traceback.extract_tb(raised.tb)[-1].name == "visit"


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (python("Gain", module="no_such.module"), "PYTHONPATH"),
        (python("Gain", module=""), "must name a `module`"),
        (python("Gian"), "Did you mean 'Gain'"),
        (python("Path", module="pathlib"), "derived from caffe.Layer"),
    ],
)
def test_a_wrong_class_is_named(text, phrase):
    with refused("layer 'y'", phrase):
        build(INPUT + text)


def test_a_module_that_lacks_its_own_import_says_so(monkeypatch, tmp_path):
    Path("needy.py").write_text("import something_absent")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="something_absent"):
        build(INPUT + python("Any", module="needy"))


def test_a_net_with_a_python_layer_is_an_ordinary_module(device):
    net = build(INPUT + python("Gain", "2")).to(device)
    x = torch.ones(1, 3, 2, 2, device=device)
    net(x)
    others = [copy.deepcopy(net), pickle.loads(pickle.dumps(net)), net.freeze()]
    torch.nn.init.constant_(net.y.blob0, 5)
    assert [other(x)["y"].mean().item() for other in (net, *others)] == [5, 2, 2, 2]
    assert list(net.state_dict()) == ["y.blob0", "y.blob1"]
    assert net.double()(x)["y"].dtype == torch.float64
    assert [net.y.instance.phase, net.eval().y.instance.phase] == [0, 1]
    with refused("only in the setup"):
        net.y.instance.blobs.add_blob(1)


def test_backward_through_an_earlier_pass_is_refused():
    net = build(INPUT + python("Gain", "2"))
    first, _ = (net(np.ones((1, 3, 2, 2)))["y"] for _ in range(2))
    with refused("layer 'y'", "remembers only its last pass"):
        first.sum().backward()
