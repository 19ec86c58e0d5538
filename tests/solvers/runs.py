"""A run with every kind of state that a snapshot has to carry."""

from pathlib import Path

from tests.helpers import data_layer, layer, linear

CROPS = "crop_size: 4 mirror: true scale: 0.01"


def head(bottom):
    return (
        linear(bottom, "hidden", 6)
        # In TEST too, where it adds to the statistics that both nets share.
        + layer("BatchNorm", "hidden", "hidden", "batch_norm_param { use_global_stats: false }")
        + layer("Dropout", "hidden", "dropped")
        + linear("dropped", "scores", 7)
        + layer("SoftmaxWithLoss", "scores label", "loss")
    )


_ONES = "dummy_data_param { shape { dim: [4, 3] } data_filler { value: 1 } }"
_LSTM = 'recurrent_param { num_output: 2 weight_filler { type: "xavier" } }'
BUSY_NET = (
    data_layer(transform=CROPS)
    + layer("DummyData", "", "cont", _ONES)
    + layer("LSTM", "data cont", "memory", _LSTM)
    + head("memory")
)
BUSY = {
    "max_iter": 12,
    "iter_size": 2,
    "display": 2,
    "average_loss": 20,
    "test_iter": 2,
    "test_interval": 4,
}


def files_of(iteration):
    return [Path(f"snap_iter_{iteration}.{x}").read_bytes() for x in ("caffemodel", "solverstate")]
