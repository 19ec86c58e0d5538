"""Users' own layers: their blocks, the error without them, and `--plugin`."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffe_on_torch import CaffeError, Layer, Solver, register_layer
from caffe_on_torch.layers.fillers import constant
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.text import format_prototxt
from tests.helpers import build, cot, layer, refused
from tests.parity import input_layer

INPUT = input_layer({"x": (1, 2)})


@register_layer("TestOwn")
class Own(Layer):
    def setup(self, bottom):
        self.options = self.read_param(
            self.spec.name,
            size=int,
            gain=1.0,
            flag=False,
            mode="SUM",
            dims=[int],
            names=["a"],
            filler=constant(2),
            inner={"depth": 3},
        )
        self.weight = self.add_blob(bottom, self.options.filler)

    def forward(self, x):
        return x + self.weight


def own(options, block="foo_param", rest=""):
    return INPUT + layer("TestOwn", "x", "y", f"{block} {options} {rest}", name=block)


def test_defaults_apply():
    found = vars(build(own("{ size: 4 }")).foo_param.options)
    rest = {"filler": constant(2), "inner": SimpleNamespace(depth=3)}
    assert found == dict(size=4, gain=1, flag=False, mode="SUM", dims=[], names=["a"], **rest)


EVERYTHING = r""": {  # a } in a comment
    size: -0x10; gain: 2, flag: true mode: MAX dims: [1, 2] dims: 3
    names: "}\"#" 'é' names: ['b'] filler < value: .5 > inner: { depth: 1 } }"""


@pytest.mark.parametrize("block", ["foo_param", "norm_param"])
def test_every_spelling_is_read_even_under_a_name_that_the_schema_has(block):
    text = own(EVERYTHING, block).replace("\n", "\r\n")
    for prototxt in text, format_prototxt(NetDefinition.from_text(text).param):
        net = build(prototxt)
        assert vars(net.layers[-1].options) == {
            "size": -16,
            "gain": 2.0,
            "flag": True,
            "mode": "MAX",
            "dims": [1, 2, 3],
            "names": ['}"#é', "b"],
            "filler": constant(0.5),
            "inner": SimpleNamespace(depth=1),
        }
        assert net([[1, 2]])["y"].tolist() == [[1.5, 2.5]]


def test_a_block_that_the_schema_can_hold_is_read_the_same():
    @register_layer("TestKnownBlock")
    class Known(Layer):
        def setup(self, bottom):
            self.eps = self.read_param("norm_param", eps=0.0).eps

    assert build(INPUT + layer("TestKnownBlock", "x", "y", "norm_param { eps: 2 }")).y.eps == 2


def test_own_layers_train_from_a_net_within_the_solver_and_save_no_block():
    net = own("{ size: 1 }", rest="loss_weight: 1")
    Path("solver").write_text(f"base_lr: 1 lr_policy: 'fixed' net_param {{ {net} }}")
    (solver := Solver.from_file("solver", "cpu")).step()
    solver.net.save("weights")
    saved = schema.NetParameter.FromString(Path("weights").read_bytes()).layer[-1]
    assert list(saved.blobs[0].data) == [1, 1] and not saved.unparsed


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("{}", "foo_param: size: it is required"),
        ("{ size: 1 gian: 2 }", "no field 'gian'. Did you mean 'gain'?"),
        ("{ size: 1.5 }", "size: 1.5 is not of the type int"),
        ("{ size: 1 size: 2 }", "takes one value, but 2"),
        ("{ size: 1 flag: 'no' }", "flag: 'no' is not of the type bool"),
        ("{ size: 1 inner { deep: 1 } }", "inner: there is no field 'deep'"),
        ("{ size: 1 filler { tpye: 'x' } }", "not a valid FillerParameter"),
        ("{ size: 1 } foo_param { size: 1 }", "several such blocks"),
        ("{ size: 1 } fo_param { size: 1 }", "nothing reads fo_param"),
        (": 3", "must be a block"),
    ],
)
def test_a_mistake_in_a_block_is_refused(options, phrase):
    with refused("<text>:2: layer 'foo_param' (TestOwn)", phrase):
        build(own(options))


@pytest.mark.parametrize("typo", ["relu_parm { }", "foo_param { size: 1 }", "relu_param { a: 1 }"])
def test_a_typo_in_a_built_in_layer_keeps_its_line(typo):
    with refused("<text>:5: ", "has no field"):
        build(own(EVERYTHING) + layer("ReLU", "y", "z", typo))


def test_all_unknown_types_are_listed_with_their_forks():
    prototxt = (
        layer("AnnotatedData", "", "x", "transform_param {\n resize_param { prob: 1 } }")
        + layer("Convolutoin", "x", "a", "convolution_param { num_output: 1 }")
        + layer("MultiBoxLoss", "a", "b", "multibox_loss_param { loc_loss_type: SMOOTH_L1 }")
        + layer("MultiBoxLoss", "a", "c")
        + layer("Mine", "b", "d", "mine_param { a { b: [1, 2] } }")
    )
    with refused(
        *("<text>:1: layer 'x'", "'AnnotatedData'. It is from weiliu89/caffe."),
        *("<text>:3: layer 'a'", "'Convolutoin'. Did you mean 'Convolution'?"),
        *("<text>:4: layer 'b'", "'MultiBoxLoss'. It is from weiliu89/caffe.\n<text>:6", "'Mine'"),
        *("register_layer", "--plugin", "docs/own-layers.md"),
    ):
        build(prototxt)


def test_unknown_types_of_the_old_format_are_listed_too():
    with refused("<text>:1", "'VIDEO_DATA'. It is from facebookarchive/C3D", ":3", "'POOLING3D'"):
        build("layers { type: VIDEO_DATA }\nlayers { type: RELU }\nlayers { type: POOLING3D }")


PIECES = """size inner filler dims names depth { } < > [ ] : , - 1 1e999 x " "a" '\\xff' # é"""


@given(st.lists(st.sampled_from([*PIECES.split(), "\n"]), max_size=10))
def test_any_block_is_read_or_raises_our_error(pieces):
    try:
        net = build(own(f"{{ size: 1 {' '.join(pieces)} }}"))
    except CaffeError as error:
        assert str(error).startswith("<text>:")
    else:
        assert net.foo_param.options.size == 1


PLUGIN = """
import caffe_on_torch as cot

@cot.register_layer("Twice")
class Twice(cot.Layer):
    def forward(self, x):
        return 2 * x
"""


@pytest.mark.parametrize("flag", [["--plugin", "mine"], ["-plugin=folder/other.py"]])
def test_the_command_imports_plugins(flag):
    Path("folder").mkdir()
    for path in "mine.py", "folder/other.py":
        Path(path).write_text(PLUGIN)
    Path("net").write_text(INPUT + layer("Twice", "x", "y"))
    done = cot(*flag, "time", "-model", "net", "-iterations", "1")
    assert done.returncode == 0 and "Creating Layer y" in done.stderr


@pytest.mark.parametrize(
    ("plugin", "phrase"),
    [("absent.inner", "no such module"), ("json.py", "another module"), ("a b", "not a module")],
)
def test_a_plugin_that_cannot_be_imported_is_refused(plugin, phrase):
    done = cot("time", "--plugin", plugin)
    assert done.returncode == 1 and phrase in done.stderr and "Traceback" not in done.stderr
