import h5py
import leveldb
import numpy as np

from jobs import read, tool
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


def run_tool(arguments):
    """The messages that a tool logs, without their prefixes."""
    status, log = tool(*arguments)
    if status:
        raise RuntimeError(log)
    return [line.split("] ", 1)[1] for line in log.splitlines() if "] " in line]


def written(arguments, path):
    """The file that a tool writes, and its messages."""
    return {"log": run_tool(arguments), "file": read(path)}


def records(arguments, path):
    """Likewise for a LevelDB, as pairs of a key and a value."""
    log = run_tool(arguments)
    pairs = leveldb.LevelDB(path, create_if_missing=False).RangeIter()
    return {"log": log, "records": [[bytes(key), bytes(value)] for key, value in pairs]}
