"""An .npz of blobs. Nothing in it is ever unpickled."""

import tokenize
import zipfile
import zlib
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.errors import DataError
from caffe_on_torch.files import StrPath, reading

# NumPy reads an array's header as Python source.
NPY_DAMAGE = (tokenize.TokenError, SyntaxError, TypeError, OverflowError, EOFError, ValueError)
_DAMAGE = (zipfile.BadZipFile, zlib.error, RuntimeError, MemoryError, *NPY_DAMAGE)


class Dump:
    """Reads each array only when it is asked for."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        with reading(path, DataError) as file:
            try:
                self._archive = zipfile.ZipFile(file)
            except _DAMAGE:
                raise DataError(
                    f"{path}: this is not a whole .npz file. Write it with numpy.savez."
                ) from None
        members = self._archive.namelist()
        self.names = {name.removesuffix(".npy"): None for name in members if name.endswith(".npy")}

    def read(self, name: str) -> NDArray[Any]:
        try:
            with reading(self.path, DataError), self._archive.open(f"{name}.npy") as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            if array.dtype.kind not in "biuf":
                raise ValueError(f"it holds {array.dtype}")
        except _DAMAGE as error:
            raise DataError(
                f"{self.path}: {name!r} cannot be read as an array of numbers: {error}. "
                "Save each blob's `.data`."
            ) from None
        return array

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._archive.close()
