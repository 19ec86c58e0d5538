"""Reading and writing whole files, with errors that a user can act on."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from caffe_on_torch.errors import CaffeError

StrPath: TypeAlias = str | os.PathLike[str]


def working_directory_hint(path: StrPath) -> str:
    """Caffe resolves paths from the working directory, not from the file that names them."""
    return "" if Path(path).is_absolute() else f" Relative paths start from {Path.cwd()}."


@contextmanager
def reading(path: StrPath, error: type[CaffeError]) -> Iterator[Path]:
    """Turn the block's failure to read `path` into `error`."""
    if "\0" in os.fspath(path):
        raise error(f"{path!r}: a path cannot hold a zero byte. In a prototxt, write \\ as \\\\.")
    try:
        yield Path(path)
    except OSError as cause:
        raise error(
            f"{path}: cannot be read: {cause.strerror or cause}.{working_directory_hint(path)}"
        ) from None


@contextmanager
def writing(path: StrPath, error: type[CaffeError]) -> Iterator[None]:
    """Turn the block's failure to write `path` into `error`."""
    try:
        yield
    except OSError as cause:
        reason = os.strerror(cause.errno) if cause.errno else cause
        raise error(f"{path}: cannot be written: {reason}.{working_directory_hint(path)}") from None


def scratch_beside(target: Path) -> Path:
    """A new hidden name in the same folder, from which a rename is atomic."""
    return target.parent / f".{secrets.token_hex(6)}.partial"


@contextmanager
def replacing(path: StrPath, error: type[CaffeError]) -> Iterator[Path]:
    """Yield a scratch path to write; on success it takes the place of `path`, whole and flushed."""
    target = Path(os.path.realpath(path))
    scratch = scratch_beside(target)
    with writing(path, error):
        if os.path.exists(path) and not os.path.isfile(path):
            yield Path(path)  # a pipe or a device, such as /dev/stdout
            return
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "read-only")
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
            flush_folder(target.parent)
        finally:
            scratch.unlink(missing_ok=True)


def flush_folder(folder: Path) -> None:
    """Make a rename outlast a power cut, on the systems that have a way to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
