import caffe
from jobs import text_file
from jobs.nets import named_blobs, weights


def shapes(path, phase, stages):
    net = caffe.Net(path, getattr(caffe, phase), stages=stages)
    return {
        "layers": list(net._layer_names),
        "blobs": {name: list(blob.shape) for name, blob in named_blobs(net)},
        "weights": [[list(blob.shape) for blob in layer.blobs] for layer in net.layers],
    }


def trained(solver, steps, start):
    """The weights after some steps from a .caffemodel or a .solverstate."""
    solver = caffe.get_solver(text_file(solver))
    (solver.restore if start.endswith(".solverstate") else solver.net.copy_from)(start)
    solver.step(steps)
    return weights(solver.net)
