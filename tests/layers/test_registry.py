import pytest
import torch

from caffe_on_torch import Layer, register_layer
from caffe_on_torch.layers import LAYERS
from caffe_on_torch.layers.fillers import constant
from caffe_on_torch.proto.forks import BVLC_TYPES, FORK_TYPES
from tests.helpers import refused, run_layer
from tests.real_caffe import RECORDINGS, TESTS, Recording
from tools import layer_table


def recorded(key):
    """The layer types in all recorded answers of one reference."""
    entries = (e for path in RECORDINGS.glob("*.npz") for e in Recording(path).entries.values())
    answers = (entry["answer"] for entry in entries if isinstance(entry["answer"], dict))
    return {kind for answer in answers for kind in answer.get(key, [])}


def test_every_type_has_been_compared_with_the_reference_in_the_table():
    # DepthwiseConvolution is compared under Caffe's name for it.
    assert layer_table.BY_CAFFE - recorded("types") == {"DepthwiseConvolution"}
    assert recorded("opencv_types") == layer_table.BY_OPENCV
    tests = "".join(path.read_text() for path in TESTS.glob("forks/test_*.py"))
    assert [name for name in FORK_TYPES if f'"{name}"' not in tests] == []


def test_the_parser_knows_which_types_are_built_in():
    built_in = {
        name for name, kind in LAYERS.items() if kind.__module__.startswith("caffe_on_torch")
    }
    assert built_in == {*BVLC_TYPES, *FORK_TYPES}
    assert len(BVLC_TYPES) == 61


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
