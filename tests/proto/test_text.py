import pickle
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from hypothesis import given
from hypothesis import strategies as st

from caffe_on_torch import CaffeError
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.text import format_prototxt, parse_prototxt, read_prototxt
from tests.helpers import refused
from tests.reference.describe import describe_schema

SPELLINGS = {
    "floats": b"base_lr: .5 gamma: 1. power: 1f momentum: 1e-05 delta: 0.123456789",
    "extreme_floats": b"base_lr: 1e50 gamma: -inf power: nan momentum: 16777216 delta: 1e6",
    "minus_and_space": b"base_lr: - 1.5 random_seed: -  3",
    "octal_and_hex": b"max_iter: 010 display: 0x10 snapshot: 01",
    "booleans": b"debug_info: t snapshot_diff: 01 test_initialization: 0x0 test_compute_loss: True",
    "lists_and_separators": b"stepvalue: [1, 2]; test_iter: [], test_state: [{ level: 1 }, <>]",
    "enum_by_number": b"solver_mode: 0",
    "strings": rb"""net: 'a "b" ' "# c - \n\x41\?" snapshot_prefix: "\\?" """,
    "utf8": 'net: "données/网"'.encode(),
    "comment_in_another_encoding": "# 训练 é\nmax_iter: 3 # it's \"\n".encode("gbk"),
    "crlf_and_tabs": b"max_iter:\t3\r\n\r\n# note\r\ntrain_state:\r\n{\r\n}\r\n",
    "empty": b"",
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_we_read_and_write_text_as_caffe_does(case, caffe):
    Path("solver").write_bytes(SPELLINGS[case])
    solver = schema.SolverParameter()
    read_prototxt("solver", solver)
    assert format_prototxt(solver) == caffe("files.upgrade", kind="solver", text=SPELLINGS[case])


def test_byte_order_mark_is_allowed():
    Path("solver").write_text("max_iter: 3", encoding="utf-8-sig")
    read_prototxt("solver", solver := schema.SolverParameter())
    assert solver.max_iter == 3


@pytest.mark.parametrize(
    ("content", "phrases"),
    [
        (
            b"\nlayer {\n  convolution_param { kernal_size: 3 } }",
            ("net:3: ", "Did you mean 'kernel_size'?"),
        ),
        (b"layer { permute_thing { } }", ("net:1: LayerParameter has no field 'permute_thing'",)),
        (b'net: "x"', ("net:1: ", "'net'. That is a field of a solver; give a net here.")),
        (b"# one\r\nlayer { phase: train }", ("net:2: ", "train is not one of TRAIN, TEST")),
        (b'name: "a"\nname: "b"', ("net:2: ", 'multiple "name" fields')),
        (b"layer {\n type: ReLU }", ("net:2: ", "Expected string")),
        (b"input_dim: 1.5", ("net:1: ", "integer", "1.5")),
        (b"layer {\n\n", ("net:", 'Expected "}"')),
        (b"layer { clip_param { min: 0 } }", ("required fields are missing", "clip_param.max")),
        ('name: "é"'.encode("latin-1"), ("net:1: ", "not valid UTF-8")),
        ('name: "a"'.encode("utf-16"), ("binary or UTF-16",)),
        (b"\n\x05LeNet\xa2\x06", ("binary or UTF-16",)),
    ],
)
def test_mistake_is_named_with_its_line(content, phrases):
    Path("net").write_bytes(content)
    with refused(*phrases):
        read_prototxt("net", schema.NetParameter())


def test_lines_of_fields_and_layers_are_kept():
    text = '# layer {\nmax_iter: 1\nnet_param {\n name: "layer {"\n layer { }\n\n layer: < >\n}'
    origin = parse_prototxt(text, schema.SolverParameter(), "file")
    assert origin.at("max_iter") == "file:2"
    assert [origin.at("net_param.layer", i) for i in range(3)] == ["file:5", "file:7", "file"]


@given(st.text(), st.floats(width=32, allow_nan=False), st.lists(st.integers(-(2**31), 2**31 - 1)))
def test_written_text_reads_back_equal(name, rate, steps):
    solver = schema.SolverParameter(net=name, base_lr=rate, stepvalue=steps)
    parse_prototxt(format_prototxt(solver), again := schema.SolverParameter())
    assert again == solver


PIECES = """layer layers name top phase TRAIN input_dim force_backward { } < > [ ] : , ; - 0 01 1e9
    99999999999 " ' "a" \\ "\\xff" "\\777" "\\U99999999" # é"""


@given(st.lists(st.sampled_from([*PIECES.split(), "\n", " "]), max_size=12))
def test_any_text_parses_or_raises_our_error(pieces):
    net = schema.NetParameter()
    try:
        parse_prototxt(" ".join(pieces), net)
    except CaffeError as error:
        assert str(error).startswith("<text>:")
    else:
        assert net.IsInitialized()


def test_compiled_schema_is_current():
    folder = files("caffe_on_torch.proto")
    command = ["-m", "grpc_tools.protoc", f"-I{folder}", "--descriptor_set_out=out"]
    subprocess.run([sys.executable, *command, "caffe.proto", "forks.proto"], check=True)
    assert Path("out").read_bytes() == (folder / "caffe.desc").read_bytes(), "run `make schema`"


def test_schema_is_that_of_real_caffe_plus_masters_additions(caffe):
    theirs = set(caffe("files.schema"))
    compiled = (files("caffe_on_torch.proto") / "caffe.desc").read_bytes()
    bvlc = descriptor_pb2.FileDescriptorSet.FromString(compiled).file[0].SerializeToString()
    ours = describe_schema(descriptor_pool.DescriptorPool().AddSerializedFile(bvlc))
    assert theirs <= set(ours)
    assert {line.split()[0] for line in ours if line not in theirs} == {
        *("SwishParameter.beta", "ClipParameter.min", "ClipParameter.max"),
        *("LayerParameter.swish_param", "LayerParameter.clip_param"),
        *("PoolingParameter.round_mode", "SolverParameter.weights"),
    }


def test_what_forks_add_to_caffes_messages_is_numbered_apart():
    compiled = (files("caffe_on_torch.proto") / "caffe.desc").read_bytes()
    forks = descriptor_pb2.FileDescriptorSet.FromString(compiled).file[1]
    for addition in (message for message in forks.message_type if message.name.startswith("More")):
        merged = schema.DESCRIPTOR.message_types_by_name[addition.name.removeprefix("More")]
        for field in addition.field:
            assert merged.fields_by_name[field.name].number == field.number > 10000


def test_messages_pickle():
    net = schema.NetParameter(name="n")
    assert pickle.loads(pickle.dumps(net)) == net


def test_a_net_given_as_a_solver_is_named():
    with refused("'name'. That is a field of a net; give a solver here."):
        parse_prototxt('name: "LeNet"', schema.SolverParameter())
