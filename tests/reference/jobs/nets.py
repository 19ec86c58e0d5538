import numpy as np
from packing import seeded, seeded_blob

import caffe
from jobs import read, text_file


def build(prototxt, phase, seed=None, **options):
    if seed is not None:
        caffe.set_random_seed(seed)
    return caffe.Net(text_file(prototxt), getattr(caffe, phase), **options)


def named_blobs(net):
    """(name, blob) pairs. pycaffe's own table breaks on unnamed tops."""
    return [pair for pair in zip(net._blob_names, net._blobs) if pair[0] != "(automatic)"]


def seed_weights(net):
    for index, layer in enumerate(net.layers):
        for position, blob in enumerate(layer.blobs):
            blob.data[...] = seeded_blob(layer.type, index, position, blob.data.shape)


def weights(net, field="data"):
    return [[getattr(blob, field).copy() for blob in layer.blobs] for layer in net.layers]


def passes(prototxt, phase, inputs, backward, seed, repeats):
    """Forward and backward from seeded weights, and from seeded diffs where no loss is."""
    net = build(prototxt, phase, seed)
    seed_weights(net)
    blobs = dict(named_blobs(net))
    outputs = [list(net._blob_names)[index] for index in net._outputs]
    for _ in range(repeats):
        for name, array in inputs.items():
            blobs[name].reshape(*array.shape)
            blobs[name].data[...] = array
        loss = net._forward(0, len(net.layers) - 1)
    answer = {
        "types": sorted({layer.type for layer in net.layers}),
        "loss": loss,
        "outputs": {name: blobs[name].data.copy() for name in outputs},
        "weights": weights(net),
    }
    if backward:
        for index, name in enumerate(outputs if backward == "seeded" else []):
            if not net._blob_loss_weights[net._outputs[index]]:
                blobs[name].diff[...] = seeded(blobs[name].data.shape, 500 + index)
        net._backward(len(net.layers) - 1, 0)
        answer["input_diffs"] = {name: blobs[name].diff.copy() for name in inputs}
        answer["weight_diffs"] = weights(net, "diff")
    return answer


def structure(prototxt, phase="TEST", level=0, stages=()):
    net = build(prototxt, phase, level=level, stages=list(stages))
    return {
        "layers": list(net._layer_names),
        "blobs": {name: list(blob.shape) for name, blob in named_blobs(net)},
        "inputs": net.inputs,
        "outputs": net.outputs,
    }


def filled(prototxt, seed):
    """The weights that the fillers give."""
    return weights(build(prototxt, "TRAIN", seed))


def saved(prototxt, phase, hdf5=False):
    """The file that Caffe writes for seeded weights."""
    net = build(prototxt, phase)
    seed_weights(net)
    (net.save_hdf5 if hdf5 else net.save)("saved_by_caffe")
    return read("saved_by_caffe")


def loaded(prototxt, path):
    """The weights after loading a file."""
    net = build(prototxt, "TEST")
    net.copy_from(path)
    return weights(net)


def batches(prototxt, phase, seed, count):
    net = build(prototxt, phase, seed)
    tops = [{k: np.array(top) for k, top in sorted(net.forward().items())} for _ in range(count)]
    return {"types": sorted({layer.type for layer in net.layers}), "batches": tops}
