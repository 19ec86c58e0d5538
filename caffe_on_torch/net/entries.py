"""The list of layers that a net is built from: filtered by state, with Splits inserted."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from caffe_on_torch.errors import DefinitionError, did_you_mean
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.schema import Message


@dataclass
class Entry:
    """A layer's definition, and where it was written."""

    spec: Message
    line: str
    # These can differ from the spec's, which keeps the form that Caffe saves.
    loss_weights: list[float]

    @property
    def place(self) -> str:
        return f"{self.line}: layer {self.spec.name!r} ({self.spec.type})"

    def check_counts(self, top_count: int) -> None:
        spec = self.spec
        for field, given, wanted, kind in (
            ("propagate_down", spec.propagate_down, len(spec.bottom), "bottom"),
            ("loss_weight", self.loss_weights, top_count, "top"),
        ):
            if len(given) not in (0, wanted):
                raise DefinitionError(
                    f"there are {len(given)} values of {field} for {wanted} {kind}s. "
                    "Give none, or one for each."
                )


def filter_layers(definition: NetDefinition, state: Message) -> list[Entry]:
    """Copies of the layers whose include and exclude rules admit this NetState."""
    entries = []
    for spec, line in zip(definition.param.layer, definition.places, strict=True):
        entry = Entry(schema.clone(spec), line, list(spec.loss_weight))
        if spec.include and spec.exclude:
            raise DefinitionError(f"{entry.place}: it has both include and exclude. Use one kind.")
        matched = any(_meets(state, rule) for rule in spec.include or spec.exclude)
        if matched == bool(spec.include):
            entries.append(entry)
    return entries


def _meets(state: Message, rule: Message) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def insert_splits(entries: list[Entry]) -> list[Entry]:
    """Give every top one reader, under Caffe's names. Rewrites the entries' bottoms."""
    # A top is (layer index, top index); an explicit loss weight counts as one of its uses.
    uses: Counter[tuple[int, int]] = Counter()
    producers: dict[str, tuple[int, int]] = {}
    sources = []
    for index, entry in enumerate(entries):
        for name in entry.spec.bottom:
            if name not in producers:
                raise DefinitionError(
                    f"{entry.place}: no earlier layer has the top {name!r}."
                    + (did_you_mean(name, producers) or " Check the order and the include rules.")
                )
        sources.append([producers[name] for name in entry.spec.bottom])
        uses.update(sources[-1])
        producers.update({name: (index, top) for top, name in enumerate(entry.spec.top)})
        uses.update((index, top) for top, weight in enumerate(entry.loss_weights) if weight)

    result = []
    branches: dict[tuple[int, int], Iterator[str]] = {}
    for index, entry in enumerate(entries):
        for position, source in enumerate(sources[index]):
            if source in branches:
                entry.spec.bottom[position] = next(branches[source])
        result.append(entry)
        for top in range(len(entry.spec.top)):
            if uses[index, top] > 1:
                split = _split(entry, top, uses[index, top])
                branches[index, top] = iter(split.spec.top[bool(split.loss_weights) :])
                result.append(split)
    return result


def _split(producer: Entry, top: int, count: int) -> Entry:
    """The Split after a top. A loss weight moves to its first branch."""
    blob = producer.spec.top[top]
    name = f"{blob}_{producer.spec.name}_{top}_split"
    spec = schema.LayerParameter(
        name=name, type="Split", bottom=[blob], top=[f"{name}_{k}" for k in range(count)]
    )
    if any(producer.loss_weights[top : top + 1]):
        spec.loss_weight.extend([producer.loss_weights[top]] + [0] * (count - 1))
        producer.loss_weights[top] = 0
        producer.spec.ClearField("loss_weight")
    return Entry(spec, producer.line, list(spec.loss_weight))
