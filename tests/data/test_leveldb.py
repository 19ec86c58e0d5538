import gc
import tempfile
from pathlib import Path

import plyvel
import pytest

from caffe_on_torch.data.datum import encode_datum
from tests.compare import assert_close
from tests.data.samples import assert_copies_continue, batches
from tests.helpers import build, data_layer, images, refused

# LevelDB is the default backend.
LAYER = data_layer(transform="crop_size: 5 mirror: true").replace("backend: LMDB", "")


@pytest.fixture(autouse=True)
def database():
    """Records 0 to 4 in a table; the rest, and the deletion of record 2, only in the log."""
    with plyvel.DB("db", create_if_missing=True) as database:
        for index, image in enumerate(images(10)):
            database.put(b"%08d" % index, encode_datum(image, index))
            if index == 4:
                database.compact_range()
        database.delete(b"00000002")


def contents():
    return {file.name: file.read_bytes() for file in Path("db").iterdir()}


def test_batches_equal_caffes(assert_batches_match_caffe):
    assert_batches_match_caffe(LAYER)


def test_readers_share_a_locked_database_and_leave_it_untouched():
    with plyvel.DB("db"):
        # What a crash in mid-compaction leaves: tables with the numbers that LevelDB takes next.
        for number in range(10, 30):
            Path(f"db/{number:06}.ldb").write_bytes(b"left over")
        before = contents()
        first, second = build(LAYER, seed=1), build(LAYER, seed=1)
        assert_close(batches(first, 5), batches(second, 5), 0)
        assert contents() == before


def test_the_scratch_folder_goes_with_the_net(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = contents()
    net = build(LAYER)
    assert net()["label"].tolist() == [0, 1, 3, 4]
    assert len(list(tmp_path.iterdir())) == 2
    del net
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == ["db"]
    assert contents() == before


def test_a_copy_continues_from_the_same_place():
    assert_copies_continue(build(LAYER))


@pytest.mark.parametrize("pattern", ["*.ldb", "*.log", "MANIFEST-*"])
def test_damage_is_reported(pattern):
    (file,) = Path("db").glob(pattern)
    content = file.read_bytes()
    file.write_bytes(content[:20] + bytes(byte ^ 1 for byte in content[20:24]) + content[24:])
    with refused("layer 'data'", "db", "Corruption"):
        batches(build(LAYER), 3)


def test_wrong_backend_is_named():
    with refused("db is not an LMDB", "`backend` to LEVELDB"):
        build(data_layer())
    with refused(". is not a LevelDB"):
        build(LAYER.replace('"db"', '"."'))
