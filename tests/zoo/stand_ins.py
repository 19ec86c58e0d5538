"""Made-up data, of the right shape, at the paths that a real net names."""

from pathlib import Path

import h5py
import numpy as np

from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.writers import new_database
from caffe_on_torch.proto import schema
from tests.data.samples import encoded, picture, write_mean
from tests.helpers import images

# By a word of the database's path. The rest are ImageNet.
RECORDS = {"siamese": (2, 28, 28), "mnist": (1, 28, 28), "cifar": (3, 32, 32)}
IMAGENET = (3, 256, 256)
COUNT = 7  # no batch is a multiple of this, so batches differ


def write_stand_ins(net):
    """For every data layer of a NetParameter, in the working directory."""
    for layer in net.layer:
        if layer.type in WRITERS:
            field, write = WRITERS[layer.type]
            options = getattr(layer, field)
            if _is_new(options.source):
                write(options)
            if (mean := layer.transform_param.mean_file) and _is_new(mean):
                write_mean(_record_shape(options.source), mean)


def _is_new(path):
    assert Path(path).resolve().is_relative_to(Path.cwd()), path
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return not Path(path).exists()


def _record_shape(source):
    return next((shape for word, shape in RECORDS.items() if word in source), IMAGENET)


def _database(options):
    with new_database(options.source, schema.enum_name(options, "backend")) as put:
        for index, image in enumerate(images(COUNT, _record_shape(options.source))):
            put(b"%08d" % index, encode_datum(image, index % 2))


def _pictures():
    for index in range(COUNT):
        Path(f"{index}.png").write_bytes(encoded(picture((60, 80, 3), index)))
        yield index, f"{index}.png"


def _image_list(options):
    Path(options.source).write_text("".join(f"{path} {i}\n" for i, path in _pictures()))


def _window_file(options):
    windows = "2\n1 0.9 5 5 50 40\n0 0.1 20 10 70 55\n"  # an object and some background
    entries = (f"# {i}\n{path}\n3\n60\n80\n{windows}" for i, path in _pictures())
    Path(options.source).write_text("".join(entries))


def _hdf5_list(options):
    with h5py.File(f"{options.source}.h5", "w") as file:
        file["data"] = np.random.RandomState(0).randn(COUNT, 4).astype(np.float32)
        file["label"] = np.arange(COUNT, dtype=np.float32) % 2
    Path(options.source).write_text(f"{options.source}.h5\n")


WRITERS = {
    "Data": ("data_param", _database),
    "ImageData": ("image_data_param", _image_list),
    "WindowData": ("window_data_param", _window_file),
    "HDF5Data": ("hdf5_data_param", _hdf5_list),
}
