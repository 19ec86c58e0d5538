from pathlib import Path

import click
import pytest
from caffe_on_torch.cli import flags
from caffe_on_torch.cli.main import cot


def parsed(line):
    name, *arguments = flags.respell(line.split(), cot.commands.values())
    return name, cot.commands[name].make_context(name, arguments).params


@pytest.mark.parametrize(
    "line",
    [
        "train -solver a=b -level -1",
        "train --solver a=b --level -1",
        "train -solver=a=b --level=-1",
        "--solver a=b -level -1 train",
        "-level 5 -solver a=b train -level=-1",
        "train -solver a=b -level -1 -iterations 3 -model unused -phase TEST",
        "train -logtostderr -noalsologtostderr --colorlogtostderr=1 -v 2 -solver a=b -level -1",
        "--flagfile=flags train",
    ],
)
def test_every_spelling_means_the_same(line):
    Path("flags").write_bytes(b"\xef\xbb\xbf# flags\r\n\r\n  --solver=a=b\r\n-level=-1\r\n")
    name, given = parsed(line)
    assert (name, given["solver"], given["level"]) == ("train", "a=b", -1)
    assert "model" not in given


@pytest.mark.parametrize("line", ["export -o x.onnx", "inspect net", "draw net out"])
def test_a_shape_may_be_written_as_inspect_prints_it(line):
    given = parsed(f"{line} -shape a=1x3x8x9 --input_shape b=2,5")[1]
    assert given.get("shapes", given.get("input_shapes")) == {"a": (1, 3, 8, 9), "b": (2, 5)}


def test_a_value_may_look_like_a_command():
    assert parsed("-stage train test -model time")[1]["stage"] == "train"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train -solver", "needs a value"),
        ("train -sol x", "unknown flag '-sol'"),
        ("train -flagfile absent", "absent: cannot be read"),
        ("train -flagfile flags", "includes itself"),
        ("train -sigint_effect explode", "is not one of"),
        # Ignored, these would pass for having been checked.
        ("compare dump -precision bf16", "No such option"),
        ("inspect net -weights w", "No such option"),
        ("draw net out -solver s", "No such option"),
        ("export -o x.onnx -level 99999999999", "is not in the range"),
        (f"export -o x.onnx -input_shape data={2**63}", "is not like"),
        (f"inspect net -shape data={2**63}", "is not like"),
    ],
)
def test_bad_flags_are_named(line, message):
    Path("flags").write_text("--flagfile=flags")
    with pytest.raises(click.UsageError, match=message):
        parsed(line)
