import logging
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from caffe_on_torch import NetBuilder, load, read_weights
from caffe_on_torch.net.weights import load as load_files
from caffe_on_torch.net.weights import open_files
from caffe_on_torch.proto.snapshots import write_solver_state
from caffe_on_torch.proto.stored import SolverState, StoredBlob
from caffe_on_torch.rng import RandomStream
from caffe_on_torch.solvers.snapshots import latest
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


LARGE = input_layer({"x": (1, 8, 12, 12)}) + conv("x", "c", 256) + linear("c", "fc", 40)
FORMATS = pytest.mark.parametrize("name", ["large.caffemodel", "large.h5"])


@pytest.fixture
def large(name):
    """Two of its blobs are large enough to be left in the file until they are needed."""
    net = build(LARGE, seed=1)
    net.save(name)
    return net


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@FORMATS
@pytest.mark.parametrize("kind", [torch.float32, torch.float64])
def test_large_blobs_load_into_any_layout_and_outlive_their_file(name, large, kind, device):
    net = build(LARGE).to(device, kind, memory_format=torch.channels_last)
    net.load_weights(name)
    loaded, read = load_into(LARGE, name), read_weights(name)
    Path(name).write_bytes(b"")
    assert_close([weights_of(net), weights_of(loaded)], [weights_of(large)] * 2, 0)
    assert_close(read, {"c": large.c.blobs, "fc": large.fc.blobs}, 0)


@FORMATS
def test_blobs_of_many_sizes_load_exactly(name):
    sizes = np.random.RandomState(0).permutation(np.geomspace(1, 400, 60).astype(int))
    prototxt = START + "".join(linear("x", f"fc{i}", 3 * size) for i, size in enumerate(sizes))
    net = build(prototxt, seed=1)
    net.save(name)
    assert_close(weights_of(load_into(prototxt, name)), weights_of(net), 0)


@FORMATS
def test_loading_and_saving_hold_no_second_copy(name, large):
    size = Path(name).stat().st_size
    assert peak_bytes(lambda: large.load_weights(name)) < size / 10
    assert peak_bytes(lambda: large.save(name)) < size / 10
    assert size * 0.9 < peak_bytes(lambda: load_into(LARGE, name)) < size * 1.2
    assert size * 0.9 < peak_bytes(lambda: read_weights(name)) < size * 1.2


@FORMATS
def test_a_file_that_is_cut_while_it_is_read_is_an_error(name, large):
    with open_files([name]) as files, refused(name, "cut short while it was being read"):
        os.truncate(name, 2**20)
        load_files(large.layers, files, None)


@FORMATS
def test_a_file_that_is_replaced_while_it_is_read_gives_the_first_weights(name, large):
    net = build(LARGE)
    with open_files([name]) as files:
        net.save(name)
        load_files(net.layers, files, None)
    assert_close(weights_of(net), weights_of(large), 0)


@FORMATS
def test_finding_the_latest_snapshot_reads_no_large_blob(name, large):
    history = [StoredBlob(np.ones(2**20, np.float32))]
    path = "large_iter_5.solverstate" + ".h5" * name.endswith(".h5")
    write_solver_state(path, SolverState(5, name, history, 0))
    assert latest("large") == path
    assert peak_bytes(lambda: latest("large")) < 2**19
    os.truncate(name, 2**20)
    assert latest("large") is None


def test_only_layers_that_the_file_lacks_run_their_fillers(saved, monkeypatch):
    counts, words = [], RandomStream.words
    monkeypatch.setattr(RandomStream, "words", lambda s, n: counts.append(n) or words(s, n))
    net = load_into(PROTOTXT + linear("fc", "new", 5), strict=False)
    assert counts == [15, 5]
    assert net.new.weight.all()
    assert_close(weights_of(net)[:-1], weights_of(saved), 0)


def test_a_twin_that_the_file_lacks_keeps_its_filler(saved):
    net = load_into(PROTOTXT + linear("fc", "new", name="fc"), strict=False)
    assert net.layers[-1].weight.all()


def test_loading_moves_no_seeded_number(saved, caffe):
    prototxt = PROTOTXT + linear("fc", "new")
    builder = NetBuilder.from_text(prototxt)
    net = builder.build_for(builder.state(), RandomStream(4), weights=["weights"], strict=False)
    assert_close(net.new.blobs, caffe("nets.filled", prototxt=prototxt, seed=4)[-1], 0)


@FORMATS
def test_a_layers_own_error_is_not_blamed_on_the_file(name, large, monkeypatch):
    monkeypatch.setattr(type(large.fc), "setup", lambda *_: Path("absent").read_bytes())
    with pytest.raises(FileNotFoundError):
        load_into(LARGE, name)
