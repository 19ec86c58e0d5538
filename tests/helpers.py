"""Small things that many tests make."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from caffe_on_torch import CaffeError, NetBuilder
from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.stores import write_lmdb
from tests.parity import one_layer


def layer(kind, bottoms, tops, options="", name=None):
    """A `layer { }` block, named after its first top. Spaces separate bottoms, and tops."""
    wiring = [f'bottom: "{n}"' for n in bottoms.split()] + [f'top: "{n}"' for n in tops.split()]
    if name is None:
        name = (
            tops.split()[0] if tops not in ("", bottoms) else f"{kind.lower()}_{bottoms.split()[0]}"
        )
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wiring)} {options} }}\n'


def linear(bottom, top, outputs=3, options="", **named):
    filler = 'weight_filler { type: "xavier" } bias_filler { type: "uniform" }'
    param = f"inner_product_param {{ num_output: {outputs} {filler} }} {options}"
    return layer("InnerProduct", bottom, top, param, **named)


def conv(bottom, top, outputs=4, geometry="kernel_size: 3", options="", **named):
    filler = 'weight_filler { type: "xavier" }'
    param = f"convolution_param {{ num_output: {outputs} {geometry} {filler} }}"
    return layer("Convolution", bottom, top, f"{param} {options}", **named)


def build(prototxt, phase="TRAIN", **options):
    return NetBuilder.from_text(prototxt).build(phase, **options)


def run_layer(body, bottoms, tops=1, phase="TRAIN", device="cpu"):
    """The tops of one layer with its fillers' weights, and its bottoms, which take gradients."""
    prototxt, inputs = one_layer(body, bottoms, tops)
    tensors = [torch.tensor(array, device=device, requires_grad=True) for array in inputs.values()]
    return list(build(prototxt, phase).to(device)(*tensors).values()), tensors


def refused(*phrases):
    """Like pytest.raises, for a CaffeError whose message has these phrases in this order."""
    return pytest.raises(CaffeError, match="(?s)" + ".*".join(map(re.escape, phrases)))


def images(count, shape=(3, 6, 7), seed=0):
    return np.random.RandomState(seed).randint(256, size=(count, *shape)).astype(np.uint8)


def make_lmdb(path, items, classes=3):
    """A database in which item i has the label i % classes."""
    records = ((b"%08d" % i, encode_datum(item, i % classes)) for i, item in enumerate(items))
    write_lmdb(path, records)


def data_layer(source="db", batch_size=4, transform="", options="", tops="data label"):
    param = f'data_param {{ source: "{source}" backend: LMDB batch_size: {batch_size} }}'
    return layer("Data", "", tops, f"{param} transform_param {{ {transform} }} {options}")


COT = [sys.executable, "-m", "caffe_on_torch.cli"]


def cot(*arguments, **options):
    """Run the command as a real process."""
    return subprocess.run([*COT, *arguments], capture_output=True, text=True, **options)


def messages(log):
    """A log's messages without their prefixes."""
    return [line.split("] ", 1)[1] for line in log.splitlines() if "] " in line]
