import caffe
from jobs.nets import build, weights


def gradients(prototxt, path, inputs, seed):
    """One training pass from a weight file: every blob, and every parameter's diff."""
    net = build(prototxt, "TRAIN")
    net.copy_from(path)
    caffe.set_random_seed(seed)
    net.forward(**inputs)
    net.backward()
    blobs = {name: blob.data.copy() for name, blob in net.blobs.items()}
    return {"blobs": blobs, "diffs": weights(net, "diff")}
