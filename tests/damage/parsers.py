"""Every parser that we wrote, with sound inputs for it and ways to damage them.

Each entry of PARSERS writes its samples in the working directory, and returns their bytes and a
function that parses the file at INPUT.
"""

import json
import re
import struct
from contextlib import suppress
from pathlib import Path

import click
import cv2
import h5py
import numpy as np
from caffe_on_torch.cli import flags
from caffe_on_torch.cli.main import cot

from caffe_on_torch import CaffeError, Solver, read_weights
from caffe_on_torch.curves.runs import read_runs
from caffe_on_torch.curves.sheet import format_csv
from caffe_on_torch.data import classics
from caffe_on_torch.data.datum import decode_datum, encode_datum
from caffe_on_torch.data.hdf5 import HDF5Batches, Position, read_row_shapes
from caffe_on_torch.data.lists import read_image_list
from caffe_on_torch.data.window_file import read_window_file
from caffe_on_torch.inspection import inspect
from caffe_on_torch.inspection.dumps import Dump
from caffe_on_torch.proto import binary, freeform, schema, snapshots
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.stored import StoredBlob
from caffe_on_torch.proto.text import block_text, format_prototxt, read_prototxt
from caffe_on_torch.proto.upgrade import upgrade_solver
from caffe_on_torch.solvers import side_file
from tests.helpers import images
from tests.project import NET, write_project
from tests.solvers.runs import BUSY, BUSY_NET

INPUT = "input"

OLD_NETS = [
    """input: "x" input_dim: 1 input_dim: 3 input_dim: 8 input_dim: 8  # V1
    layers { name: 'c' type: CONVOLUTION bottom: "x" top: "c" blobs_lr: 1 weight_decay: [1, 0]
      param: "w" convolution_param < num_output: 0x2; kernel_size: 3, bias_term: 1 > }
    layers { name: "d" type: DATA top: "d" data_param { source: "a\\x41" "b" scale: - 2.5f } }""",
    """input: "x" input_shape { dim: [1, 3, 8, 8] }  # V0
    layers { layer { name: "p" type: "padding" pad: 1 } bottom: "x" top: "p" }
    layers { layer { name: "c" type: "conv" num_output: 2 kernelsize: 3 } bottom: "p" top: "c" }
    layers { layer { name: "m" type: "pool" pool: MAX stride: 2 } bottom: "c" top: "m" }""",
]


def prototxt():
    def parse():
        with suppress(CaffeError):
            solver = schema.SolverParameter()
            read_prototxt(INPUT, solver)
            upgrade_solver(solver)
        format_prototxt(NetDefinition.from_file(INPUT).param)

    solver = write_project(solver_type="ADAM", net_param=f"{{ {OLD_NETS[0]} }}")
    return [text.encode() for text in (NET, solver, *OLD_NETS)], parse


def _snapshot(**fields):
    write_project(**fields)
    state = Solver.from_file("solver.prototxt").snapshot()
    return [Path(name).read_bytes() for name in (state, state.replace("solverstate", "caffemodel"))]


def _read_snapshot():
    with suppress(CaffeError):
        snapshots.read_solver_state(INPUT)
    with suppress(CaffeError):
        read_weights(INPUT)  # which leaves large blobs in the file at first
    snapshots.read_weights(INPUT)


def wire():
    def parse():
        for read in (binary.read_blob, binary.read_net):
            with suppress(CaffeError):
                read(INPUT)
        _read_snapshot()

    binary.write_blob("mean", StoredBlob(np.ones((1, 2, 2, 3), np.float32), legacy=True))
    blob = {"shape": {"dim": [2]}, "double_data": [1, 2], "double_diff": [3, 4]}
    old = schema.NetParameter(layers=[{"name": "a", "blobs": [blob]}, {"layer": {"blobs": [blob]}}])
    return [*_snapshot(), Path("mean").read_bytes(), old.SerializeToString()], parse


def hdf5_snapshot():
    with h5py.File("other.h5", "w") as file:
        file.create_dataset("data/a/0", data=np.arange(70.0), chunks=(1,))
        file.create_dataset("data/a/1", data=np.arange(9), compression="gzip", fletcher32=True)
        file["data/a"].attrs["name"] = "b"
        file["data/c/0"] = h5py.SoftLink("/data/a/1")
    return [*_snapshot(snapshot_format="HDF5"), Path("other.h5").read_bytes()], _read_snapshot


def run_state():
    def parse():
        with suppress(CaffeError):
            side_file.read(INPUT)
        # With a true checksum, which would otherwise stop all damage at the door.
        Path("sealed").write_bytes(side_file.with_header(Path(INPUT).read_bytes()))
        side_file.read("sealed")

    write_project(BUSY_NET, **BUSY)
    whole = side_file.beside(Solver.from_file("solver.prototxt").snapshot()).read_bytes()
    array = {"$array": {"$bytes": "AAAAAAAAAAA="}, "dtype": "<i4", "shape": [2, 1]}
    short = json.dumps({"snapshot": ["a", "b"], "ranks": [{"seed": 1, "parts": {"x": array}}]})
    return [whole, whole.partition(b"\n")[2], short.encode()], parse


def own_options():
    def parse():
        defaults = {"size": int, "rate": 0.5, "on": False, "name": "", "steps": [int]}
        blocks = {"inner": {"k": 1}, "filler": schema.FillerParameter()}
        for spec in NetDefinition.from_file(INPUT).param.layer:
            freeform.read_options(block_text(spec, "my_param"), defaults | blocks)

    text = b"""layer { type: "Mine" my_param { size: 3 rate: 1e-2f on: true name: "a" 'b' # c
        steps: [1, 2] steps: 3 inner < k: 0x10 > filler { std: 2 variance_norm: FAN_IN } } }"""
    return [text], parse


def hdf5_data():
    def parse():
        source = HDF5Batches([INPUT], ["x", "y"], read_row_shapes(INPUT, ["x", "y"]), 2, 1)
        next(source.batches(Position()))

    with h5py.File("rows.h5", "w") as file:
        file["y"] = np.arange(5.0)
        file.create_dataset("x", data=images(5, (2, 3)), compression="gzip")
    with h5py.File("chunks.h5", "w") as file:
        file.create_dataset("x", data=np.ones((70, 2), "f4"), chunks=(1, 2), maxshape=(None, 2))
        file["y"] = np.arange(70)
    with h5py.File("links.h5", "w") as file:
        file["y"] = h5py.ExternalLink("rows.h5", "y")
        layout = h5py.VirtualLayout((5, 2, 3), "u1")
        layout[:] = h5py.VirtualSource("rows.h5", "x", layout.shape)
        file.create_virtual_dataset("x", layout)
    return [Path(f"{name}.h5").read_bytes() for name in ("rows", "chunks", "links")], parse


def datum():
    (image,) = images(1, (3, 2, 4))
    png = cv2.imencode(".png", image.T)[1].tobytes()
    samples = [encode_datum(image, 1), encode_datum(image.astype(np.float32), 2)]
    samples.append(schema.Datum(data=png, encoded=True).SerializeToString())
    return samples, lambda: decode_datum(Path(INPUT).read_bytes())


def image_list():
    samples = ["a.png 0\nb c.jpg\t12\r\n\n猫.png 3e+00 \n", "\ufeffa.png\nb.png\n"]
    return [text.encode() for text in samples], lambda: read_image_list(INPUT)


def window_file():
    entry = b"# 0\na.png\n3\n40\n50\n2\n1 0.9 1 2 10 20\n0 0.1 3 4 30 31\n"
    return [entry, entry * 3], lambda: read_window_file(INPUT, "", 0.5, 0.5)


def idx_and_cifar():
    def parse():
        for axes in (1, 3):
            with suppress(CaffeError):
                classics._read_idx(INPUT, axes, "items").sum()
        classics._read_cifar(Path(INPUT))

    pixels = struct.pack(">4I", 0x803, 2, 3, 4) + bytes(range(24))
    return [pixels, struct.pack(">2I", 0x801, 2) + b"\1\2", bytes(3073)], parse


def command_line():
    def parse():
        # The system cannot pass a zero byte in an argument, but a flag file can hold one.
        words = Path(INPUT).read_text(errors="surrogateescape").replace("\0", "").split()
        for arguments in (words, ["train", f"--flagfile={INPUT}"]):
            with suppress(click.UsageError):
                flags.respell(arguments, cot.commands.values())

    Path("more").write_text("# flags\n--gpu=0\n")
    samples = [
        b"train -solver a --stage=x,y -level -2 -nologtostderr -v 3 -- b",
        b"--shuffle=true\n--nogray\n--flagfile=more\n--resize_width=4\n",
    ]
    return samples, parse


def training_log():
    messages = [
        "Iteration 0, Testing net (#1)",
        "    Test net output #0: a b = 0.5",
        "Test loss: 1.#QNAN",
        "Iteration 20 (3.1 iter/s, 6s/20 iters), loss = 2e-05",
        "    Train net output #0: loss = -nan (* 0.3 = inf loss)",
        "Iteration 20, lr = 0.01",
        "Resuming from x.solverstate",
        "Iteration 10, Testing net",
        "Test score #0: 0.25",
    ]
    text = "".join(f"I0102 03:04:05.678901  42 solver.cpp:218] {line}\n" for line in messages)
    return [text.encode(), text.encode() * 2], lambda: format_csv(read_runs([INPUT], "run"))


def blob_dump():
    def parse():
        with Dump(INPUT) as dump:
            for name in dump.names:
                dump.read(name)

    np.savez("plain.npz", a=np.ones((2, 3), "f4"), b=np.arange(3))
    np.savez_compressed("small.npz", a=np.ones((2, 3), "f4").T)
    return [Path(f"{name}.npz").read_bytes() for name in ("plain", "small")], parse


def inspected_file():
    np.save("mean.npy", np.ones((3, 2, 2)))
    samples = [x for make in (prototxt, wire, hdf5_data, run_state) for x in make()[0]]
    return [*samples, Path("mean.npy").read_bytes()], lambda: json.dumps(inspect(INPUT))


PARSERS = {
    make.__name__: make
    for make in (
        *(prototxt, wire, hdf5_snapshot, hdf5_data, datum, run_state, own_options),
        *(image_list, window_file, idx_and_cifar, command_line),
        *(training_log, blob_dump, inspected_file),
    )
}

_NUMBERS = [b"0", b"-1", b"2147483648", b"1e39", b"1e999", b"nan", b"9" * 5000, b"0x", b"[]", b'""']
_PIECES = [
    *(bytes([byte]) for byte in b"\0\1\x7f\x80\xff\n\r\"'\\#{}<>[]:,-/"),
    *(b"\xff\xff\xff\x7f", b"\xff" * 9 + b"\1", bytes(8), b"\xef\xbb\xbf", b"null", b"\\U"),
]


def _rewired(content, random):
    """An HDF5 file with a few words changed. Most edits that move bytes stop at its header."""
    words = np.frombuffer(content, "<u8", len(content) // 8).copy()
    used = np.flatnonzero(words)
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.choice(used)
        match random.randrange(4):
            case 0:
                words[at] = random.choice([0, 1, 2**64 - 16, *words[max(at - 8, 0) : at + 8]])
            case 1:
                words[at] = 8 * random.choice(used[max(used.searchsorted(at) - 8, 0) :][:16])
            case _:
                words.view(np.uint8)[8 * at + random.randrange(8)] ^= 1 << random.randrange(8)
    return words.tobytes() + content[words.nbytes :]


def damaged(samples, random):
    """One of the samples after a few random edits."""
    content = random.choice(samples)
    if content.startswith(b"\x89HDF") and random.randrange(4):
        return _rewired(content, random)
    for _ in range(random.choice([1, 1, 1, 2, 3, 8])):
        start = random.randint(0, len(content))
        end = start + random.choice([0, 1, 1, 2, 4, 8, 40])
        match random.randrange(8):
            case 0:
                new, end = b"", random.choice([end, end, len(content)])
            case 1 | 2:
                new = random.randbytes(end - start)
            case 3 | 4:
                new = random.choice(_PIECES)
                end = random.choice([start, start + len(new), start + len(new)])
            case 5:
                new = content[start:end] * random.choice([2, 2, 50, 2000])
            case 6:
                new = random.choice(samples)[random.randint(0, len(content)) :][:60]
            case _:
                number = re.compile(rb"[0-9][0-9.]*").search(content, start)
                (start, end), new = number.span() if number else (0, 0), random.choice(_NUMBERS)
        content = content[:start] + new + content[end:]
    return content
