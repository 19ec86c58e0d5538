"""Databases of records, read in key order."""

import threading
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import lmdb

from caffe_on_torch.errors import DataError
from caffe_on_torch.files import StrPath, working_directory_hint

Record = tuple[bytes, bytes]


class RecordStore(Protocol):
    path: str

    def records(self, after: bytes | None = None) -> Iterator[Record]:
        """(key, value) pairs from the first key, or the one following `after`, to the last."""


def open_store(path: str, backend: str) -> RecordStore:
    """`backend` is LMDB or LEVELDB, as in `data_param`."""
    if not path or not Path(path).is_dir():
        raise DataError(
            f"there is no database folder {path!r}.{working_directory_hint(path)} "
            "Create it, or correct `source`."
        )
    if backend == "LMDB":
        return LmdbStore(path)
    if Path(path, "data.mdb").exists():
        raise DataError(f"{path} is an LMDB, but is opened as LevelDB. Add `backend: LMDB`.")
    raise DataError(f"{path}: LevelDB is not supported. Convert the data to LMDB.")


def cycle(store: RecordStore, after: bytes | None = None) -> Iterator[Record]:
    """The store's records without end: Caffe has no epochs."""
    if after is not None:
        yield from store.records(after)
    while True:
        record = None
        for record in store.records():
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
            advice = "Use `backend: LEVELDB`." if (self._folder / "CURRENT").exists() else ""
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
            raise DataError(f"{self.path} cannot be opened as an LMDB: {error}.") from None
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

    def records(self, after: bytes | None = None) -> Iterator[Record]:
        try:
            with self._environment.begin() as transaction:
                cursor = transaction.cursor()
                if cursor.first() if after is None else cursor.set_range(after + b"\0"):
                    yield from cursor
        except lmdb.Error as error:
            raise DataError(f"{self.path}: the database is damaged: {error}.") from None


def write_lmdb(path: StrPath, records: Iterable[Record]) -> None:
    """Write records to an LMDB in the version of the format that Caffe reads."""
    try:
        with (
            lmdb.open(str(path), map_size=2**40, lib_version=0, lock=False) as environment,
            environment.begin(write=True) as transaction,
        ):
            transaction.cursor().putmulti(records)
    except (lmdb.Error, OSError) as error:
        raise DataError(f"{path}: cannot be written: {error}.") from None
