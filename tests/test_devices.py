"""What would go wrong on a GPU, found without one.

A meta tensor has no values, so reading one on the host raises. `OnDeviceOnly` catches the rest.
"""

from pathlib import Path

import h5py
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from caffe_on_torch.layers import LAYERS
from caffe_on_torch.layers.forks.variants import _VARIANTS
from caffe_on_torch.net.passes import tune
from caffe_on_torch.net.program import Program
from caffe_on_torch.solvers import SOLVERS
from tests.data.samples import write_mean, write_pictures
from tests.helpers import build, images, layer, make_lmdb
from tests.layer_cases import CASES, case_net, type_of
from tests.training import RULES, our_solver

# These read values on the host. A net that has one is not replayed as a CUDA graph.
EXCEPTIONS = {
    "DetectionOutput": "the number of detections depends on the data",
    "Filter": "the number of items depends on the data",
    "HDF5Output": "it writes a file",
    "PSROIPooling": "the regions' sizes depend on the data",
    "Proposal": "the number of regions depends on the data",
    "Python": "the user's code works on arrays",
    "ROIPooling": "the regions' sizes depend on the data",
}
PICTURES = 'root_folder: "pictures/" batch_size: 2'
CROPS = 'transform_param { crop_size: 4 mirror: true mean_file: "mean" scale: 0.5 }'
# These start on the host, outside any CUDA graph, and must deliver to the device.
SOURCES = {
    "Data": f'data_param {{ source: "db" backend: LMDB batch_size: 2 }} {CROPS}',
    "DenseImageData": f'dense_image_data_param {{ source: "pairs.txt" {PICTURES} }}',
    "DummyData": 'dummy_data_param { shape { dim: 2 } data_filler { type: "uniform" } '
    "data_filler {} }",
    "HDF5Data": 'hdf5_data_param { source: "files.txt" batch_size: 2 }',
    "ImageData": f'image_data_param {{ source: "list.txt" {PICTURES} }} {CROPS}',
    "Input": "input_param { shape { dim: 2 } }",
    "MemoryData": "memory_data_param { batch_size: 2 channels: 3 height: 6 width: 7 }",
    "WindowData": f'window_data_param {{ source: "windows.txt" {PICTURES} fg_fraction: 1 '
    f"context_pad: 1 }} {CROPS}",
}


class OnDeviceOnly(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        # Kernels take a host tensor with no axes as a plain number.
        assert all(x.is_meta or not x.ndim for x in tensors), f"{func} meets a host tensor"
        return result


class NoUploads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in ("tensor", "as_tensor", "new_tensor"), "an upload in each pass"
        return func(*args, **(kwargs or {}))


def use_gpu_passes(net):
    program = Program(tune(net.graph, "cuda"))
    net._program = lambda: program


def built_in(registry):
    return {name for name, kind in registry.items() if kind.__module__.startswith("caffe_on_torch")}


def test_every_type_is_covered_or_listed():
    assert built_in(LAYERS) == {*map(type_of, CASES), *SOURCES, *EXCEPTIONS}
    covered = {type(case_net(case)[0].layers[-1]) for case in CASES}
    variants = {kind for name in _VARIANTS.keys() - SOURCES.keys() for _, kind in _VARIANTS[name]}
    assert variants <= covered
    assert all(LAYERS[name].needs_host or LAYERS[name].shapes_vary for name in EXCEPTIONS)
    assert built_in(SOLVERS) == set(RULES)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x + torch.ones(3).to(x.device),
        lambda x: x + x.new_tensor([1, 2, 3]),
    ],
)
def test_the_checks_catch_faults(fault):
    x = torch.empty(3, device="meta")
    with pytest.raises((AssertionError, RuntimeError)), NoUploads(), OnDeviceOnly():
        fault(x)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
@pytest.mark.parametrize("case", CASES)
def test_a_layer_stays_on_its_device(case, phase, tuned):
    net, arrays = case_net(case, phase)
    net.to("meta")
    if tuned:
        use_gpu_passes(net)
    inputs = {name: torch.tensor(a).to("meta").requires_grad_() for name, a in arrays.items()}
    net.evaluate(inputs)  # may fill a cache, as the passes before a capture do
    with NoUploads(), OnDeviceOnly():
        loss, outputs = net.evaluate(inputs)
        total = sum((top.sum() for top in outputs.values()), loss)
        if total.requires_grad:
            total.backward()
    assert all(top.is_meta for top in (loss, *outputs.values()))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_data_layer_delivers_to_its_device(kind):
    make_lmdb("db", images(3))
    write_pictures([(6, 7, 3)])
    write_mean((3, 6, 7))
    with h5py.File("rows.h5", "w") as file:
        file["data"] = file["label"] = images(3)
    Path("files.txt").write_text("rows.h5")
    Path("pairs.txt").write_text("0.png 0.png")
    Path("windows.txt").write_text("# 0\n0.png\n3\n6\n7\n1\n1 0.9 0 0 4 4\n")
    net = build(layer(kind, "", "data label", SOURCES[kind])).to("meta")
    if kind == "MemoryData":
        net.layers[0].set_arrays(images(2), [0, 1])
    tops = net.evaluate().outputs.values()
    assert [(top.device.type, top.dtype) for top in tops] == [("meta", torch.float32)] * 2


@pytest.mark.parametrize("options", ["", 'regularization_type: "L1" snapshot_diff: true'])
@pytest.mark.parametrize("rule", RULES)
def test_a_training_step_stays_on_its_device(rule, options):
    solver = our_solver("meta", rule, options)
    use_gpu_passes(solver.net)
    solver.step(2)
    batch, rate = solver.net.fetch(), torch.empty((), device="meta")
    with NoUploads(), OnDeviceOnly():
        solver._update.compute_gradients([batch, batch])
        solver._update.apply(rate)  # as a tensor, which is how a CUDA graph takes it
    history = [h for x in solver.net.parameters() for h in solver.optimizer.history(x)]
    assert solver.iter == 2 and all(tensor.is_meta for tensor in history)
