"""Describing a net or a solver from its prototxt, and listing what would stop it from running."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from caffe_on_torch.errors import CaffeError, DefinitionError, did_you_mean, located
from caffe_on_torch.files import StrPath
from caffe_on_torch.inspection.kinds import Report
from caffe_on_torch.inspection.lenient import Omission, read_leniently
from caffe_on_torch.inspection.outline import Outlined, outline
from caffe_on_torch.layers import LAYERS, Layer
from caffe_on_torch.net import NetBuilder
from caffe_on_torch.net.entries import Entry, filter_layers, insert_splits
from caffe_on_torch.net.wiring import Wiring
from caffe_on_torch.proto import forks, schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import Origin, format_prototxt, format_value
from caffe_on_torch.proto.upgrade import upgrade_solver
from caffe_on_torch.rng import RandomStream
from caffe_on_torch.solvers import SOLVERS
from caffe_on_torch.solvers.rates import Schedule


@dataclass(frozen=True)
class Choices:
    """Which of a file's nets to look at. With no phase: TEST, unless only TRAIN has a source."""

    phase: str | int | None = None
    level: int | None = None
    stages: Sequence[str] = ()
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)


def read_definition(path: StrPath) -> tuple[NetDefinition, list[Omission]]:
    """A net, even if it has fields or old types that we lack."""
    origin, omissions = read_leniently(path, param := schema.NetParameter())
    return _with_old_types(NetDefinition.from_message(param, origin), omissions), omissions


def _with_old_types(definition: NetDefinition, omissions: list[Omission]) -> NetDefinition:
    types = {(x.line, x.layer): x.layer_type for x in omissions if x.layer_type}
    for spec, line in zip(definition.param.layer, definition.places, strict=True):
        spec.type = types.get((line, spec.name), spec.type)
    return definition


def describe_net(path: StrPath, choices: Choices) -> Report:
    return _describe(*read_definition(path), choices)


def survey(
    definition: NetDefinition, omissions: list[Omission], choices: Choices
) -> tuple[Message, list[Outlined]]:
    """The NetState that was chosen, and its layers."""
    builder = NetBuilder(definition)
    level = definition.param.state.level if choices.level is None else choices.level
    phases = ["TEST", "TRAIN"] if choices.phase is None else [choices.phase]
    states = [builder.state(phase, level, choices.stages) for phase in phases]
    nets = [(state, filter_layers(builder.definition, state)) for state in states]
    state, entries = next((n for n in nets if any(not e.spec.bottom for e in n[1])), nets[0])
    tops = [name for entry in entries for name in entry.spec.top]
    for name in choices.shapes:
        if name not in tops:
            raise DefinitionError(
                f"{definition.source}: there is no blob {name!r} to give a shape to."
                + did_you_mean(name, tops)
            )
    lacking = {(omission.line, omission.layer) for omission in omissions}
    unreadable = [entry for entry in entries if (entry.line, entry.spec.name) in lacking]
    return state, outline(entries, choices.shapes, definition.shapeless, unreadable)


def _describe(definition: NetDefinition, omissions: list[Omission], choices: Choices) -> Report:
    state, rows = survey(definition, omissions, choices)
    problems = _listed(x for x in omissions if not x.layer_type)
    problems += [f"{row.entry.place}: {row.problem}" for row in rows if row.problem]
    unknown = [(r.entry.spec.type, r.entry.line) for r in rows if r.entry.spec.type not in LAYERS]
    *types, advice = str(forks.unknown_types(unknown, LAYERS)).split("\n")
    problems += types
    if not rows:
        problems.append("There is no layer for this phase, level and stages.")
    with _noting(problems):
        _check_wiring([row.entry for row in rows])

    notes = [advice] if unknown else []
    notes += [
        f"{row.entry.place}: {row.entry.spec.python_param.module}."
        f"{row.entry.spec.python_param.layer} was not imported. It must be on PYTHONPATH to run."
        for row in rows
        if row.entry.spec.type == "Python"
    ]
    layers = [
        {
            "name": row.entry.spec.name,
            "type": row.entry.spec.type,
            "bottoms": list(row.entry.spec.bottom),
            "tops": list(row.entry.spec.top),
            "shapes": row.shapes,
            "parameters": row.parameters,
            "flops": row.flops,
            "top_bytes": row.top_bytes,
        }
        for row in rows
    ]
    sizes = {k: [getattr(row, k) for row in rows] for k in ("parameters", "flops", "top_bytes")}
    totals = {key: sum(filter(None, values)) for key, values in sizes.items()}
    if not (is_complete := all(None not in values for values in sizes.values())):
        notes.append(
            "A ? cannot be known from this file. To see more, give the shapes of inputs or of "
            "unknown layers' tops, as in --shape data=1,3,224,224."
        )
    return {
        "name": definition.param.name,
        "phase": schema.enum_name(state, "phase"),
        "layers": layers,
        **totals,
        "parameter_bytes": 4 * totals["parameters"],
        "complete": is_complete,
        "notes": notes,
        "problems": problems,
    }


def _listed(omissions: Iterable[Omission]) -> list[str]:
    """Each reason once, at its first line."""
    lines: dict[str, list[str]] = {}
    for omission in omissions:
        lines.setdefault(omission.reason, []).append(omission.line)
    return [
        f"{first}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in lines.items()
    ]


def _check_wiring(entries: list[Entry]) -> None:
    wiring, stream = Wiring(), RandomStream(0)
    copies = [Entry(schema.clone(x.spec), x.line, list(x.loss_weights)) for x in entries]
    for entry in insert_splits(copies):
        with located(entry.place):
            wiring.add(Layer(entry.spec, stream), [()] * len(entry.spec.top), [], ())


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except CaffeError as error:
        problems.append(str(error))


def describe_solver(path: StrPath, choices: Choices) -> Report:
    """Its settings, and the net that it trains."""
    origin, omissions = read_leniently(path, param := schema.SolverParameter())
    problems = _listed(x for x in omissions if x.layer is None)
    with _noting(problems), located(origin.at("type")):
        upgrade_solver(param)
        SOLVERS.find(param.type)
    with _noting(problems), located(origin.at("lr_policy")):
        Schedule(param)

    state, net = param.train_state, None
    choices = replace(
        choices,
        phase="TRAIN" if choices.phase is None else choices.phase,
        level=state.level if choices.level is None and state.HasField("level") else choices.level,
        stages=[*state.stage, *choices.stages],
    )
    with _noting(problems):
        in_layers = [x for x in omissions if x.layer is not None]
        net = _describe(*_train_net(param, origin, in_layers), choices)
    settings = [
        {"field": descriptor.name, "value": _setting(descriptor, item)}
        for descriptor, value in param.ListFields()
        for item in (value if hasattr(value, "extend") else [value])
        if not descriptor.name.endswith("net_param")
    ]
    return {"type": param.type, "settings": settings, "problems": problems, "net": net}


def _setting(descriptor: Any, value: Any) -> str:
    if descriptor.message_type:
        return " ".join(["{", *map(str.strip, format_prototxt(value).splitlines()), "}"])
    return format_value(descriptor, value)


def _train_net(
    param: Message, origin: Origin, omissions: list[Omission]
) -> tuple[NetDefinition, list[Omission]]:
    for name in filter(param.HasField, ("net", "train_net", "net_param", "train_net_param")):
        if name.endswith("_param"):
            definition = NetDefinition.from_message(getattr(param, name), origin, f"{name}.")
            return _with_old_types(definition, omissions), omissions
        with located(origin.at(name)):
            return read_definition(getattr(param, name))
    raise DefinitionError(f'{origin.name}: it names no net to train. Add net: "FILE".')
