"""Caffe's tools: what they write is compared with what its own write."""

import logging
import os
import pty
import struct
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
from caffe_on_torch.cli.main import main

from caffe_on_torch.data import writers
from caffe_on_torch.data.datum import decode_datum
from caffe_on_torch.data.stores import open_store, write_lmdb
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.text import parse_prototxt
from tests.compare import assert_close
from tests.data.samples import batches, write_pictures
from tests.helpers import COT, build, data_layer, images, layer, linear, make_lmdb, messages
from tests.reference.packing import seeded

SHAPES = [(6, 7, 3), (9, 5, 1), (16, 12, 4), (6, 7, 3)]
RESIZE = "-resize_height 5 --resize_width=8"
CONVERT = "convert_imageset pictures/ list.txt"


@pytest.fixture
def run(capsys, monkeypatch):
    """Run a command line in this process. Gives its log, or with `fails` all of its stderr."""
    log = logging.getLogger("caffe_on_torch")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr("caffe_on_torch.allocator.keep_freed_memory", lambda: None)
    level = log.level

    def run(line, fails=False):
        if not fails:
            main(line.split())
            return messages(capsys.readouterr().err)
        before = sorted(os.listdir())
        with pytest.raises(SystemExit, match="1"):
            main(line.split())
        assert sorted(os.listdir()) == before
        return capsys.readouterr().err

    yield run
    log.setLevel(level)


def records(path, backend="LMDB"):
    return [list(record) for record in open_store(path, backend).records()]


def write_mnist(count=5, labels=5):
    Path("images").write_bytes(
        struct.pack(">4I", 2051, count, 2, 4) + images(count, (2, 4)).tobytes()
    )
    Path("labels").write_bytes(struct.pack(">2I", 2049, labels) + bytes(labels * [7]))


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-gray",
        "-gray -nogray --encoded=false -shuffle=0",
        f"--gray=True -check_size {RESIZE}",
        "-encoded",
        "-encoded -gray",
        "-encode_type bmp",
        f"-encode_type=bmp -gray {RESIZE}",
    ],
)
def test_imageset_records_equal_caffes(flags, caffe, run):
    write_pictures(SHAPES)
    Path("pictures/2.png").write_text("damaged")
    with Path("list.txt").open("a") as file:
        file.write("absent.png 1\n0.png -3\n")
    arguments = f"{CONVERT} theirs -backend leveldb {flags}".split()
    theirs = caffe("data.records", arguments=arguments, path="theirs")
    log = run(f"{CONVERT} ours {flags}")
    assert records("ours") == theirs["records"]
    assert (log[0], log[-1]) == (theirs["log"][0], theirs["log"][-1])
    assert "Left out 2 of 6 files, which cannot be read." in log


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_caffe_reads_what_we_write(backend, live_caffe, run):
    write_pictures(SHAPES)
    live_caffe("data.run_tool", arguments=f"{CONVERT} theirs -encoded {RESIZE}".split())
    run(f"{CONVERT} db -backend {backend} -encoded {RESIZE}")
    run(f"compute_image_mean -backend {backend} db mean")
    transform = 'mean_file: "mean"'
    prototxt = data_layer(transform=transform).replace("LMDB", backend.upper())
    expected = live_caffe("nets.batches", prototxt=prototxt, phase="TEST", seed=1, count=1)
    assert_close(batches(build(data_layer("theirs", 4, transform)), 1), expected["batches"], 0)
    assert abs(expected["batches"][0]["data"].mean(0)).max() < 1e-4


def test_files_of_the_encode_type_are_copied(run):
    write_pictures(SHAPES)
    run(f"{CONVERT} db -encode_type PNG")
    stored = schema.Datum.FromString(records("db")[2][1]).data
    assert stored == Path("pictures/2.png").read_bytes()


def test_shuffle_keeps_each_image_with_its_label(run):
    write_pictures([(2, 2, 3)] * 40)
    run(f"{CONVERT} plain")
    run(f"{CONVERT} mixed -shuffle")
    plain, mixed = ([(key[9:], value) for key, value in records(db)] for db in ("plain", "mixed"))
    assert mixed != plain and sorted(mixed) == sorted(plain)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{CONVERT} pictures", "pictures already exists"),
        (f"{CONVERT} absent/db", "absent/db: cannot be written"),
        (f"{CONVERT} db -check_size -encoded", "image 1.png: the image has shape [3, 9, 5]"),
        (f"{CONVERT} db -resize_width 4", "resize_height and resize_width are 0 and 4"),
        (f"{CONVERT} db -encode_type docx", "cannot encode the image as 'docx'"),
        (f"{CONVERT} db -backend rocks", "'rocks' is not one of"),
        (f"{CONVERT} db -gray=maybe", "--gray is 'maybe'"),
        (f"{CONVERT} db -nogray=true", "write --gray=true or --gray=false"),
        (f"{CONVERT} db -grey", "Did you mean 'gray'"),
        (CONVERT, "Missing argument 'DB_NAME'"),
        ("convert_imageset pictures list.txt db", "needs its final slash"),
        ("compute_image_mean absent mean", "no database folder 'absent'"),
        ("convert_mnist_data labels images db", "labels: not a file of MNIST images"),
        ("convert_mnist_data images labels db", "5 images, but labels has 4 labels"),
        ("convert_mnist_data short labels db", "short: the file is too short"),
        ("convert_cifar_data . . lmdb", "data_batch_1.bin: the file has 0 bytes"),
        ("upgrade_net_proto_text list.txt out", "list.txt:1"),
        ("upgrade_net_proto_binary images out", "images: cannot be read as a binary net"),
        ("extract_features w n a,b db 1 lmdb", "2 blobs and 1 databases"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(line, message, run):
    write_pictures(SHAPES)
    write_mnist(labels=4)
    Path("short").write_bytes(Path("images").read_bytes()[:-1])
    Path("data_batch_1.bin").touch()
    assert message in run(line, fails=True)


@pytest.mark.parametrize("backend", ["LMDB", "LEVELDB"])
def test_databases_are_written_in_bounded_memory(backend, monkeypatch):
    monkeypatch.setattr(writers, "TRANSACTION_BYTES", 2**21)
    tracemalloc.start()
    try:
        made = ((b"%03d" % i, bytes([i]) * 2**17) for i in range(256))
        writers.write_database("db", backend, made)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**23
    assert [value[-1] for _, value in open_store("db", backend).records()] == list(range(256))


@pytest.mark.parametrize(
    "items",
    [lambda: images(7), lambda: seeded((7, 2, 3, 4), 0), lambda: images(70_000, (1, 1, 2)) | 0xF0],
    ids=["bytes", "floats", "sums_past_24_bits"],
)
def test_mean_equals_caffes(items, caffe, run):
    make_lmdb("db", items())
    theirs = caffe("data.written", arguments=["compute_image_mean", "db", "mean"], path="mean")
    Path("mean").unlink(missing_ok=True)
    assert run("compute_image_mean db mean") == theirs["log"][1:]
    assert Path("mean").read_bytes() == theirs["file"]


def test_mean_needs_images_of_one_shape(run):
    write_lmdb("db", [])
    assert "has no records" in run("compute_image_mean db mean", fails=True)
    make_lmdb("db", [*images(2), *images(1, (3, 7, 6))])
    assert "record '00000002': the image has shape" in run("compute_image_mean db m", fails=True)


def test_mnist_records_equal_caffes(caffe, run):
    write_mnist()
    line = "convert_mnist_data images labels {} --backend=leveldb"
    theirs = caffe("data.records", arguments=line.format("theirs").split(), path="theirs")
    log = run(line.format("ours"))
    assert records("ours", "LEVELDB") == theirs["records"]
    assert [x for x in log if "Opened" not in x] == theirs["log"][1:]


def test_cifar_records_equal_caffes(live_caffe, run):
    for seed, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        with open(f"{name}.bin", "wb") as file:
            for item in (0, 9998):  # the rest is a hole of zeros
                file.seek(3073 * item)
                file.write(images(2, (3073,), seed + item) % 128)
    Path("theirs").mkdir()
    live_caffe("data.run_tool", arguments=["convert_cifar_data", ".", "theirs", "leveldb"])
    run("convert_cifar_data . . leveldb")
    for name in ("cifar10_train_leveldb", "cifar10_test_leveldb"):
        stores = (open_store(path, "LEVELDB").records() for path in (name, f"theirs/{name}"))
        assert sum(ours == theirs for ours, theirs in zip_longest(*stores)) == (
            50_000 if "train" in name else 10_000
        )


@pytest.fixture
def model():
    make_lmdb("db", images(5))
    prototxt = data_layer(batch_size=2) + linear("data", "y") + layer("ReLU", "y", "y")
    prototxt += layer("Reshape", "data", "five", "reshape_param { shape { dim: [0, 3, 2, 3, 7] } }")
    Path("net").write_text(prototxt)
    build(prototxt, seed=1).save("weights")


def test_features_equal_caffes(model, caffe, run, device):
    mode = "GPU 0" if device.type == "cuda" else "CPU"
    log = run(f"extract_features weights net data,label,y data,label,y 3 lmdb {mode}")
    for name in ("data", "label", "y"):
        arguments = f"extract_features weights net {name} their_{name} 3 leveldb".split()
        theirs = caffe("data.records", arguments=arguments, path=f"their_{name}")
        assert set(theirs["log"][-2:]) <= set(log)
        if name != "y":
            assert records(name) == theirs["records"]
    ours, expected = (
        {k: decode_datum(v)[0] for k, v in r} for r in (records("y"), theirs["records"])
    )
    assert np.any(list(expected.values()))
    assert_close(ours, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("labels out", "no blob 'labels'. Did you mean 'label'?"),
        ("y,label out,db", "db already exists"),
        ("y,label out,./out", "is named 2 times"),
        ("y,five a,b", "'five' has shape [2, 3, 2, 3, 7]"),
    ],
)
def test_bad_features_leave_nothing_behind(arguments, message, model, run):
    assert message in run(f"extract_features weights net {arguments} 1 lmdb", fails=True)


OLD_NETS = {
    "v0": 'input: "x" input_dim: [1, 2, 3, 4] layers { bottom: "x" top: "y" layer { name: "c" '
    'type: "conv" num_output: 2 kernelsize: 1 blobs_lr: 2 blobs { num: 1 data: [0.1, 2] } } }',
    "v1": 'name: "n" layers { name: "d" type: DATA top: "x" data_param { scale: 0.1 } } layers { '
    'name: "f" type: INNER_PRODUCT bottom: "x" top: "y" blobs { width: 2 data: [0.1, 2] } }',
    "current": 'layer { name: "r" type: "ReLU" bottom: "x" top: "x" }',
}


@pytest.mark.parametrize(
    ("tool", "text"),
    [
        *[
            pytest.param(f"net_proto_{form}", text, id=f"{form}-{name}")
            for form in ("text", "binary")
            for name, text in OLD_NETS.items()
        ],
        pytest.param("solver_proto_text", "base_lr: 0.01 solver_type: ADAM", id="solver"),
    ],
)
def test_upgraded_files_equal_caffes(tool, text, caffe, run):
    Path("old").write_text(text)
    if "binary" in tool:
        parse_prototxt(text, net := schema.NetParameter())
        Path("old").write_bytes(net.SerializeToString())
    theirs = caffe("data.written", arguments=[f"upgrade_{tool}", "old", "new"], path="new")
    Path("new").unlink(missing_ok=True)
    log = run(f"upgrade_{tool} old new")
    assert Path("new").read_bytes() == theirs["file"]
    assert log == [line for line in theirs["log"] if line.startswith(("Wrote", "File already"))]


def test_upgrading_refuses_to_drop_a_forks_fields(run):
    net = schema.NetParameter()
    net.layers.add(name="f").MergeFromString(b"\xa0\x1f\x01")  # field 500
    Path("old").write_bytes(net.SerializeToString())
    assert "layer 'f' has a type or fields" in run("upgrade_net_proto_binary old old", fails=True)
    assert Path("old").read_bytes() == net.SerializeToString()


def test_tools_do_not_import_torch():
    write_pictures(SHAPES)
    write_mnist()
    Path("old").write_text(OLD_NETS["v1"])
    lines = [
        "--help",
        f"{CONVERT} a {RESIZE}",
        "compute_image_mean a",
        "convert_mnist_data images labels b",
        "upgrade_net_proto_text old new",
    ]
    code = f"""
import sys
from caffe_on_torch.cli.main import main
for line in {lines}: main(line.split())
assert "torch" not in sys.modules"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "convert_cifar_data" in done.stdout and "\x1b" not in done.stderr


def test_a_terminal_shows_a_progress_bar():
    write_pictures(SHAPES)
    ours, theirs = pty.openpty()
    command = [*COT, *f"{CONVERT} db".split()]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal says that it has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert b"Converting" in shown and b"1/4" in shown


def test_names_are_bytes_in_any_locale():
    write_pictures(SHAPES[:2])
    names = ["é.png".encode(), "é.png".encode("latin-1")]
    for old, new in zip(sorted(os.listdir(b"pictures")), names, strict=True):
        os.rename(b"pictures/" + old, b"pictures/" + new)
    Path("list.txt").write_bytes(b"".join(name + b" 1\n" for name in names))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    subprocess.run([*COT, *f"{CONVERT} db".split()], env=os.environ | ascii_only, check=True)
    assert [key[9:] for key, _ in records("db")] == names


def test_the_mean_never_replaces_its_database(run):
    make_lmdb("db", images(3))
    before = Path("db/data.mdb").read_bytes()
    assert "a file of the database" in run("compute_image_mean db db/data.mdb", fails=True)
    run("compute_image_mean db db/mean.binaryproto")
    assert Path("db/data.mdb").read_bytes() == before
