"""A pass needs room for its own blobs, not for the last one's too."""

import weakref

import numpy as np
import pytest

import caffe
from caffe_on_torch.net.passes.taping import Taped
from tests.compare import assert_close
from tests.helpers import conv, layer
from tests.parity import input_layer


@pytest.fixture
def net(tmp_path):
    caffe.set_mode_cpu()
    path = tmp_path / "net.prototxt"
    path.write_text(
        input_layer({"x": (1, 3, 8, 8)})
        + layer("Reshape", "x", "same", "reshape_param { shape { dim: [1, 3, 4, 16] } }")
        + conv("same", "a")
        + layer("Power", "a", "a", "power_param { shift: 1 }", name="add")
        + layer("TanH", "a", "y")
    )
    return caffe.Net(path, caffe.TEST)


def test_old_blobs_are_freed_before_the_layers_run(net, monkeypatch):
    net.forward()
    run, alive = Taped.__call__, []
    monkeypatch.setattr(Taped, "__call__", lambda *xs: alive.append(old() is not None) or run(*xs))
    for _ in range(4):
        old = weakref.ref(net._runner.blobs["a"].data)
        assert old() is not None
        net.forward()
    assert alive == [False] * 4


def test_what_a_pass_reads_and_what_the_user_holds_stay(net):
    held = net.blobs["a"].data
    for x in np.random.rand(4, 1, 3, 8, 8):
        net.forward(x=x)
        assert_close(net.blobs["same"].data, x.reshape(1, 3, 4, 16))
        expected = held + 1
        assert_close(net.forward(start="add")["y"], np.tanh(expected))
        assert_close(held, expected)
