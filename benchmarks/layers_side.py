"""Times every layer case on one side, and prints JSON: SIDE SECONDS [LABEL..].

Also runs on real Caffe's Python 3.6.
"""

import json
import os
import sys

sys.path.append(os.path.dirname(os.path.abspath(__file__)))
sys.dont_write_bytecode = True
import layers_cases as cases
from timer import median_ms


def real_caffe(item):
    """The layer alone is timed. Weights before it and losses after it make it run backward."""
    import caffe

    if item.kind not in caffe.layer_type_list():
        return None
    text = ""
    for index, bottom in enumerate(item.bottoms):
        kind = "Input" if isinstance(bottom, cases.Labels) else "Parameter"
        text += cases.source(f"x{index}", bottom, kind)
    text += cases.tested(item)
    for top in range(item.tops if item.backward and "Loss" not in item.kind else 0):
        text += cases.block(f"z{top}", "Reduction", [f"y{top}"], [f"z{top}"], "loss_weight: 1")
    with open("layer.prototxt", "w") as file:
        file.write(text)
    net = caffe.Net("layer.prototxt", caffe.TRAIN)
    for index, bottom in enumerate(item.bottoms):
        (blob,) = net.layers[index].blobs or [net.blobs[f"x{index}"]]
        blob.data[...] = cases.values(bottom, index)
    net.forward()
    net.backward()
    position = len(item.bottoms)

    def run():
        net._forward(position, position)
        net._backward(position, position)

    return run


def ours(item):
    """A whole call of a net of one layer, fixed costs included, with the settings of `cot`."""
    import torch

    from caffe_on_torch import NetBuilder, allocator

    allocator.keep_freed_memory()
    sources = [cases.source(f"x{index}", bottom) for index, bottom in enumerate(item.bottoms)]
    net = NetBuilder.from_text("".join(sources) + cases.tested(item)).build("TRAIN")
    inputs = [
        torch.from_numpy(cases.values(bottom, i)).requires_grad_(type(bottom) is tuple)
        for i, bottom in enumerate(item.bottoms)
    ]
    diffs = [torch.ones_like(top) for top in net(*inputs).values()]
    wanted = [tensor for tensor in (*inputs, *net.parameters()) if tensor.requires_grad]

    def run():
        tops = list(net(*inputs).values())
        if item.backward:
            torch.autograd.grad(tops, wanted, diffs)

    return run


def main(side, seconds, *labels):
    times = {}
    for size in cases.SIZES:
        for item in cases.cases(size):
            run = (not labels or item.label in labels) and globals()[side](item)
            if run:
                times.setdefault(item.label, {})[size] = median_ms(run, float(seconds))
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
