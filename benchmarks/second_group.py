"""Nets of other kinds than the eight, to show how far the gain carries."""

from functools import partial

import h5py
import numpy as np

from benchmarks import detectors, nets
from benchmarks.generated import Sketch
from benchmarks.inputs import write_inputs
from benchmarks.projects import Project, write_weights
from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.stores import write_lmdb
from caffe_on_torch.proto.text import write_prototxt

_VGG = ["davidgengenbach-vgg-caffe/model/VGG_ILSVRC_16_layers_deploy.prototxt"] * 2
# A 640 x 480 picture's pyramid, for faces of 40 pixels and more.
_PYRAMID = [(int(144 * 0.709**level), int(192 * 0.709**level)) for level in range(8)]


def _vgg16(s, x):
    for outputs, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            x = s.conv(x, outputs, 3)
        x = s.pool(x, 2)
    for _ in range(2):
        x = s.dropout(s.relu(s.dense(x, 4096)))
    return s.dense(x, 1000)


def _fcn_alexnet(s, data):
    x = s.lrn(s.pool(s.conv(data, 96, 11, stride=4, pad=100)))
    x = s.lrn(s.pool(s.conv(x, 256, 5, group=2)))
    x = s.pool(s.conv(s.conv(s.conv(x, 384, 3), 384, 3, group=2), 256, 3, group=2))
    x = s.dropout(s.conv(s.dropout(s.conv(x, 4096, 6, pad=0)), 4096, 1))
    options = {"num_output": 21, "kernel_size": [63], "stride": [32], "bias_term": False}
    options["weight_filler"] = {"type": "bilinear"}
    x = s.conv(x, 21, 1, relu=False)
    x = s.add("Deconvolution", x, convolution_param=options, param=[{"lr_mult": 0}])
    return s.add("Crop", x, data, crop_param={"offset": [18]})


def _proposal_net(s, x):
    for outputs in (10, 16, 32):
        x = s.add("PReLU", s.conv(x, outputs, 3, pad=0, relu=False), in_place=True)
        x = s.pool(x, 2) if outputs == 10 else x
    return s.conv(x, 2, 1, relu=False)


def _language_model(s, words, continues):
    filler = {"weight_filler": {"type": "uniform", "min": -0.08, "max": 0.08}}
    x = s.add("Embed", words, embed_param={"input_dim": 2000, "num_output": 256} | filler)
    x = s.add("LSTM", x, continues, recurrent_param={"num_output": 512} | filler)
    return s.add("InnerProduct", x, inner_product_param={"num_output": 2000, "axis": 2} | filler)


def _perceptron(s, x):
    return s.dense(s.relu(s.dense(s.relu(s.dense(x, 512)), 256)), 10)


def _write_nets(folder, architecture, sources, calls, axis=1, before_loss=lambda s, x: x):
    """`sources` are the data layers. They give the inputs that each of `calls` has, and `label`."""
    deploy, train = Sketch(), Sketch()
    shapes = [{"dim": x.shape} for x in calls[0].values()]
    deploy.net.layer.add(name="data", type="Input", top=calls[0], input_param={"shape": shapes})
    deploy.add("Softmax", architecture(deploy, *calls[0]), softmax_param={"axis": axis})
    for source in sources:
        train.net.layer.add(name=source["top"][0], **source)
    scores = before_loss(train, architecture(train, *calls[0]))
    train.add("SoftmaxWithLoss", scores, "label", softmax_param={"axis": axis})
    write_prototxt(folder / "deploy.prototxt", deploy.net)
    write_prototxt(folder / "net.prototxt", train.net)
    write_inputs(folder, *calls)
    write_weights(folder)


def _lmdb_source(folder, tops, images, **transform):
    records = ((b"%08d" % i, encode_datum(x, i % 2)) for i, x in enumerate(images))
    write_lmdb(folder / tops[0], records)
    options = {"source": tops[0], "backend": "LMDB", "batch_size": 1}
    return {"type": "Data", "top": tops, "data_param": options, "transform_param": transform}


def _hdf5_source(folder, batch, **arrays):
    with h5py.File(folder / "data.h5", "w") as file:
        file.update({name: x.astype(np.float32) for name, x in arrays.items()})
    (folder / "files.txt").write_text("data.h5\n")
    options = {"source": "files.txt", "batch_size": batch}
    return {"type": "HDF5Data", "top": list(arrays), "hdf5_data_param": options}


def _fcn(folder, zoo):
    draw = partial(np.random.default_rng(0).integers, dtype=np.uint8)
    sources = [
        _lmdb_source(folder, ["data"], draw(256, size=(16, 3, 375, 500)), scale=0.004),
        _lmdb_source(folder, ["label"], draw(21, size=(16, 1, 375, 500))),
    ]
    _write_nets(folder, _fcn_alexnet, sources, [{"data": draw(256, size=(1, 3, 375, 500)) / 256}])


def _mtcnn(folder, zoo):
    draw = partial(np.random.default_rng(0).integers, dtype=np.uint8)
    images = [draw(256, size=(3, *size)) for size in _PYRAMID]
    source = _lmdb_source(folder, ["data", "label"], images, scale=0.004)
    calls = [{"data": x[None] / 256} for x in images]
    _write_nets(folder, _proposal_net, [source], calls, before_loss=Sketch.average)


def _lstm(folder, zoo):
    words = np.random.default_rng(0).integers(2000, size=(2001, 16))
    continues = (np.arange(2000)[:, None] % 20 > 0).repeat(16, 1)
    source = _hdf5_source(folder, 20, data=words[:-1], cont=continues, label=words[1:])
    call = {"data": words[:20, :1], "cont": continues[:20, :1]}
    _write_nets(folder, _language_model, [source], [call], axis=2)


def _mlp(folder, zoo):
    rows = np.random.default_rng(0).random((12800, 300))
    source = _hdf5_source(folder, 128, data=rows, label=np.arange(len(rows)) % 10)
    _write_nets(folder, _perceptron, [source], [{"data": rows[:1]}])


def _vgg(folder, zoo):
    nets.write_project(folder, zoo, nets.Case(*_VGG, _vgg16, (3, 224, 224), 2, 32), 2)


PROJECTS = {
    "VGG-16": Project(_vgg, "2"),
    "FCN-AlexNet": Project(_fcn, "1 x 375 x 500"),
    "SSD300": detectors.project(
        "NVIDIA-caffe/models/VGGNet/coco/SSD_300x300/deploy",
        (1, 3, 300, 300),
    ),
    "MTCNN P-Net": Project(_mtcnn, "1, eight sizes in turn"),
    "LSTM": Project(_lstm, "20 steps x 16", unable=frozenset({"OpenCV 4"})),
    "MLP on HDF5": Project(_mlp, "128"),
}
