import random
from contextlib import suppress
from pathlib import Path

import click
import cv2
import pytest
from caffe_on_torch.cli import flags
from caffe_on_torch.cli.main import cot
from hypothesis import given
from hypothesis import strategies as st

from caffe_on_torch import CaffeError, NetBuilder
from caffe_on_torch.data.images import decode_picture
from tests.damage.parsers import INPUT, PARSERS, damaged
from tests.helpers import images, refused


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", PARSERS)
def test_any_input_is_parsed_or_refused_with_our_error(name):
    samples, parse = PARSERS[name]()

    @given(st.binary() | st.integers().map(lambda seed: damaged(samples, random.Random(seed))))
    def check(content):
        Path(INPUT).write_bytes(content)
        with suppress(CaffeError):
            parse()

    check()


def test_stray_bytes_outside_a_string_are_named():
    Path("net").write_bytes(b"\nlayer { phase: \xe9 }")
    with refused("net:2:", "not valid UTF-8"):
        NetBuilder("net")


def test_a_flag_file_in_utf_16_is_named():
    Path("flags").write_text("--flagfile=other", encoding="utf-16")
    with pytest.raises(click.UsageError, match="flags: this is a binary or UTF-16"):
        flags.respell(["train", "--flagfile=flags"], cot.commands.values())


def test_an_hdf5_file_with_a_damaged_index_is_named():
    for name in ("hdf5_snapshot", "hdf5_data"):
        samples, parse = PARSERS[name]()
        Path(INPUT).write_bytes(samples[0].replace(b"SNOD", b"\0\0\0\0"))
        with refused(f"{INPUT}: cannot be read as"):
            parse()


@pytest.mark.parametrize("chunk", [b"IHDR", b"IDAT", b"IEND"])
def test_a_png_chunk_longer_than_its_file_is_refused_before_decoding(chunk, monkeypatch):
    (image,) = images(1, (4, 2, 3))
    png = cv2.imencode(".png", image)[1].tobytes()
    assert (decode_picture(png + b"bytes after the end", None) == image).all()
    monkeypatch.setattr(cv2, "imdecode", None)
    at = png.index(chunk)
    with refused("cannot decode"):
        decode_picture(png[: at - 4] + (2**30).to_bytes(4) + png[at:], None)
