"""The exceptions that bad input raises, and helpers for wording them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CaffeError(Exception):
    """Bad input. The message says where, what was found and what to do."""

    def locate(self, where: str) -> None:
        """Put `where` in front of the message."""
        self.args = (f"{where}: {self}",)


class DefinitionError(CaffeError):
    """A net or solver that cannot run as it is written, or not on the input that it was given."""


class WeightsError(CaffeError):
    """Weights or solver state that cannot be read, cannot be written, or do not fit the net."""


class DataError(CaffeError):
    """A database, record, label or mean file that cannot be used."""


class DivergenceError(CaffeError):
    """Training has reached a loss or weights that are not finite."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Add `where` to any CaffeError from the block, so inner code need not know its file."""
    try:
        yield
    except CaffeError as error:
        error.locate(where)
        raise
    except MemoryError as error:
        error.add_note(f"in {where}")
        raise


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, with a space before it; or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
