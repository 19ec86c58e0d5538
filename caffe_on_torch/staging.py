"""Writing several files of one folder so that all of them appear, or none."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from caffe_on_torch.files import flush_folder


class Stage:
    """Files are written in the folder `.NAME.partial`, marked as whole, and then moved out.

    What a killed process left there is dropped without the mark, and finished with it. The mark
    is a file because mounted object stores cannot rename a folder.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self._partial = folder / f".{name}.partial"
        self._mark = self._partial / "whole"

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a folder to write in. Its files then appear in the order of their names."""
        with self._lock():
            self._clear()
            self._partial.mkdir(exist_ok=True)
            try:
                yield self._partial
                self._mark.touch()
                flush_folder(self._partial)
            finally:
                self._clear()

    def recover(self) -> None:
        if self._mark.exists():
            with self._lock():
                self._clear()

    def _clear(self) -> None:
        if self._mark.exists():
            for file in sorted(set(self._partial.iterdir()) - {self._mark}):
                file.replace(self.folder / file.name)
            flush_folder(self.folder)
            self._mark.unlink()
        shutil.rmtree(self._partial, ignore_errors=True)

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
