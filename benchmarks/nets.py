"""The benchmark's nets, on made-up data of the right size: the zoo's files, or generated ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import generated
from benchmarks.inputs import write_inputs
from benchmarks.projects import Project, write_weights
from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.stores import write_lmdb
from caffe_on_torch.net.entries import filter_layers
from caffe_on_torch.proto import binary, schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.stored import StoredBlob
from caffe_on_torch.proto.text import write_prototxt


@dataclass(frozen=True)
class Case:
    train: str
    deploy: str
    architecture: Callable
    image: tuple[int, int, int]
    cpu_batch: int
    gpu_batch: int

    @property
    def record(self):
        """ImageNet's records are larger than its crops."""
        return (3, 256, 256) if self.image[1] > 200 else self.image


def _pair(folder, train="train_val", deploy="deploy"):
    return f"{folder}/{train}.prototxt", f"{folder}/{deploy}.prototxt"


def _cifar(kind):
    files = _pair("BVLC-caffe/examples/cifar10", f"cifar10_{kind}_train_test", f"cifar10_{kind}")
    return Case(*files, partial(generated.cifar, full=kind == "full"), (3, 32, 32), 100, 100)


_LENET = _pair("BVLC-caffe/examples/mnist", "lenet_train_test", "lenet")
_CAFFENET = _pair("BVLC-caffe/models/bvlc_reference_caffenet")
_GOOGLENET = _pair("BVLC-caffe/models/bvlc_googlenet")
_SQUEEZENET = _pair("forresti-SqueezeNet/SqueezeNet_v1.1")
_RESNET = ["KaimingHe-deep-residual-networks/prototxt/ResNet-50-deploy.prototxt"] * 2
_MOBILENET = ["shicai-MobileNet-Caffe/mobilenet_deploy.prototxt"] * 2
CASES = {
    "LeNet": Case(*_LENET, generated.lenet, (1, 28, 28), 64, 64),
    "cifar10_quick": _cifar("quick"),
    "cifar10_full": _cifar("full"),
    "CaffeNet": Case(*_CAFFENET, generated.caffenet, (3, 227, 227), 32, 256),
    "GoogLeNet": Case(*_GOOGLENET, generated.googlenet, (3, 224, 224), 8, 32),
    "SqueezeNet": Case(*_SQUEEZENET, generated.squeezenet, (3, 227, 227), 16, 32),
    "ResNet-50": Case(*_RESNET, generated.resnet50, (3, 224, 224), 4, 32),
    "MobileNet": Case(*_MOBILENET, generated.mobilenet, (3, 224, 224), 8, 32),
}


def _definition(zoo: Path | None, path: str, case: Case):
    if zoo is None:
        return NetDefinition.from_message(generated.deploy_net(case.architecture, case.image))
    return NetDefinition.from_file(zoo / path)


def training_net(zoo: Path | None, case: Case):
    """The TRAIN layers. A deploy net gains data, a loss, fillers and batch statistics."""
    definition = _definition(zoo, case.train, case)
    layers = [entry.spec for entry in filter_layers(definition, schema.NetState(phase="TRAIN"))]
    if layers[0].type == "Input":
        transform = {"mean_value": [128], "scale": 0.017}
        if case.record != case.image:
            transform |= {"crop_size": case.image[1], "mirror": True}
        layers[0] = schema.LayerParameter(
            name="data", type="Data", top=["data", "label"], transform_param=transform
        )
        layers[-1] = schema.LayerParameter(
            name="loss", type="SoftmaxWithLoss", bottom=[*layers[-1].bottom, "label"], top=["loss"]
        )
        for layer in layers:
            if layer.type == "BatchNorm":
                layer.batch_norm_param.ClearField("use_global_stats")
            _give_filler(layer)
    layers = [layer for layer in layers if layer.type != "Accuracy"]
    return schema.NetParameter(name=definition.param.name, layer=layers)


def _give_filler(layer) -> None:
    fields = {"Convolution": layer.convolution_param, "InnerProduct": layer.inner_product_param}
    if layer.type in fields and not fields[layer.type].HasField("weight_filler"):
        fields[layer.type].weight_filler.type = "msra"


def write_project(folder: Path, zoo: Path | None, case: Case, batch: int) -> None:
    """Write the files of a `Project`."""
    images = np.random.default_rng(0).integers(256, size=(512, *case.record), dtype=np.uint8)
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

    deploy = _definition(zoo, case.deploy, case).param
    deploy.layer[0].input_param.shape[0].dim[0] = 1
    for layer in deploy.layer:
        _give_filler(layer)
    write_prototxt(folder / "deploy.prototxt", deploy)
    write_inputs(folder, {"data": np.random.default_rng(0).random((1, *case.image))})
    write_weights(folder)


def projects(device: str) -> dict[str, Project]:
    batches = {name: x.gpu_batch if device == "cuda" else x.cpu_batch for name, x in CASES.items()}
    return {
        name: Project(partial(write_project, case=CASES[name], batch=batch), str(batch))
        for name, batch in batches.items()
    }
