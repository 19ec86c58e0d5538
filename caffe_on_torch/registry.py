"""Tables from the names that prototxt files use to the code behind them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from caffe_on_torch.errors import DefinitionError, did_you_mean

T = TypeVar("T")
Entry = TypeVar("Entry", bound=Callable[..., Any])


class Registry(Mapping[str, T]):
    """A mapping that a decorator fills. `kind` is what errors call its keys."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """A decorator that files a class or function under `name`, which must be new."""

        def add(entry: Entry) -> Entry:
            if name in self._entries:
                raise ValueError(f"the {self.kind} {name!r} is already registered")
            self._entries[name] = entry
            return entry

        return add

    def find(self, name: str) -> T:
        """The entry for a name that a user wrote."""
        if name not in self._entries:
            raise DefinitionError(
                f"unknown {self.kind} {name!r}.{did_you_mean(name, self)} Known: {', '.join(self)}."
            )
        return self[name]

    def __getitem__(self, name: str) -> T:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries))

    def __len__(self) -> int:
        return len(self._entries)
