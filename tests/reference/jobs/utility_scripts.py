"""Scripts that use NetSpec, coord_map and caffe.io. Each runs under real pycaffe and under ours."""

import functools

import numpy as np
from packing import seeded

import caffe
from caffe import coord_map, io
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from jobs import text_file
from jobs.net_scripts import XAVIER, copied, deploy, make


def as_on_master():
    """Master pins the mode that was scikit-image's default when Caffe 1.0 came out."""
    if "resize" in vars(io):
        io.resize = functools.partial(io.resize, mode="constant")


def net_spec():
    n = caffe.NetSpec()
    shapes = [{"dim": [1, 2, 8, 8]}, {"dim": [1]}]
    n.data, n["label"] = L.DummyData(shape=shapes, ntop=2, transform_param={"mean_value": 3})
    unnamed = L.Convolution(n.data, kernel_size=[3, 5], num_output=2, param={"lr_mult": 2}, pad=2)
    n.relu = L.ReLU(unnamed, in_place=True)
    n.quiet = L.Silence(n.label, ntop=0)
    inner = L.ReLU(L.Sigmoid(n.relu), in_place=True)
    n.pool = L.Pooling(inner, pool=P.Pooling.AVE, name="other", include={"phase": caffe.TEST})
    n.up = L.Deconvolution(n.pool, convolution_param={"stride": 4, "weight_filler": {}})
    first, second = L.Slice(n.up, ntop=2)
    n.sum = L.Eltwise(second, first, coeff=[1, -1], loss_weight=2, propagate_down=[True, False])
    n.source = L.Data(source="db", backend=P.Data.LMDB, phase=caffe.TRAIN)
    n.unknown = L.Unknown(n.sum, L.Silence(n.source, ntop=0).inputs[0])
    nets = [n.to_proto(), caffe.to_proto(first, n.source), n.relu.to_proto()]
    return [list(n.tops), [net.SerializeToString() for net in nets]]


def coordinates():
    """An FCN with a skip connection."""
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [1, 1, 20, 20]})
    n.conv = L.ReLU(L.Convolution(n.data, kernel_size=3, pad=[20, 24], dilation=2))
    n.pool1 = L.Pooling(n.conv, kernel_size=2, stride=2)
    n.pool2 = L.Pooling(n.pool1, kernel_size=2, stride=2)
    n.score = L.Convolution(n.pool2, kernel_size=3)
    up = {"kernel_size": 4, "stride": 2}
    n.up2 = L.Deconvolution(n.score, convolution_param=up)
    n.skip = coord_map.crop(L.Convolution(n.pool1, kernel_size=1), n.up2)
    n.up1 = L.Deconvolution(L.Eltwise(n.up2, n.skip), convolution_param=up)
    n.out = coord_map.crop(n.up1, n.data)
    pairs = [(n.score, n.data), (n.data, n.pool1), (n.out, n.data), (n.skip, n.pool2)]
    maps = [coord_map.coord_map_from_to(*pair) for pair in pairs]
    maps += [coord_map.compose(maps[0], maps[1]), coord_map.inverse(maps[0])]
    maps += [coord_map.coord_map(n.up2.fn), coord_map.conv_params(n.score.fn)]
    return [n.to_proto().SerializeToString(), maps, coord_map.crop_params(n.out.fn)]


def messages():
    array, pixels = seeded((2, 3, 4), 0), np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    blob = io.array_to_blobproto(array, -array)
    old = caffe_pb2.BlobProto(num=1, channels=1, height=1, width=2, data=[1, 2])
    data = [io.array_to_datum(array), io.array_to_datum(pixels.transpose(2, 0, 1), 0)]
    vector = io.arraylist_to_blobprotovector_str([array, np.array(3.0)])
    arrays = [io.blobproto_to_array(blob), io.blobproto_to_array(blob, True)]
    arrays += [io.blobproto_to_array(old), *map(io.datum_to_array, data)]
    arrays += io.blobprotovector_str_to_arraylist(vector)
    encoded = [message.SerializeToString() for message in (blob, *data)]
    phases = [caffe_pb2.Phase.Name(1), caffe_pb2.Phase.Value("TRAIN")]
    return [arrays, [str(array.dtype) for array in arrays], encoded, vector, phases]


def save_image(channels):
    from PIL import Image

    pixels = seeded((13, 17, channels), channels, 0, 255).astype(np.uint8)
    name = "image" + str(channels) + ".png"
    Image.fromarray(pixels.squeeze()).save(name)
    return name


def images():
    as_on_master()
    loaded = [io.load_image(save_image(n), color) for n in (1, 3, 4) for color in (True, False)]
    sources = [loaded[1], loaded[2] * 255 - 100, seeded((5, 6, 2), 0), np.full((2, 2, 3), 7)]
    resized = [io.resize_image(image, size) for image in sources for size in ((6, 5), (20, 19))]
    kinds = [str(image.dtype) for image in loaded + resized]
    return [loaded, resized, kinds, io.oversample(loaded[2::2], (4, 6))]


def classifying():
    as_on_master()
    net = make(deploy())
    transformer = io.Transformer({"data": net.blobs["data"].data.shape})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_raw_scale("data", 255)
    transformer.set_channel_swap("data", (1, 2, 0))
    transformer.set_input_scale("data", 0.02)
    seen = []
    for mean in (np.array([104.0, 117, 123]), seeded((3, 8, 7), 0, 0, 255)):
        transformer.set_mean("data", mean)
        image = io.load_image(save_image(3))
        net.blobs["data"].data[...] = transformer.preprocess("data", image)
        seen += [copied(net.forward()), transformer.deprocess("data", net.blobs["data"].data[:1])]
    return seen


PREPARATION = {"mean": np.array([9.0, 5, 1]), "raw_scale": 20, "channel_swap": (2, 1, 0)}


def classifier():
    as_on_master()
    path = deploy()
    make(path).save("weights.caffemodel")
    net = caffe.Classifier(path, "weights.caffemodel", (11, 10), input_scale=0.5, **PREPARATION)
    inputs = [io.load_image(save_image(channels)) for channels in (1, 3, 4)]
    try:
        averaged = net.predict(inputs)
    except TypeError:  # Caffe 1.0 on Python 3
        crops = io.oversample([io.resize_image(x, (11, 10)) for x in inputs], net.crop_dims)
        batch = np.array([net.transformer.preprocess("data", crop) for crop in crops])
        averaged = net.forward_all(data=batch)["prob"].reshape(3, 10, -1).mean(1)
    return [net.predict(inputs, oversample=False), averaged]


class OldArray(np.ndarray):
    """Takes floats as slice bounds, as NumPy did when Detector was written."""

    def _whole(self, key):
        if isinstance(key, tuple) and all(isinstance(part, slice) and part.stop for part in key):
            return tuple(slice(int(part.start), int(part.stop)) for part in key)
        return key

    def __getitem__(self, key):
        return np.asarray(self)[self._whole(key)]

    def __setitem__(self, key, value):
        np.asarray(self)[self._whole(key)] = value


def detector():
    as_on_master()
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [2, 3, 10, 10]})
    n.score = L.Convolution(n.data, num_output=3, kernel_size=10, **XAVIER)
    path, name = text_file(str(n.to_proto())), save_image(3)
    make(path).save("weights.caffemodel")
    net = caffe.Detector(path, "weights.caffemodel", **PREPARATION)
    windows = np.array([[3, 4, 8, 12], [0, 1, 5, 12], [6, 9, 12, 16], [0, 0, 12, 16], [4, 4, 6, 7]])
    found = [[d[key] for key in sorted(d)] for d in net.detect_windows([(name, windows)])]
    net.configure_crop(2)
    net.crop_mean = net.crop_mean.view(OldArray)
    image = io.load_image(name).view(OldArray)
    return [found, [np.asarray(net.crop(image, window)) for window in windows]]
