"""The benchmark's nets: the zoo's own definitions, on made-up data of the right size."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.stores import write_lmdb
from caffe_on_torch.net.entries import filter_layers
from caffe_on_torch.proto import binary, schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.stored import StoredBlob
from caffe_on_torch.proto.text import parse_prototxt, write_prototxt


@dataclass(frozen=True)
class Case:
    train: str
    deploy: str
    record: tuple[int, int, int]
    cpu_batch: int
    gpu_batch: int


def _pair(folder, train, deploy="deploy"):
    return f"{folder}/{train}.prototxt", f"{folder}/{deploy}.prototxt"


_MNIST, _CIFAR = "BVLC-caffe/examples/mnist", "BVLC-caffe/examples/cifar10"
_RESNET = "KaimingHe-deep-residual-networks/prototxt/ResNet-50-deploy.prototxt"
_MOBILENET = "shicai-MobileNet-Caffe/mobilenet_deploy.prototxt"
_TINY, _LARGE = (3, 32, 32), (3, 256, 256)
CASES = {
    "LeNet": Case(*_pair(_MNIST, "lenet_train_test", "lenet"), (1, 28, 28), 64, 64),
    "cifar10_quick": Case(
        *_pair(_CIFAR, "cifar10_quick_train_test", "cifar10_quick"), _TINY, 100, 100
    ),
    "cifar10_full": Case(
        *_pair(_CIFAR, "cifar10_full_train_test", "cifar10_full"), _TINY, 100, 100
    ),
    "CaffeNet": Case(
        *_pair("BVLC-caffe/models/bvlc_reference_caffenet", "train_val"), _LARGE, 32, 256
    ),
    "GoogLeNet": Case(*_pair("BVLC-caffe/models/bvlc_googlenet", "train_val"), _LARGE, 8, 32),
    "SqueezeNet": Case(*_pair("forresti-SqueezeNet/SqueezeNet_v1.1", "train_val"), _LARGE, 16, 32),
    "ResNet-50": Case(_RESNET, _RESNET, _LARGE, 4, 32),
    "MobileNet": Case(_MOBILENET, _MOBILENET, _LARGE, 8, 32),
}

_DATA = """name: "data" type: "Data" top: "data" top: "label"
    transform_param { crop_size: 224 mirror: true mean_value: [104, 117, 123] scale: 0.017 }"""


def training_net(zoo: Path, case: Case):
    """The TRAIN layers. A deploy net gains data, a loss, fillers and batch statistics."""
    definition = NetDefinition.from_file(zoo / case.train)
    layers = [entry.spec for entry in filter_layers(definition, schema.NetState(phase="TRAIN"))]
    if layers[0].type == "Input":
        layers[0] = schema.LayerParameter()
        parse_prototxt(_DATA, layers[0])
        bottoms = [layers[-1].bottom[0], "label"]
        layers[-1] = schema.LayerParameter(
            name="loss", type="SoftmaxWithLoss", bottom=bottoms, top=["loss"]
        )
        for layer in layers:
            if layer.type == "BatchNorm":
                layer.batch_norm_param.ClearField("use_global_stats")
            give_filler(layer)
    layers = [layer for layer in layers if layer.type != "Accuracy"]
    return schema.NetParameter(name=definition.param.name, layer=layers)


def give_filler(layer) -> None:
    field = {"Convolution": "convolution_param", "InnerProduct": "inner_product_param"}.get(
        layer.type
    )
    if field and not getattr(layer, field).HasField("weight_filler"):
        getattr(layer, field).weight_filler.type = "msra"


def write_project(folder: Path, zoo: Path, case: Case, batch: int) -> None:
    """Write net.prototxt, deploy.prototxt, the database and the mean."""
    random = np.random.default_rng(0)
    images = random.integers(256, size=(512, *case.record), dtype=np.uint8)
    write_lmdb(
        folder / "db", ((b"%08d" % i, encode_datum(x, i % 10)) for i, x in enumerate(images))
    )
    mean = np.full((1, *case.record), 127.5, np.float32)
    binary.write_blob(folder / "mean", StoredBlob(mean, legacy=True))

    net = training_net(zoo, case)
    data = net.layer[0]
    data.data_param.MergeFrom(schema.DataParameter(source="db", backend="LMDB", batch_size=batch))
    if data.transform_param.HasField("mean_file"):
        data.transform_param.mean_file = "mean"
    write_prototxt(folder / "net.prototxt", net)

    deploy = NetDefinition.from_file(zoo / case.deploy).param
    deploy.layer[0].input_param.shape[0].dim[0] = 1
    for layer in deploy.layer:
        give_filler(layer)
    write_prototxt(folder / "deploy.prototxt", deploy)
