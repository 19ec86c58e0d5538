"""Every option of every layer and of the solver: removed, zero, negative and huge."""

import math
import mmap
import resource
from pathlib import Path

import h5py
import numpy as np
import pytest
from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor

from caffe_on_torch import CaffeError, NetBuilder, Solver
from caffe_on_torch.layers import LAYERS
from caffe_on_torch.limits import is_out_of_memory
from caffe_on_torch.proto import schema
from tests.damage.sound_layers import SOUND
from tests.data.samples import write_pictures
from tests.helpers import images, layer, make_lmdb
from tests.project import write_project

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EXTREMES = {
    FieldDescriptor.CPPTYPE_INT32: [0, -1, -(2**31), 2**31 - 1],
    FieldDescriptor.CPPTYPE_INT64: [0, -1, 2**63 - 1],
    FieldDescriptor.CPPTYPE_UINT32: [0, 2**31 - 1, 2**32 - 1],
    FieldDescriptor.CPPTYPE_FLOAT: [0, -1, 3e38, math.inf, math.nan],
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
    FieldDescriptor.CPPTYPE_STRING: ["", "\0", "x" * 300],
}


@pytest.fixture(autouse=True)
def little_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def edits(message, shallow=False):
    """Change one field of `message` at a time, in place, and say which. Blocks are entered."""
    sound = schema.clone(message)
    for field in message.DESCRIPTOR.fields:
        name, is_given = field.name, field in dict(sound.ListFields())
        is_list = hasattr(getattr(message, name), "extend")
        if is_given:
            message.ClearField(name)
            yield f"{name} removed"
            message.CopyFrom(sound)
        if field.message_type and is_given:
            inner = getattr(message, name)
            yield from (f"{name}.{edit}" for edit in edits(inner[0] if is_list else inner))
        elif not shallow:
            values = field.enum_type.values_by_number if field.enum_type else None
            for value in values or EXTREMES.get(field.cpp_type, ()):
                if is_list:
                    getattr(message, name)[-1:] = [value]
                else:
                    setattr(message, name, value)
                yield f"{name}: {str(value)[:20]!r}"
                message.CopyFrom(sound)


def failures(changes, run):
    """The changes after which `cot` would show a traceback."""
    run()
    found = []
    for change in changes:
        try:
            run()
        except Exception as error:
            if not (isinstance(error, CaffeError) or is_out_of_memory(error)):
                found.append(f"{change}: {error!r}"[:200])
    return found


def test_every_layer_type_has_a_sound_case():
    built_in = {kind for kind in LAYERS if LAYERS[kind].__module__.startswith("caffe_on_torch")}
    assert {case.split()[0] for case in SOUND} == built_in - {"Python"}


@pytest.fixture
def data():
    make_lmdb("db", images(3))
    write_pictures([(6, 7, 3)])
    Path("pairs").write_text("pictures/0.png pictures/0.png")
    Path("windows").write_text("# 0 pictures/0.png 3 6 7 2  1 1 0 0 5 5  0 0 1 1 4 4")
    Path("rows").write_text("rows.h5")
    with h5py.File("rows.h5", "w") as file:
        file["y0"] = np.zeros((3, 2))


def reshaped(shape):
    sound = list(shape.dim)
    others = [[*sound[:axis], 0, *sound[axis + 1 :]] for axis in range(len(sound))]
    for other in [*others, [], sound[:1], sound[:-1], [*sound, 2]]:
        shape.dim[:] = other
        yield f"a bottom of shape {other}"
    shape.dim[:] = sound


@pytest.mark.parametrize("case", SOUND)
def test_no_option_or_shape_of_a_layer_gives_a_traceback(case, data):
    shapes, tops, options = SOUND[case]
    bottoms, tops = (
        " ".join(f"{x}{i}" for i in range(n)) for x, n in (("x", len(shapes)), ("y", tops))
    )
    sizes = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes)
    text = layer("Input", "", bottoms, f"input_param {{ {sizes} }}") if shapes else ""
    text += layer(case.split()[0], bottoms, tops, options, "it")
    param = text_format.Parse(f"force_backward: true {text}", schema.NetParameter())

    def changes():
        yield from edits(param.layer[-1], shallow=True)
        for shape in param.layer[0].input_param.shape if shapes else ():
            yield from reshaped(shape)

    def run():
        net = NetBuilder(param).build("TRAIN")
        if case == "MemoryData":
            for source in net.layers:
                source.set_arrays(images(2), [0, 1])
        inputs = {k: net._anchor.new_zeros(s).requires_grad_() for k, s in net.input_shapes.items()}
        total = sum(top.sum() for top in net.evaluate(inputs).outputs.values())
        if getattr(total, "requires_grad", False):
            total.backward()

    assert failures(changes(), run) == []


POLICIES = ["step", "multistep", "exp", "inv", "poly", "sigmoid", "plateau"]
RULES = ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "SGD"]


@pytest.mark.parametrize(("policy", "rule"), list(zip(POLICIES, RULES, strict=True)))
def test_no_option_of_a_solver_gives_a_traceback(policy, rule):
    net = layer("Parameter", "", "w", "parameter_param { shape { dim: 2 } } loss_weight: 1")
    fields = {"lr_policy": f'"{policy}"', "type": f'"{rule}"', "momentum": 0, "gamma": 0.5}
    fields |= dict.fromkeys(("stepsize", "stepvalue", "power", "display", "plateau_winsize"), 1)
    text = write_project(net, max_iter=2, test_iter=1, test_interval=1, **fields)
    param = text_format.Parse(text, schema.SolverParameter())

    def run():
        # These only ask for a long run.
        if max(param.max_iter, param.iter_size, *param.test_iter) < 9:
            Solver(param, "cpu").solve()

    assert failures(edits(param), run) == []
