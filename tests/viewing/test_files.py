"""`cot inspect`, on files of numbers."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest

from caffe_on_torch import Solver
from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.writers import write_database
from caffe_on_torch.inspection import inspect
from caffe_on_torch.inspection.statistics import Statistics
from caffe_on_torch.proto import binary, schema
from caffe_on_torch.proto.stored import StoredBlob
from tests.data.samples import encoded, picture
from tests.export.cases import export, write_net
from tests.helpers import COT, images, linear
from tests.parity import input_layer
from tests.project import write_project
from tests.viewing.names import AWKWARD


def blob(values):
    return binary.blob_message(StoredBlob(np.asarray(values, np.float32)))


def weights_of(values, name="ip"):
    return schema.NetParameter(name="#", layer=[{"name": name, "blobs": [blob(values)]}])


def test_statistics_are_numpys_over_the_finite_values():
    values = np.random.RandomState(0).normal(1e4, 0.01, 200_003).astype(np.float32)
    values[[5, 70_000, 70_001, 9, 199_999]] = np.nan, np.inf, -np.inf, 0, 0
    finite = values[np.isfinite(values)].astype(float)
    moments = {name: getattr(finite, name)() for name in ("min", "max", "mean", "std")}
    assert Statistics(values).summary() == pytest.approx(moments | {"zeros": 2, "nan": 1, "inf": 2})
    assert Statistics(values[10:60_000]).summary()["std"] == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_the_three_files_of_a_snapshot(suffix, run):
    write_project(snapshot_format="HDF5" if suffix else None)
    solver = Solver.from_file("solver.prototxt")
    solver.step(2)
    solver.snapshot()
    model, state = (f"snap_iter_2.{kind}{suffix}" for kind in ("caffemodel", "solverstate"))
    row = next(row for row in inspect(model)["blobs"] if row["layer"] == "conv")
    weight = solver.net.conv.weight.detach()
    assert (row["shape"], row["min"]) == ((4, 3, 3, 3), weight.min().item())
    report = inspect(state)
    assert (report["kind"], report["iteration"], report["learned_net"]) == (
        "solver state",
        2,
        model,
    )
    assert len(report["history"]) == len(solver.net.learnables)
    assert inspect("snap_iter_2.runstate")["snapshot"] == [model, state]
    Path(model).unlink()
    assert "not beside it" in run("inspect", "snap_iter_2.runstate").out


def test_nans_are_a_problem_and_json_stays_strict(run):
    binary.write_net("weights", weights_of([np.nan, np.inf]))
    report = json.loads(run("inspect", "weights", "--json").out, parse_constant=pytest.fail)
    assert report["blobs"][0]["mean"] is None
    assert "Blob 0 of layer 'ip' has 1 NaN and 1 infinite" in run("inspect", "weights").out


@pytest.mark.parametrize("name", AWKWARD)
def test_names_in_weights_stay_text(name, run):
    binary.write_net("weights", weights_of([1], name))
    assert run("inspect", "weights").out.splitlines()[1].startswith(f"{AWKWARD[name]} ")


def test_weights_means_and_databases_do_not_import_torch():
    binary.write_net("weights", weights_of([1, 2]))
    with h5py.File("weights.h5", "w") as file:
        file["data/ip/0"] = [1.0]
    write_database("db", "LMDB", [(b"0", encode_datum(images(1)[0], 0))])
    for arguments in (["weights"], ["weights", "--text"], ["weights.h5"], ["db"]):
        command = [sys.executable, "-X", "importtime", *COT[1:], "inspect", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("form", ["legacy", "shaped", "doubles", "npy"])
def test_a_mean_gives_its_channels(form):
    mean = np.ones((1, 3, 40, 40), np.float32) * np.float32([104.3333, 117, 123])[:, None, None]
    if form == "npy":
        np.save("mean.npy", mean[0])
        Path("mean.npy").rename("mean")
    elif form == "doubles":
        message = schema.BlobProto(shape={"dim": mean.shape}, double_data=mean.ravel().tolist())
        binary.write_net("mean", message)
    else:
        binary.write_blob("mean", StoredBlob(mean, legacy=form == "legacy"))
    assert [c["mean"] for c in inspect("mean")["channels"]] == pytest.approx([104.3333, 117, 123])


@pytest.mark.parametrize("kind", ["LMDB", "LevelDB"])
def test_a_database_is_sampled_from_end_to_end(kind, run):
    values = [encode_datum(image, i // 100) for i, image in enumerate(images(300))]
    values += [
        encode_datum(np.zeros((2, 1, 1), np.float32), 3),
        schema.Datum(data=encoded(picture((4, 5, 3))), encoded=True, label=3).SerializeToString(),
        b"\xff",
    ]
    write_database("db", kind.upper(), [(b"%03d" % i, value) for i, value in enumerate(values)])
    whole, part = inspect("db"), inspect("db", records=30)
    assert (whole["kind"], whole["records"], whole["last_key"]) == (kind, 303, "302")
    assert [tuple(row.values()) for row in whole["images"]] == [
        ((3, 6, 7), "bytes", 300),
        ((2, 1, 1), "floats", 1),
        ((3, 4, 5), "encoded", 1),
    ]
    assert [row["records"] for row in whole["labels"]] == [100, 100, 100, 2]
    assert "1 of 303 records cannot be read. First, db, record '302'" in run("inspect", "db").out
    assert part["sampled"] == 30 and {row["label"] for row in part["labels"]} >= {0, 1, 2}


def test_hdf5_data_lists_its_datasets():
    with h5py.File("data.h5", "w") as file:
        file["data"] = np.zeros((4, 2), np.float32)
    assert inspect("data.h5")["datasets"] == [{"name": "data", "shape": (4, 2), "type": "float32"}]


@pytest.mark.parametrize(
    ("content", "arguments", "phrase"),
    [
        (b"", [], "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", [], "Git LFS pointer"),
        (weights_of([1] * 9).SerializeToString()[:-3], [], "cut short"),
        (weights_of([1] * 9).SerializeToString()[:-3], ["--text"], "cannot be read as a NetP"),
        ('name: "x"'.encode("utf-16"), [], "UTF-16"),
        (b'layer { name: "x"', [], "x.caffemodel:1: "),
        (b"\x89HDF\r\n\x1a\n", [], "cannot be read"),
        (b"\x93NUMPY\x01", [], "cannot be read as an array"),
        (b"\x93NUMPY\x01", ["--text"], "no text form"),
        (b"caffe-on-torch run state 1 x\n", [], "damaged"),
        (b"", ["--text", "--json"], "not both"),
        (b"", ["--shape", "data=1,x"], "is not like"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_get_a_message(content, arguments, phrase, run):
    Path("x.caffemodel").write_bytes(content)
    assert phrase in run("inspect", "x.caffemodel", *arguments, status=1).err


def test_other_things_are_named_for_what_they_are(run):
    Path("log").write_text("I0102 19:22:09.995635 23791 solver.cpp:1] Solving\nmax_iter: 5\n")
    assert "use `cot plot`" in run("inspect", "log", status=1).err
    assert "not an LMDB or a LevelDB" in run("inspect", ".", status=1).err
    assert "cannot be read" in run("inspect", "absent", status=1).err


def test_other_programs_files_are_not_called_damaged(run):
    write_net(input_layer({"x": (1, 2)}) + linear("x", "y"))
    Path("out.gz").write_bytes(gzip.compress(Path("net.caffemodel").read_bytes()))
    Path("out.png").write_bytes(cv2.imencode(".png", images(1, (2, 2))[0])[1])
    kinds = {".onnx": "an ONNX model", ".npz": "a zip archive", ".safetensors": "a .safetensors"}
    for suffix in kinds:
        export(suffix)
    for suffix, kind in (kinds | {".gz": "compressed with gzip", ".png": "a picture"}).items():
        assert f"this is {kind}" in run("inspect", f"out{suffix}", status=1).err


EDGES = [0, -0.0, 1, 0.1, 1e6, 1234567, 1e-5, 1e-40, 1e-45, 3.4028235e38, np.inf, -np.inf, np.nan]
ANY_BITS = np.random.RandomState(0).randint(2**32, size=300, dtype=np.uint32).view(np.float32)
FORKS_FIELDS = b"\xf8\x7f\x07" + b"\xfd\x7fabcd" + b"\xf9\x7fabcdefgh" + b"\xfa\x7f\x02\x08\x01"
MESSAGES = {
    "weights": weights_of([*EDGES, *ANY_BITS], 'a"\n模').SerializeToString(),
    "old weights": schema.NetParameter(
        layers=[{"type": "LRN", "lrn_param": {"alpha": 1e-4}, "blobs": [{"double_data": [0.1]}]}]
    ).SerializeToString(),
    "a fork's weights": weights_of([1]).SerializeToString() + FORKS_FIELDS + b"\xfa\x7f\x02\xff!",
    "state": schema.SolverState(iter=3, learned_net="a", history=[blob([2])]).SerializeToString(),
    "mean": schema.BlobProto(num=1, channels=1, height=1, width=1, data=[7.5]).SerializeToString(),
}


@pytest.mark.parametrize("case", MESSAGES)
def test_text_is_what_caffes_protobuf_prints(case, caffe, run):
    message = {"state": "SolverState", "mean": "BlobProto"}.get(case, "NetParameter")
    Path("file").write_bytes(MESSAGES[case])
    theirs = caffe("viewing.as_text", content=MESSAGES[case], message=message)
    assert run("inspect", "-text", "file").out == theirs


def test_text_of_the_zoos_models_is_what_caffes_protobuf_prints(zoo, live_caffe, run):
    paths = [path for path in zoo.rglob("*.caffemodel") if path.stat().st_size < 10**6]
    assert len(paths) > 5
    for path in paths:
        theirs = live_caffe("viewing.as_text", content=path.read_bytes(), message="NetParameter")
        assert run("inspect", "-text", path).out.splitlines() == theirs.splitlines(), path


def test_text_stops_quietly_when_the_pipe_closes():
    binary.write_net("weights", weights_of(np.arange(100_000)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COT, "inspect", "weights", "--text"], **pipes) as process:
        assert process.stdout.readline() == b'name: "#"\n'
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("flag", ["--text", "--json"])
def test_a_full_disk_under_stdout_gets_a_message(flag):
    binary.write_net("weights", weights_of([1]))
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*COT, "inspect", "weights", flag], stdout=full, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (1, b"Error: No space left on device.\n")


def test_a_damaged_npy_header_is_named(run):
    np.save("mean.npy", np.ones((3, 2, 2)))
    Path("mean.npy").write_bytes(Path("mean.npy").read_bytes().replace(b"}  ", b"}) "))
    assert "mean.npy: cannot be read as an array" in run("inspect", "mean.npy", status=1).err


def test_a_stray_byte_for_an_enum_is_named():
    Path("net").write_bytes(b"layer { phase: \xbe }")
    assert "not valid UTF-8" in str(inspect("net")["problems"])


def test_hdf5_data_lists_nested_datasets_once():
    with h5py.File("data.h5", "w") as file:
        file["b"], file["a/x"] = np.ones(2), np.ones((3, 1), "u1")
        file["a/back"] = file["/"]
    rows = [tuple(row.values()) for row in inspect("data.h5")["datasets"]]
    assert rows == [("a/x", (3, 1), "uint8"), ("b", (2,), "float64")]
