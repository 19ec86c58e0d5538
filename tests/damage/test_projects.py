"""Whole projects through `cot`: with one file damaged, past a limit, or saved in people's ways."""

import os
import random
import resource
import signal
from pathlib import Path

import h5py
import pytest
from caffe_on_torch.cli.main import main

from caffe_on_torch import Solver, glog, read_weights
from caffe_on_torch.limits import DEEPEST_NESTING, MOST_LAYERS
from tests.damage.parsers import damaged
from tests.data.samples import write_mean, write_pictures
from tests.helpers import build, cot, layer, linear, refused
from tests.project import NET, write_project

TRAIN = ["train", "-solver", "solver.prototxt"]


@pytest.fixture
def run(monkeypatch, caplog):
    """The command's own `main`, without the seconds that a new process takes. Gives its error."""
    monkeypatch.setattr(glog, "start", lambda *_: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("caffe_on_torch.allocator.keep_freed_memory", lambda: None)

    def run(*arguments):
        try:
            main(arguments)
        except SystemExit as exit:
            assert exit.code == 1
            return caplog.records[-1].getMessage()
        return None

    return run


def variants(content):
    lines = content.splitlines(keepends=True)
    yield from (content[:end] for end in range(0, len(content), len(content) // 9))
    for index in range(min(len(lines), 12)):
        yield b"".join(lines[:index] + lines[index + 1 :])
    yield from (damaged([content], random.Random(seed)) for seed in range(15))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name",
    [
        *("solver.prototxt", "net.prototxt", "mean"),
        *("old_iter_0.caffemodel", "old_iter_0.solverstate", "old_iter_0.runstate"),
    ],
)
def test_a_damaged_file_never_gives_a_traceback(name, run):
    write_mean((3, 6, 7))
    net = NET.replace("mean_value: 128", 'mean_file: "mean"')
    write_project(net, snapshot_prefix='"old"')
    Solver.from_file("solver.prototxt").snapshot()
    write_project(net, max_iter=1, test_iter=1, test_interval=1, snapshot_after_train="false")
    arguments = [*TRAIN, "-snapshot", "old_iter_0.solverstate"]
    assert run(*arguments) is None
    errors = []
    for content in variants(Path(name).read_bytes()):
        Path(name).write_bytes(content)
        errors.append(run(*arguments))
    assert sum(name in (error or "") for error in errors) > 10


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (b"\x08\x01", "holds a solver state"),
        (b"\x0a\x01x", "no layer of the net has weights"),
    ],
)
def test_what_is_not_weights_is_named_by_both_commands(content, phrase, run):
    write_project()
    Path("weights").write_bytes(content)
    assert phrase in run(*TRAIN, "-weights", "weights")
    assert phrase in run("test", "-model", "net.prototxt", "-weights", "weights")


def test_a_layer_without_weights_can_be_tuned_but_not_scored(run, caplog):
    write_project()
    run(*TRAIN)
    write_project(NET + linear("a", "new"))
    weights = ["-weights", "snap_iter_0.caffemodel"]
    assert "no weights for 'new'" in run("test", "-model", "net.prototxt", *weights)
    with caplog.at_level("INFO", "caffe_on_torch"):
        assert run(*TRAIN, *weights) is None
    assert "so not loaded: new" in caplog.text


def test_a_project_as_people_save_it_gives_the_same_weights(run):
    def train(folder, save):
        write_pictures([(4, 4, 3)] * 3, folder)
        Path(folder, "list").write_bytes(save(Path("list.txt").read_text(), b""))
        options = f'source: "{folder}/list" root_folder: "{folder}/" batch_size: 2'
        net = layer("ImageData", "", "data label", f"image_data_param {{ {options} }}")
        net += linear("data", "scores") + layer("SoftmaxWithLoss", "scores label", "loss")
        solver = write_project(max_iter=2, base_lr=1e-6, snapshot_prefix=f'"{folder} out/x"')
        for name, text in (("net", net), ("solver", solver)):
            comment = b"# " + "训练".encode("gbk") + "é".encode("latin-1")
            Path(f"{name}.prototxt").write_bytes(save(text, comment))
        Path(folder).chmod(0o555)
        assert run(*TRAIN, "-snapshot", "latest") is None
        weights = read_weights(f"{folder} out/x_iter_2.caffemodel")
        return [blob.tolist() for blob in weights["scores"]]

    def on_windows(text, comment):
        return b"\xef\xbb\xbf" + text.encode().replace(b"\n", b" \t" + comment + b"\r\n\r\n")

    assert train("my 图片", on_windows) == train("plain", lambda text, _: text.encode())


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_names_never_choose_a_path(form, run, monkeypatch):
    os.makedirs("outer/inner")
    monkeypatch.chdir("outer/inner")
    write_project(NET.replace('"a"', '"../a"').replace("tiny", "../t"), snapshot_format=form)
    assert run(*TRAIN) is None
    assert os.listdir("..") == ["inner"]
    assert {name.partition(".")[0] for name in os.listdir()} == {
        "db",
        "net",
        "solver",
        "snap_iter_0",
    }


@pytest.mark.parametrize(
    "text", ["a { " * (DEEPEST_NESTING + 1), "layer {}" * (MOST_LAYERS + 1)], ids=["deep", "long"]
)
def test_a_prototxt_past_the_limits_is_refused(text):
    with refused("<text>:1: a file may have at most 100000 layers", "100 deep"):
        build(text)


def test_hdf5_weights_that_claim_more_than_the_file_holds_are_refused():
    with h5py.File("weights", "w") as file:
        file.create_dataset("data/a/0", (2**20, 2**20), "f4", chunks=(8, 8))
    with refused("/data/a/0 has shape (1048576, 1048576), but holds 0 bytes"):
        read_weights("weights")


@pytest.mark.parametrize(
    "large",
    [linear("x", "y", 2**29), layer("Tile", "x", "y", f"tile_param {{ tiles: {2**29} }}")],
    ids=["weights", "top"],
)
def test_a_blob_larger_than_the_memory_is_refused_before_it_is_made(large, monkeypatch):
    monkeypatch.setattr("caffe_on_torch.limits.free_memory", lambda: 2**30)
    with refused("layer 'y'", "need 4.0 GiB, but only 1.0 GiB of memory is left"):
        build(layer("Input", "", "x", "input_param { shape { dim: [1, 2] } }") + large).evaluate()


def test_running_out_of_memory_is_one_message():
    write_project(
        NET + layer("Input", "", "x", f"input_param {{ shape {{ dim: {2**31 - 1} }} }}"), max_iter=1
    )
    done = cot(*TRAIN, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32)))
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Out of memory" in done.stderr.splitlines()[-1]
