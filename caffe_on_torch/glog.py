"""The log in glog's format, which tools that read Caffe's logs expect."""

import atexit
import functools
import getpass
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TextIO

from caffe_on_torch.errors import CaffeError

log = logging.getLogger("caffe_on_torch")


class GlogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created)
        return (
            f"{record.levelname[0]}{when:%m%d %H:%M:%S.%f} {record.process:5} "
            f"{record.filename}:{record.lineno}] {record.getMessage()}"
        )


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, as the progress bar replaces it.
        with ignoring_write_errors():
            print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def ignoring_write_errors() -> Iterator[None]:
    """Around a write to stderr. A run outlives its terminal, and the pipe of `cot train | tee`."""
    try:
        yield
    except OSError:
        forgive(sys.__stderr__)


@functools.cache
def forgive(stream: TextIO) -> None:
    """At exit, drop what this stream cannot write. Python would make the exit status 120."""

    @atexit.register
    def _() -> None:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def start(log_dir: str | None, minloglevel: int) -> None:
    log.handlers[:] = [_StderrHandler()]
    log.setLevel(logging.INFO + 10 * min(max(minloglevel, 0), 2))
    if log_dir:
        log.addHandler(_file_handler(Path(log_dir)))
    for handler in log.handlers:
        handler.setFormatter(GlogFormatter())


def _file_handler(folder: Path) -> logging.Handler:
    """A file and a link to it, under the names that Caffe gives them."""
    who = f"{socket.gethostname()}.{getpass.getuser()}"
    name = f"caffe.{who}.log.INFO.{datetime.now():%Y%m%d-%H%M%S}.{os.getpid()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(folder / name, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise CaffeError(f"--log_dir {folder}: cannot be written: {error.strerror}.") from None
    link = folder / "caffe.INFO"
    with suppress(OSError):  # not every file system has links
        if link.is_symlink():
            link.unlink()
        link.symlink_to(name)
    return handler
