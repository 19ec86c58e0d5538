"""Writing several files of one folder so that all of them appear, or none."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from caffe_on_torch.files import flush_folder


class Stage:
    """Files are written in `.NAME.partial`, which becomes `.NAME.whole`, and then move out.

    The first rename decides: what a killed process left is dropped before it, and finished after.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self._partial, self._whole = (folder / f".{name}.{x}" for x in ("partial", "whole"))

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a folder to write in. Its files then appear in the order of their names."""
        with self._lock():
            self._move_out()
            shutil.rmtree(self._partial, ignore_errors=True)
            self._partial.mkdir()
            try:
                yield self._partial
                self._partial.rename(self._whole)
            finally:
                shutil.rmtree(self._partial, ignore_errors=True)
            flush_folder(self.folder)
            self._move_out()

    def recover(self) -> None:
        if self._whole.exists():
            with self._lock():
                self._move_out()

    def _move_out(self) -> None:
        if self._whole.exists():
            for file in sorted(self._whole.iterdir()):
                file.replace(self.folder / file.name)
            flush_folder(self.folder)
            self._whole.rmdir()

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Two runs may have been given one name. Not every file system can lock."""
        with ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                with suppress(OSError):
                    descriptor = os.open(self.folder, os.O_RDONLY)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
