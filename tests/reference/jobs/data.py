import h5py
import numpy as np

from jobs.nets import build


def memory_batches(prototxt, data, labels, count):
    net = build(prototxt, "TEST")
    before = [list(blob.shape) for blob in net.blobs.values()]
    data, labels = np.array(data), np.array(labels)
    net.set_input_arrays(data, labels)
    tops = [{k: np.array(top) for k, top in sorted(net.forward().items())} for _ in range(count)]
    return {"types": [layer.type for layer in net.layers], "shapes": before, "batches": tops}


def hdf5_output(prototxt, inputs, path):
    net = build(prototxt, "TEST")
    net.forward(**inputs)
    types = [layer.type for layer in net.layers]
    del net  # closes the file
    with h5py.File(path, "r") as file:
        return {"types": types, "datasets": {name: file[name][...] for name in file}}
