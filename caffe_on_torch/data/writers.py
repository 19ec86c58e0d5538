"""Writing databases that Caffe reads, in bounded memory."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeAlias

import lmdb

from caffe_on_torch.data.datum import Record
from caffe_on_torch.errors import DataError
from caffe_on_torch.extras import require
from caffe_on_torch.files import StrPath, scratch_beside, writing
from caffe_on_torch.proto.wire import Chunk

log = logging.getLogger(__name__)

Commit: TypeAlias = Callable[[list[Record]], None]
Put: TypeAlias = Callable[[bytes, Chunk], None]

TRANSACTION_BYTES = 2**25
_RECORD_OVERHEAD = 200  # of the Python objects that wait for a commit


@contextmanager
def _lmdb(folder: Path) -> Iterator[Commit]:
    def commit(records: list[Record]) -> None:
        while True:
            try:
                with environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(records)
                return
            except lmdb.MapFullError:
                environment.set_mapsize(2 * environment.info()["map_size"])

    try:
        # Caffe reads only version 0 of the format.
        with lmdb.open(str(folder), lib_version=0, lock=False, sync=False) as environment:
            yield commit
            environment.sync(True)
    except lmdb.Error as error:
        raise OSError(error) from None


@contextmanager
def _leveldb(folder: Path) -> Iterator[Commit]:
    plyvel = require("plyvel", "leveldb")

    def commit(records: list[Record]) -> None:
        with database.write_batch(sync=True) as batch:
            for key, value in records:
                batch.put(key, value)

    try:
        with plyvel.DB(os.fsencode(folder), create_if_missing=True, block_size=2**16) as database:
            yield commit
    except plyvel.Error as error:
        raise OSError(error) from None


_BACKENDS: dict[str, Callable[[Path], AbstractContextManager[Commit]]] = {
    "LMDB": _lmdb,
    "LEVELDB": _leveldb,
}


@contextmanager
def _buffered(folder: Path, backend: str) -> Iterator[Put]:
    waiting: list[Record] = []
    size = 0

    def put(key: bytes, value: Chunk) -> None:
        nonlocal size
        waiting.append((key, value))
        size += len(value) + _RECORD_OVERHEAD
        if size >= TRANSACTION_BYTES:
            commit(waiting)
            waiting.clear()
            size = 0

    with _BACKENDS[backend](folder) as commit:
        yield put
        commit(waiting)


@contextmanager
def extended_database(path: StrPath, backend: str) -> Iterator[Put]:
    """Yield a function that adds a record to a database, which is created if it is missing."""
    with writing(path, DataError), _buffered(Path(path), backend) as put:
        yield put


@contextmanager
def new_database(path: StrPath, backend: str) -> Iterator[Put]:
    """Likewise, but `path` must be free, and the database appears there only once it is whole."""
    if os.path.lexists(path):
        raise DataError(f"{path} already exists. Remove it, or choose another name.")
    target = Path(path).absolute()
    scratch = scratch_beside(target)
    with writing(path, DataError):
        scratch.mkdir()
        try:
            with _buffered(scratch, backend) as put:
                yield put
            scratch.rename(target)  # fails if a database has appeared there meanwhile
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_database(path: StrPath, backend: str, records: Iterable[Record]) -> None:
    """Fill a `new_database`, logging progress as Caffe's tools do."""
    count = 0
    with new_database(path, backend) as put:
        log.info(f"Opened {backend.lower()} {path}")
        for count, (key, value) in enumerate(records, 1):
            put(key, value)
            if count % 1000 == 0:
                log.info(f"Processed {count} files.")
    if count % 1000:
        log.info(f"Processed {count} files.")
