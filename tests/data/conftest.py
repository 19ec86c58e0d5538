import pytest

from tests.compare import assert_close
from tests.data.samples import batches
from tests.helpers import build, layer

# Its values show that the layer before it drew as many random numbers as Caffe's.
NOISE = 'dummy_data_param { shape { dim: 2 } data_filler { type: "uniform" } }'


@pytest.fixture
def assert_batches_match_caffe(caffe, device):
    def check(prototxt, phase="TRAIN", tolerance=0):
        prototxt += layer("DummyData", "", "noise", NOISE)
        expected = caffe("nets.batches", prototxt=prototxt, phase=phase, seed=11, count=4)
        net = build(prototxt, phase, seed=11).to(device)
        assert_close(batches(net, 4), expected["batches"], tolerance)

    return check
