"""Scripts that use `caffe.Net`. Each runs under real pycaffe and under ours."""

import numpy as np
from packing import seeded

import caffe
from caffe import layers as L
from caffe import params as P
from jobs import read, text_file

XAVIER = {"weight_filler": {"type": "xavier"}, "bias_filler": {"type": "uniform", "min": -0.2}}


def convolution(bottom, count, size=3, **options):
    return L.Convolution(bottom, num_output=count, kernel_size=size, **dict(XAVIER, **options))


def body(n):
    """An in-place chain, two branches, a Flatten, and two InnerProducts."""
    n.conv = convolution(n.data, 4, bias_term=False)
    n.bn = L.BatchNorm(n.conv, in_place=True)
    n.scale = L.Scale(n.bn, in_place=True, bias_term=True)
    n.relu = L.ReLU(n.scale, in_place=True)
    n.left = convolution(n.relu, 3, 1)
    n.left_relu = L.ReLU(n.left, in_place=True, negative_slope=0.1)
    n.right = convolution(n.relu, 2, pad=1, param=[{"lr_mult": 0}, {"lr_mult": 2}])
    n.squash = L.TanH(n.right, in_place=True)
    n.both = L.Concat(n.left_relu, n.squash)
    n.pool = L.Pooling(n.both, pool=P.Pooling.AVE, global_pooling=True)
    n.flat = L.Flatten(n.pool)
    n.hidden = L.InnerProduct(n.flat, num_output=6, **XAVIER)
    n.score = L.InnerProduct(n.hidden, num_output=3, **XAVIER)


def deploy(force_backward=False):
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [2, 3, 8, 7]})
    body(n)
    n.prob = L.Softmax(n.score)
    return text_file("force_backward: true\n" * force_backward + str(n.to_proto()))


def make(path, seed=1):
    caffe.set_random_seed(seed)
    net = caffe.Net(path, caffe.TEST)
    for blob, value in zip(net.params.get("bn", []), (0.1, 0.7, 2)):
        blob.data[...] = value
    return net


def state(net, diffs=True):
    def of(blob):
        return [blob.data.copy(), blob.diff.copy()] if diffs else blob.data.copy()

    blobs = {name: of(blob) for name, blob in net.blobs.items()}
    return [blobs, {name: [of(blob) for blob in blobs] for name, blobs in net.params.items()}]


def copied(arrays):
    return {name: arrays[name].copy() for name in sorted(arrays)}


DATA = seeded((2, 3, 8, 7), 0)


def tables():
    net = make(deploy())
    indices = range(len(net.layers))
    blob = net.blobs["flat"]
    return {
        "names": [list(net._layer_names), list(net._blob_names), list(net.layer_dict)],
        "ends": [net.inputs, net.outputs, list(net._inputs), list(net._outputs)],
        "types": [layer.type for layer in net.layers],
        "wiring": [dict(net.top_names), dict(net.bottom_names)],
        "ids": [[list(net._top_ids(i)), list(net._bottom_ids(i))] for i in indices],
        "weights": [dict(net.blob_loss_weights), list(net._blob_loss_weights)],
        "shapes": [list(blob.shape) for blob in net._blobs],
        "counts": [[blob.count for blob in layer.blobs] for layer in net.layers],
        "legacy": [blob.num, blob.channels, blob.height, blob.width, str(blob.data.dtype)],
        "before any pass": state(net),
    }


def every_blob():
    net = make(deploy())
    outputs = copied(net.forward(["conv"], data=DATA))
    return [outputs, copied(net.backward(prob=DATA[:, :, 0, 0])), state(net)]


def repeated_backward():
    net = make(deploy(True))
    net.forward(data=DATA)
    seen = [copied(net.backward(["pool"], prob=DATA[:, :, 0, 0])), state(net)]
    net.backward()
    # Caffe's in-place Scale destroys its copy of the bottom in the first backward pass.
    del net.params["scale"]
    seen.append(state(net))
    net.clear_param_diffs()
    net.params["left"][0].diff[0] = 5
    net.blobs["both"].diff[:, 1] = 1
    seen += [copied(net.backward(start="both", end="bn")), state(net)]
    return seen


def gradient_ascent():
    net = make(deploy(True))
    source, target = net.blobs["data"], net.blobs["left"]
    source.reshape(1, 3, 9, 9)
    source.data[0] = seeded((3, 9, 9), 3)
    for _ in range(4):
        net.forward(end="left_relu")
        target.diff[:] = target.data
        net.backward(start="left_relu")
        source.data[:] += 0.1 * source.diff[0] / np.abs(source.diff).mean()
    return [source.data, copied(net.forward(start="conv", end="pool"))]


def backward_with_no_forward():
    net = make(deploy(True))
    net.blobs["conv"].diff[0, 1, 2, 3] = 1
    return copied(net.backward(start="conv"))


def editing_between_layers():
    net = make(deploy())
    seen = [copied(net.forward(data=DATA, end="bn")), copied(net.forward(start="scale"))]
    net.blobs["conv"].data[:, 2] = 3  # the branches of its Split show this too
    seen += [copied(net.forward(start="left")), state(net, False)]
    net.blobs["flat"].data[0] = -1  # and this is also `pool`
    return [*seen, net._forward(len(net.layers) - 3, len(net.layers) - 1), state(net, False)]


def editing_weights_after_a_pass():
    net = make(deploy())
    seen = [copied(net.forward(data=DATA))]
    for name, index in (("conv", 0), ("bn", 1), ("scale", 1), ("score", 0)):
        net.params[name][index].data.flat[1] += 0.5
        seen.append(copied(net.forward()))
    return seen


def changing_weights_that_were_at_rest():
    """Each way of changing weights, after enough passes for any cache to fill."""
    path = deploy()
    for seed in (1, 2):
        make(path, seed).save(str(seed))
    seen = []

    def run(net):
        for shape in ((2, 3, 8, 7), (2, 3, 8, 7), (1, 3, 5, 9)):
            net.blobs["data"].reshape(*shape)
            net.forward(data=seeded(shape, 0))
            seen.append([net.blobs[name].data.copy() for name in ("left", "prob")])
        return net

    run(run(caffe.Net(path, "1", caffe.TEST))).save("unchanged")
    for name in ("conv", "bn", "scale", "left", "score"):
        net = run(caffe.Net(path, "1", caffe.TEST))
        held = net.params[name][0].data
        run(net)
        held += 0.1
        run(net)
    net, source = run(caffe.Net(path, "1", caffe.TEST)), caffe.Net(path, "1", caffe.TEST)
    net.copy_from("2")
    run(net).share_with(source)
    run(net)
    source.copy_from("2")
    run(net)
    return [seen, read("unchanged") == read("1")]


def holding_views():
    net = make(deploy(True))
    data, weights = net.blobs["data"].data, net.params["conv"][0].data
    held = [net.blobs["conv"].data, net.blobs["left"].diff, net.params["left"][0].diff]
    held.append(net.forward()["prob"])
    seen = []
    for step in range(3):
        data[...] = DATA + step
        weights *= 0.9
        net.forward()
        net.backward(prob=DATA[:, :, 0, 0])
        seen.append([view.copy() for view in held])
    return seen


def tops_do_not_follow_later_edits():
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [2, 4]})
    n.kept = L.Dropout(n.data)
    n.first, n.second = L.Slice(n.kept, ntop=2, axis=0)
    net = make(text_file(str(n.to_proto())))
    net.blobs["data"].data[...] = seeded((2, 4), 0)
    net._forward(0, 2)
    net.blobs["data"].data[...] = 0
    return state(net, False)


def reshaping():
    net = make(deploy())
    data = net.blobs["data"]
    seen = []
    for shape in ((1, 3, 5, 5), (3, 3, 9, 12), (2, 3, 4, 6), (2, 3, 8, 7)):
        data.reshape(*shape)
        seen.append(data.data.copy())
        net.reshape()
        seen.append([list(blob.shape) for blob in net.blobs.values()])
        seen.append(copied(net.forward(["left"], data=seeded(shape, 1))))
    return seen


def shrinking_before_a_partial_pass():
    """The aliases after `end` keep their larger shapes, and looking at them must harm nothing."""
    net = make(deploy())
    net.blobs["data"].reshape(1, 3, 5, 5)
    net.forward(data=seeded((1, 3, 5, 5), 0), end="relu")
    shapes = [blob.data.shape for blob in reversed(net.blobs.values())]
    return [shapes, net.blobs["conv"].data]


def surgery():
    """InnerProduct becomes Convolution, and then slides over a larger image."""
    nets = []
    for size in (6, 9):
        n = caffe.NetSpec()
        n.data = L.Input(shape={"dim": [1, 2, size, size]})
        n.conv = convolution(n.data, 3)
        if size == 6:
            n.fc = L.InnerProduct(n.conv, num_output=5, **XAVIER)
        else:
            n.fc_conv = convolution(n.conv, 5, 4)
        nets.append(text_file(str(n.to_proto())))
    dense = make(nets[0])
    dense.save("dense.caffemodel")
    sliding = caffe.Net(nets[1], "dense.caffemodel", caffe.TEST)
    sliding.params["fc_conv"][0].data.flat = dense.params["fc"][0].data.flat
    sliding.params["fc_conv"][1].data[...] = dense.params["fc"][1].data
    sliding.save("sliding.caffemodel")
    image = seeded((1, 2, 9, 9), 2)
    outputs = [dense.forward(data=image[..., :6, :6]), sliding.forward(data=image)]
    return [outputs, read("sliding.caffemodel")]


def sharing_and_files():
    path = deploy(True)
    first, second, third, fourth = (make(path, seed) for seed in range(4))
    second.share_with(first)
    first.params["conv"][0].data[...] *= 2
    second.params["score"][1].data[...] = 1
    second.forward(data=DATA)
    second.backward(prob=DATA[:, :, 0, 0])
    first.save("shared.caffemodel")
    first.save_hdf5("shared.hdf5")
    third.copy_from("shared.caffemodel")
    fourth.load_hdf5("shared.hdf5")
    return [read("shared.hdf5")[:4], *(state(net)[1] for net in (first, second, third, fourth))]


def all_batches():
    net = make(deploy(True))
    data, diff = seeded((5, 3, 8, 7), 0), seeded((5, 3), 1)
    outputs, diffs = net.forward_backward_all(["flat"], ["score"], data=data, prob=diff)
    batches = list(net._batch({"data": data}))
    return [copied(net.forward_all(["flat"], data=data)), copied(outputs), copied(diffs), batches]


def callbacks():
    net = make(deploy(True))
    calls = []
    for kind in ("before_forward", "after_forward", "before_backward", "after_backward"):
        getattr(net, kind)(lambda index, kind=kind: calls.append([kind, index]))

    def tamper(index):
        if net._layer_names[index] == "bn":
            net.blobs["conv"].data[...] *= -1

    net.after_forward(tamper)
    outputs = copied(net.forward(data=DATA))
    net._backward(len(net.layers) - 1, len(net.layers) - 3)
    return [calls, outputs]


def stages_and_memory_data():
    n = caffe.NetSpec()
    n.data, n.label = L.MemoryData(batch_size=2, channels=3, height=8, width=7, ntop=2)
    n.score = L.InnerProduct(n.data, num_output=3, **XAVIER)
    n.loss = L.SoftmaxWithLoss(n.score, n.label, include={"stage": "judge", "min_level": 2})
    n.other = L.AbsVal(n.score, exclude={"stage": "judge"})
    caffe.set_random_seed(1)
    net = caffe.Net(text_file(str(n.to_proto())), caffe.TRAIN, level=2, stages=["judge"])
    net.set_input_arrays(seeded((4, 3, 8, 7), 0), np.array([0, 2, 1, 1], np.float32))
    seen = [net._forward(0, 2)]
    net.blobs["loss"].diff[...] = 3  # rescales the loss and its gradient
    seen.append(net._forward(0, 2))
    net.backward()
    return [*seen, dict(net.blob_loss_weights), state(net)]


def pyramid(folder):
    """MTCNN's first stage, at each scale of an image."""
    net = caffe.Net(folder + "/det1.prototxt", folder + "/det1.caffemodel", caffe.TEST)
    seen = []
    for height, width in ((96, 131), (68, 93), (48, 66), (24, 33), (12, 12), (96, 131)):
        net.blobs["data"].reshape(1, 3, width, height)
        net.blobs["data"].data[...] = seeded((3, width, height), height)
        seen.append(copied(net.forward()))
    return seen


def python(bottoms, name, param_str="", **options):
    return L.Python(*bottoms, module="jobs.user_layers", layer=name, param_str=param_str, **options)


def python_layers_net():
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [6, 3, 2, 2]})
    n.gain = python([n.data], "Gain", "0.5")
    n.again = python([n.gain], "Gain", "-2", in_place=True)
    n.score = L.InnerProduct(n.again, num_output=3, **XAVIER)
    n.kept = python([n.score], "Positives")
    n.loss = python([n.kept], "Cubes", loss_weight=0.5)
    return "force_backward: true\n" + str(n.to_proto())


def python_layers():
    net = make(text_file(python_layers_net()))
    net.params["score"][1].data[...] = 0
    net.save("python.caffemodel")
    passes = []
    for seed in range(3):
        net.forward(data=seeded((6, 3, 2, 2), seed))
        net.backward()
        passes.append(state(net))
    types = [layer.type for layer in net.layers]
    return {"types": types, "passes": passes, "file": read("python.caffemodel")}


def process_state():
    timer = caffe.Timer()
    seen = [timer.ms, caffe.solver_count(), caffe.solver_rank(), caffe.has_nccl()]
    timer.start()
    make(deploy())
    timer.stop()
    caffe.set_solver_count(3)
    caffe.set_solver_rank(2)
    caffe.set_multiprocess(True)
    seen += [timer.ms > 0, timer.ms == timer.ms, caffe.solver_count(), caffe.solver_rank()]
    return [*seen, caffe.TRAIN, caffe.TEST, caffe.__version__]


def public_names():
    import inspect

    import caffe.coord_map

    def of(owner):
        names = (name for name in dir(owner) if not name.startswith("_"))
        return [name for name in names if not inspect.ismodule(getattr(owner, name))]

    owners = {
        "caffe": caffe, "io": caffe.io, "Transformer": caffe.io.Transformer, "Net": caffe.Net,
        "Blob": caffe._caffe.Blob, "Solver": caffe.AdamSolver, "Layer": caffe.Layer,
        "Classifier": caffe.Classifier, "Detector": caffe.Detector, "Timer": caffe.Timer,
        "pb2": caffe.proto.caffe_pb2, "coord_map": caffe.coord_map,
    }  # fmt: skip
    names = {key: of(owner) for key, owner in owners.items()}
    return [names, list(caffe.layer_type_list())]


def _one_convolution():
    n = caffe.NetSpec()
    n.x = L.Input(shape={"dim": [1, 2, 3, 3]})
    n.y = L.Convolution(n.x, num_output=2, kernel_size=2, weight_filler={"value": 1})
    net = caffe.Net(text_file("force_backward: true\n" + str(n.to_proto())), caffe.TEST)
    net.blobs["x"].data[...] = seeded((1, 2, 3, 3), 0)
    return net


def assigning_a_weight_blob():
    net, donor = _one_convolution(), _one_convolution()
    donor.params["y"][0].data[...] = seeded((2, 2, 2, 2), 1)
    net.params["y"][0] = donor.params["y"][0]
    return net.forward()["y"].copy()


def editing_weights_before_backward():
    net, seen = _one_convolution(), []
    net.forward()
    for seed in (1, 2):
        net.params["y"][0].data[...] = seeded((2, 2, 2, 2), seed)
        seen.append(net.backward(y=seeded((1, 2, 2, 2), 3))["x"].copy())
    return seen
