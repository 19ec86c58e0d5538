import pytest
import torch

from caffe_on_torch import Layer, register_layer
from caffe_on_torch.layers import LAYERS
from caffe_on_torch.layers.fillers import constant
from tests.helpers import refused, run_layer
from tests.real_caffe import RECORDINGS, Recording

# Real Caffe 1.0 cannot judge these, so their tests use a formula.
NOT_IN_THE_REFERENCE = {"Clip", "Swish"}


def test_every_type_has_been_compared_with_caffe():
    compared = set(NOT_IN_THE_REFERENCE)
    for path in RECORDINGS.glob("*.npz"):
        for entry in Recording(path).entries.values():
            if isinstance(entry["answer"], dict):
                compared.update(entry["answer"].get("types", []))
    # The forks' types, which are one package further down, are not in the reference at all.
    bvlc = {
        name
        for name, kind in LAYERS.items()
        if kind.__module__.rpartition(".")[0] == "caffe_on_torch.layers"
    }
    assert len(bvlc) == 61
    assert not bvlc - compared


@register_layer("TestGain")
class Gain(Layer):
    def setup(self, bottom):
        self.gain = self.add_blob(bottom[1:], constant(3))

    def forward(self, x):
        return x * self.gain


@register_layer("TestMisshapen")
class Misshapen(Layer):
    def forward(self, x):
        return x.sum(0)


def test_a_users_layer_runs():
    (y,), (x,) = run_layer('type: "TestGain"', [(2, 5)])
    assert torch.equal(y, 3 * x)


def test_a_layer_that_misstates_its_shapes_is_caught():
    with refused("forward gave tops of shapes [[5]], but top_shapes says [[2, 5]]"):
        run_layer('type: "TestMisshapen"', [(2, 5)])


def test_a_type_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="already registered"):
        register_layer("ReLU")(Gain)


@pytest.mark.parametrize(
    ("bottoms", "tops", "message"),
    [(2, 1, "number of bottoms is 2, but this type takes 1"), (1, 2, "number of tops is 2")],
)
def test_counts_are_checked(bottoms, tops, message):
    with refused("layer 'tested' (ReLU)", message):
        run_layer('type: "ReLU"', [(2, 5)] * bottoms, tops)
