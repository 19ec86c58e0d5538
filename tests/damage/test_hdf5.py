"""Files that HDF5's library would loop or crash on, and files that point to other files."""

import re
import struct
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe_on_torch as cot
from caffe_on_torch.proto.snapshots import read_solver_state, read_weights
from tests.data.samples import batches
from tests.helpers import build, layer, refused

ROWS = np.arange(70, dtype=np.float32)
DATA = layer("HDF5Data", "", "x", 'hdf5_data_param { source: "list.txt" batch_size: 70 }')
# In a process of its own, since a failure is a hang or a crash.
READ_EACH = """
import sys
from caffe_on_torch import CaffeError
from caffe_on_torch.data.hdf5 import HDF5Batches, Position
from caffe_on_torch.inspection import inspect
from caffe_on_torch.proto.snapshots import read_solver_state, read_weights

def read_data(path):
    next(HDF5Batches([path], ["x"], [()], 70, None).batches(Position()))

for path in sys.argv[2:]:
    try:
        globals()[sys.argv[1]](path)
        print(path, "was read")
    except CaffeError as error:
        print(error)
"""


def read_each(reader, paths):
    command = [sys.executable, "-c", READ_EACH, reader, *paths]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return dict(zip(paths, done.stdout.splitlines(), strict=True))


def write(path, content, **options):
    with h5py.File(path, "w", **options) as file:
        file.update(content)


def write_virtual(path, name, source, source_name, **options):
    layout = h5py.VirtualLayout(ROWS.shape, "f4")
    layout[:] = h5py.VirtualSource(source, source_name, ROWS.shape)
    with h5py.File(path, "w", **options) as file:
        file.create_virtual_dataset(name, layout)


def write_sound(reader, **options):
    """A file with a string, and with enough chunks for an index of two levels."""
    with h5py.File("sound.h5", "w", **options) as file:
        name = {"read_weights": "data/a/0", "read_solver_state": "history/0", "read_data": "x"}
        dataset = file.create_dataset(name[reader], data=ROWS, chunks=(1,))
        if reader == "read_weights":
            dataset.parent.attrs["name"] = "b"
        if reader == "read_solver_state":
            file.update({"iter": [1], "current_step": [0], "learned_net": "weights"})
    return Path("sound.h5").read_bytes()


def loops(content, base):
    """Each way to close a loop in the file: where, the new bytes, and the words that name it."""
    word = struct.Struct("<Q").pack
    for found in re.finditer(b"HEAP", content):
        free, data = struct.unpack_from("<2Q", content, found.start() + 16)
        yield base + data + free, word(free), "its free list is a loop"
    for found in re.finditer(b"GCOL", content):
        yield found.start() + 16, bytes(16), "an item has size 0"
        yield found.start() + 24, word(2**64 - 16), "an item has size"
    for found in re.finditer(b"TREE\0", content):
        at = found.start()
        yield at + 5, b"\1" + content[at + 6 : at + 32] + word(at - base), "it is not a tree"
    at = content.index(b"TREE\1\1")
    yield at + 48, word(at - base), "it is not a tree"
    yield at + 80, content[at + 48 : at + 56], "it is not a tree"


@pytest.mark.parametrize(
    ("reader", "base"),
    [("read_weights", 0), ("read_solver_state", 0), ("read_data", 0), ("read_data", 512)],
)
def test_every_loop_is_an_error(reader, base):
    content, expected = write_sound(reader, userblock_size=base), {"sound.h5": "was read"}
    for index, (at, new, phrase) in enumerate(loops(content, base)):
        Path(f"{index}.h5").write_bytes(content[:at] + new + content[at + len(new) :])
        expected[f"{index}.h5"] = phrase
    for path, message in read_each(reader, list(expected)).items():
        assert message.startswith(path)
        assert expected[path] in message


@pytest.mark.parametrize(("reader", "name"), [("read_weights", "data/a/0"), ("read_data", "x")])
def test_damaged_filters_are_errors(reader, name):
    with h5py.File("w.h5", "w") as file:
        file.create_dataset(name, data=ROWS, chunks=ROWS.shape, compression=4, fletcher32=True)
    content = Path("w.h5").read_bytes()
    code, size = content.index(b"deflate") - 8, content.index(b"TREE\1") + 24
    edits = {"szip.h5": (code, b"\4"), "nbit.h5": (code, b"\5"), "short.h5": (size, b"\2\0")}
    edits["wide.h5"] = content.index(struct.pack("<2I", len(ROWS), 4), code) + 2, b"\x80"
    for path, (at, new) in edits.items():
        Path(path).write_bytes(content[:at] + new + content[at + len(new) :])
    with open("wide.h5", "r+b") as file:  # the index's last key, by which the library would notice
        file.seek(size + 40)
        file.write(bytes(8))
    found = read_each(reader, ["w.h5", *edits])
    assert found.pop("w.h5") == "w.h5 was read"
    assert [x for x in found.values() if f"{name} is damaged" not in x] == []


@pytest.mark.parametrize("reader", ["read_weights", "read_solver_state"])
def test_a_damaged_type_of_text_is_an_error(reader):
    Path("w.h5").write_bytes(write_sound(reader).replace(b"\x19\1\1\0", b"\x19\x09\1\0"))
    assert "is not text" in read_each(reader, ["w.h5"])["w.h5"]


@pytest.mark.parametrize(
    ("reader", "kind"), [("read_weights", "read_weights"), ("inspect", "read_data")]
)
def test_a_loop_of_siblings_is_not_followed(reader, kind):
    content = bytearray(write_sound(kind))
    for found in re.finditer(b"TREE", bytes(content)):
        struct.pack_into("<Q", content, found.start() + 16, found.start())
    Path("w.h5").write_bytes(content)
    assert read_each(reader, ["w.h5"]) == {"w.h5": "w.h5 was read"}


def test_damage_is_found_in_the_files_that_data_comes_from():
    content = write_sound("read_data")
    at, new, phrase = next(loops(content, 0))
    Path("sound.h5").write_bytes(content[:at] + new + content[at + len(new) :])
    write("link.h5", {"x": h5py.ExternalLink("sound.h5", "x")})
    write_virtual("virtual.h5", "x", "sound.h5", "x")
    write_virtual("self.h5", "x", ".", "x")
    write_virtual("ping.h5", "x", "pong.h5", "x")
    write_virtual("pong.h5", "x", "ping.h5", "x")
    content = Path("virtual.h5").read_bytes()
    rank = content.index(b"sound.h5\0x\0") + 11 + 16 + 16  # past a selection, and into the next
    Path("rank.h5").write_bytes(content[:rank] + b"\xff" + content[rank + 1 :])
    Path("name.h5").write_bytes(content.replace(b"\0sound.h5\0x\0", b"\xff" * 12))
    paths = [f"{name}.h5" for name in ("link", "virtual", "self", "ping", "rank", "name")]
    found = read_each("read_data", paths)
    assert all("a checksum is wrong" in found[path] for path in ("rank.h5", "name.h5"))
    assert all(phrase in found[path] for path in ("link.h5", "virtual.h5"))
    assert all("takes its rows from itself" in found[path] for path in ("self.h5", "ping.h5"))


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_data_may_come_from_other_files(libver):
    Path("folder").mkdir()
    write("folder/rows.h5", {"group/x": ROWS})
    write("folder/link.h5", {"x": h5py.ExternalLink("rows.h5", "group/x")})
    write_virtual("folder/virtual.h5", "x", "rows.h5", "group/x", libver=libver)
    Path("list.txt").write_text("folder/link.h5 folder/virtual.h5")
    assert [batch["x"].tolist() for batch in batches(build(DATA), 2)] == [ROWS.tolist()] * 2


@pytest.mark.parametrize("way", ["link", "group", "soft", "virtual", "storage"])
@pytest.mark.parametrize(
    ("read", "group"), [(read_weights, "data/a"), (read_solver_state, "history")]
)
def test_a_snapshot_cannot_reach_into_other_files(way, read, group):
    write("other.h5", {"a/0": ROWS})
    ROWS.tofile("raw")
    write_virtual("w.h5", f"{group}/0" if way == "virtual" else "unread/0", "other.h5", "a/0")
    with h5py.File("w.h5", "r+") as file:
        file.update({"iter": [1], "current_step": [0]})
        if way == "link":
            file[f"{group}/0"] = h5py.ExternalLink("other.h5", "a/0")
        elif way == "group":
            file[group] = h5py.ExternalLink("other.h5", "a")
        elif way == "soft":
            file["unread/out"] = h5py.ExternalLink("other.h5", "a")
            file[f"{group}/0"] = h5py.SoftLink("/unread/out/0")
        elif way == "storage":
            file.create_dataset(f"{group}/0", ROWS.shape, "f4", external="raw")
    with refused("w.h5: cannot be read as", "links" if way == "soft" else "another file"):
        read("w.h5")


@pytest.mark.parametrize("target", ["/", "/data", "/data/a", "/data/a/b", "/absent"])
@pytest.mark.parametrize("soft", [False, True])
def test_a_link_that_leads_round_or_nowhere_is_an_error(target, soft):
    with h5py.File("w.h5", "w") as file:
        file["data/a/0"] = ROWS
        file["data/a/b"] = h5py.SoftLink(target) if soft or target not in file else file[target]
    with refused("w.h5: cannot be read as Caffe weights"):
        read_weights("w.h5")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_links_within_a_weight_file_are_followed(libver):
    with h5py.File("w.h5", "w", libver=libver) as file:
        file["data/a/0"] = ROWS
        file["data/hard"], file["data/soft"] = file["data/a"], h5py.SoftLink("/data/a")
    found = {name: blob.tolist() for name, (blob,) in cot.read_weights("w.h5").items()}
    assert found == dict.fromkeys(["a", "hard", "soft"], ROWS.tolist())
