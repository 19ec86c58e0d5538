"""What real Caffe says about the files that `cot inspect`, `plot` and `compare` read."""

import os
import subprocess
import sys
import types

import numpy as np
from google.protobuf import descriptor_pb2, text_format

import caffe
from caffe.proto import caffe_pb2
from jobs import read, text_file, tool
from jobs.nets import build, named_blobs, seed_weights


def sizes(prototxt, phase):
    """Each blob's shape, and the number of values in each layer's blobs."""
    net = build(prototxt, phase)
    counts = [sum(blob.count for blob in layer.blobs) for layer in net.layers]
    return {
        "shapes": {name: list(blob.shape) for name, blob in named_blobs(net)},
        "parameters": dict(zip(net._layer_names, counts)),
    }


def as_text(content, message):
    """By the C++ library that Caffe is linked with, and Caffe's own schema."""
    schema = descriptor_pb2.FileDescriptorSet()
    caffe_pb2.DESCRIPTOR.CopyToProto(schema.file.add())
    command = [
        os.path.join(os.path.dirname(sys.executable), "protoc"),
        "--descriptor_set_in=" + text_file(schema.SerializeToString()),
        "--decode=caffe." + message,
        schema.file[0].name,
    ]
    return subprocess.check_output(command, input=content).decode()


def train(arguments, depends_on):
    """The whole log of `caffe train`."""
    status, log = tool("caffe", "train", *arguments)
    if status:
        raise RuntimeError(log)
    return log


def dump(prototxt, script, weights):
    """Save seeded weights, run a script that dumps the net's blobs, and hand back both."""
    net = build(prototxt, "TEST")
    seed_weights(net)
    net.save(weights)
    np.random.seed(0)
    exec(script, {})
    with np.load("dump.npz") as blobs:
        return {"weights": read(weights), "blobs": dict(blobs)}


def labels(layers):
    sys.modules["pydot"] = types.ModuleType("pydot")  # which these functions do not use
    __import__("caffe.draw")
    draw, specs = caffe.draw, [text_format.Parse(x, caffe_pb2.LayerParameter()) for x in layers]
    return {
        "pooling": sorted(draw.get_pooling_types_dict().items()),
        "blob style": draw.BLOB_STYLE,
        "colours": [draw.choose_color_by_layertype(spec.type) for spec in specs],
        "edges": [draw.get_edge_label(spec) for spec in specs],
        "layers": [draw.get_layer_label(x, way) for x in specs for way in ("LR", "TB", "BT", "RL")],
    }
