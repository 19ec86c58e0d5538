"""Databases of records, read in key order."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import lmdb

from caffe_on_torch.data.datum import Image, Record, decode_datum
from caffe_on_torch.data.writers import extended_database
from caffe_on_torch.errors import DataError
from caffe_on_torch.extras import require
from caffe_on_torch.files import StrPath, working_directory_hint


class RecordStore(Protocol):
    path: str

    def records(self, after: bytes | None = None, views: bool = False) -> Iterator[Record]:
        """(key, value) pairs from the first key, or the one following `after`, to the last.

        With `views`, a value may be mapped memory, which lasts only as long as the store.
        """

    def keys(self) -> list[bytes]:
        """All keys, in order."""


def open_store(path: str, backend: str) -> RecordStore:
    """`backend` is LMDB or LEVELDB, as in `data_param`."""
    if not os.path.isdir(path):
        raise DataError(
            f"there is no database folder {path!r}.{working_directory_hint(path)} "
            "Create it, or correct the path."
        )
    return LmdbStore(path) if backend == "LMDB" else LevelDbStore(path)


def record_place(store: RecordStore, key: bytes) -> str:
    return f"{store.path}, record {key.decode(errors='replace')!r}"


def decode_record(store: RecordStore, color: bool | None, record: Record) -> tuple[Image, int]:
    try:
        return decode_datum(record[1], color)
    except DataError as error:
        error.locate(record_place(store, record[0]))
        raise


def cycle(store: RecordStore, after: bytes | None = None, views: bool = False) -> Iterator[Record]:
    """The store's records without end: Caffe has no epochs."""
    if after is not None:
        yield from store.records(after, views)
    while True:
        record = None
        for record in store.records(views=views):
            yield record
        if record is None:
            raise DataError(f"{store.path}: the database has no records. Create it again.")


class LmdbStore:
    # py-lmdb opens a database only once in a process, and TRAIN and TEST often share one.
    _open: ClassVar[MutableMapping[tuple[int, int], Any]] = weakref.WeakValueDictionary()
    _opening = threading.Lock()

    def __init__(self, path: str) -> None:
        self.path = path
        self._folder = Path(path).absolute()
        file = self._folder / "data.mdb"
        if not file.is_file():
            advice = "Set `backend` to LEVELDB." if (self._folder / "CURRENT").exists() else ""
            raise DataError(f"{path} is not an LMDB: it has no data.mdb. {advice}".strip())
        status = file.stat()
        with self._opening:
            identity = (status.st_dev, status.st_ino)
            self._environment = self._open.get(identity) or self._connect(status.st_size)
            self._open[identity] = self._environment

    def _connect(self, size: int) -> Any:
        try:
            # Without a lock file, so that read-only folders work.
            environment = lmdb.open(str(self._folder), readonly=True, lock=False)
        except lmdb.Error as error:
            advice = " Close your own lmdb.open() of it first." * ("already open" in str(error))
            problem = str(error).rstrip(".")
            raise DataError(
                f"{self.path} cannot be opened as an LMDB: {problem}.{advice}"
            ) from None
        # Reading a mapped page past the end of the file would kill the process.
        needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        if size < needed:
            environment.close()
            raise DataError(
                f"{self.path}: data.mdb is cut short: it has {size} of {needed} bytes. "
                "Copy or create it again."
            )
        return environment

    def __reduce__(self) -> tuple[Any, ...]:
        return LmdbStore, (str(self._folder),)

    def keys(self) -> list[bytes]:
        try:
            with self._environment.begin() as transaction:
                return list(transaction.cursor().iternext(values=False))
        except lmdb.Error as error:
            raise DataError(f"{self.path}: the database is damaged: {error}.") from None

    def records(self, after: bytes | None = None, views: bool = False) -> Iterator[Record]:
        try:
            with self._environment.begin(buffers=views) as transaction:
                cursor = transaction.cursor()
                if cursor.first() if after is None else cursor.set_range(after + b"\0"):
                    for key, value in cursor:
                        yield bytes(key), value
        except lmdb.Error as error:
            raise DataError(f"{self.path}: the database is damaged: {error}.") from None


class LevelDbStore:
    """LevelDB locks and rewrites any folder that it opens, even to read.

    So it is given a scratch folder, with links to the tables and copies of the small files.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._folder = Path(path).absolute()
        if not (self._folder / "CURRENT").is_file():
            if (self._folder / "data.mdb").exists():
                raise DataError(
                    f"{path} is an LMDB, but is opened as LevelDB. Set `backend` to LMDB."
                )
            raise DataError(f"{path} is not a LevelDB: it has no file named CURRENT.")
        plyvel = require("plyvel", "leveldb")
        scratch = tempfile.mkdtemp(prefix="caffe-on-torch-")
        opened: list[Any] = []
        weakref.finalize(self, self._close, opened, scratch, os.getpid())
        try:
            for file in self._folder.iterdir():
                if file.suffix in (".ldb", ".sst"):
                    # LevelDB reads either suffix, but writes only .ldb: never through a link.
                    Path(scratch, f"{file.stem}.sst").symlink_to(file)
                elif file.suffix == ".log" or file.name.startswith(("CURRENT", "MANIFEST-")):
                    shutil.copyfile(file, Path(scratch, file.name))
            opened.append(plyvel.DB(scratch, paranoid_checks=True, max_open_files=100))
        except (plyvel.Error, OSError) as error:
            raise DataError(f"{path} cannot be opened as a LevelDB: {error}.") from None
        (self._database,) = opened

    @staticmethod
    def _close(opened: list[Any], scratch: str, process: int) -> None:
        if process == os.getpid():
            for database in opened:
                database.close()
            shutil.rmtree(scratch, ignore_errors=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return LevelDbStore, (str(self._folder),)

    def keys(self) -> list[bytes]:
        return [key for key, _ in self.records()]

    def records(self, after: bytes | None = None, views: bool = False) -> Iterator[Record]:
        start = None if after is None else after + b"\0"
        try:
            yield from self._database.iterator(start=start, verify_checksums=True, fill_cache=False)
        except require("plyvel", "leveldb").Error as error:
            raise DataError(f"{self.path}: the database is damaged: {error}.") from None


def write_lmdb(path: StrPath, records: Iterable[Record]) -> None:
    """Add records to an LMDB, which is created if it is missing."""
    with extended_database(path, "LMDB") as put:
        for key, value in records:
            put(key, value)
