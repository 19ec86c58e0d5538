import logging
import os
from pathlib import Path

import pytest
import torch

from caffe_on_torch import load, read_weights
from tests.compare import assert_close
from tests.helpers import build, conv, layer, linear, refused
from tests.parity import input_layer, seed_weights, weights_of

START = input_layer({"x": (1, 2, 4, 5)})
BODY = conv("x", "c") + layer("Scale", "c", "s", "scale_param { num_axes: 0 }")
PROTOTXT = START + BODY + linear("s", "fc")


def load_into(prototxt, path="weights", **options):
    Path("net.prototxt").write_text(prototxt)
    return load("net.prototxt", path, **options)


@pytest.fixture
def saved():
    net = seed_weights(build(PROTOTXT))
    net.save("weights")
    return net


@pytest.mark.parametrize("hdf5", [False, True])
def test_we_load_what_caffe_saves_whatever_its_name(hdf5, saved, caffe):
    Path("theirs").write_bytes(
        caffe("nets.saved", steady=not hdf5, prototxt=PROTOTXT, phase="TEST", hdf5=hdf5)
    )
    assert_close(weights_of(load_into(PROTOTXT, "theirs")), weights_of(saved), 0)
    expected = {name: getattr(saved, name).blobs for name in ("c", "s", "fc")}
    assert_close(dict(sorted(read_weights("theirs").items())), dict(sorted(expected.items())), 0)


@pytest.mark.parametrize("name", ["ours.caffemodel", "ours.caffemodel.h5"])
def test_caffe_loads_what_we_save(name, saved, live_caffe):
    saved.to(memory_format=torch.channels_last).double().save(name)
    assert_close(live_caffe("nets.loaded", prototxt=PROTOTXT, path=name), weights_of(saved), 0)


def test_layer_without_weights_is_an_error_unless_allowed(saved, caplog):
    renamed = START + BODY + linear("s", "new")
    with refused("weights: there are no weights for 'new'", "strict=False"):
        load_into(renamed)
    caplog.set_level(logging.INFO)
    assert load_into(renamed, strict=False).c.weight.equal(saved.c.weight)
    assert "Ignoring source layer fc" in caplog.messages
    assert "Not in weights, so not loaded: new" in caplog.messages
    assert load_into(renamed, outputs=["s"]).output_names == ["s"]


@pytest.mark.parametrize(
    ("last", "phrases"),
    [
        (
            linear("s", "fc", 7),
            ("weights: layer 'fc' (InnerProduct)", "[3, 24] in the file, the net needs [7, 24]"),
        ),
        (
            linear("s", "fc").replace("num_output", "bias_term: false num_output"),
            ("has 2 blobs, the net needs 1",),
        ),
        (layer("ReLU", "s", "fc"), ("has 2 blobs, the net needs 0",)),
    ],
)
def test_mismatch_is_named_and_changes_nothing(last, phrases, saved):
    net = build(START + BODY + last)
    before = weights_of(net)
    with refused(*phrases):
        net.load_weights("weights")
    assert_close(weights_of(net), before, 0)


def test_file_that_matches_no_layer_is_always_an_error(saved):
    with refused("no layer of the net has weights in this file", "'other'", "'c', 's', 'fc'"):
        load_into(START + linear("x", "other"), strict=False)


def test_every_truncation_is_an_error(saved):
    whole = Path("weights").read_bytes()
    for size in range(len(whole)):
        Path("cut").write_bytes(whole[:size])
        with refused("cut: "):
            saved.load_weights("cut")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"\n\n<!DOCTYPE html><html>", "a web page"),
        (PROTOTXT.encode(), "cannot be read as Caffe weights"),
        (b"\x08\x05", "a solver state, not weights"),
        (b"\x89HDF\r\n\x1a\n" + bytes(20), "cannot be read"),
    ],
)
def test_other_files_are_named_for_what_they_are(content, phrase):
    Path("weights").write_bytes(content)
    with refused("weights: ", phrase):
        load_into(PROTOTXT)


def test_missing_file_gives_the_working_directory():
    with refused("absent: cannot be read", str(Path.cwd())):
        read_weights("absent")


@pytest.mark.parametrize("name", ["weights", "weights.h5"])
def test_failed_save_leaves_the_old_file(name, saved, monkeypatch):
    saved.save(name)
    before = {path: path.read_bytes() for path in Path().iterdir()}

    def full_disk(_):
        raise OSError(28, "full")

    monkeypatch.setattr("os.fsync", full_disk)
    with refused(f"{name}: cannot be written: No space left on device"):
        build(PROTOTXT).save(name)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_saving_keeps_a_files_permissions_and_writes_through_a_pipe(saved):
    Path("weights").chmod(0o600)
    saved.save("weights")
    assert Path("weights").stat().st_mode & 0o777 == 0o600
    reader, writer = os.pipe()
    saved.save(f"/dev/fd/{writer}")
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == Path("weights").read_bytes()
