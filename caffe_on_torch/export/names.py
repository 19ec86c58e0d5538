"""Caffe's names, which may be any text and may repeat, as names that a format accepts."""

import keyword
import unicodedata
from collections.abc import Iterable


class Names:
    """Gives out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys([*taken, ""], 1)

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 1
        return name


class Identifiers(Names):
    """Names for Python source."""

    def new(self, wanted: str) -> str:
        # Python compares identifiers in this form, and mangles those with two leading underscores.
        letters = unicodedata.normalize("NFKC", wanted)
        name = "".join(c if f"_{c}".isidentifier() else "_" for c in letters).strip("_")
        if not name.isidentifier():
            name = f"x{name}"
        return super().new(f"{name}_" if keyword.iskeyword(name) else name)
