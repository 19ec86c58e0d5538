"""NetBuilder: from a definition to a Net."""

import logging
from collections.abc import Iterable, Sequence

from caffe_on_torch.blob import Blob
from caffe_on_torch.errors import DefinitionError, located
from caffe_on_torch.files import StrPath
from caffe_on_torch.layers import LAYERS, Layer
from caffe_on_torch.layers.forks.variants import layer_class
from caffe_on_torch.net.backward import plan_backward
from caffe_on_torch.net.differences import Differences
from caffe_on_torch.net.entries import Entry, filter_layers, insert_splits
from caffe_on_torch.net.graph import Graph
from caffe_on_torch.net.net import Net
from caffe_on_torch.net.params import ParamTable
from caffe_on_torch.net.weights import load, open_files
from caffe_on_torch.net.wiring import Wiring
from caffe_on_torch.proto import forks, schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import format_prototxt
from caffe_on_torch.rng import RandomStream

log = logging.getLogger(__name__)


class NetBuilder:
    """Builds nets from one definition: a prototxt's path, or a NetParameter."""

    def __init__(self, definition: StrPath | NetDefinition | Message) -> None:
        self.definition = NetDefinition.of(definition).with_input_shapes({})

    @classmethod
    def from_text(cls, prototxt: str) -> "NetBuilder":
        return cls(NetDefinition.from_text(prototxt))

    def build(
        self,
        phase: str | int = "TEST",
        level: int = 0,
        stages: Iterable[str] = (),
        *,
        outputs: Iterable[str] | None = None,
        seed: int | None = None,
    ) -> Net:
        """A net with its fillers' weights. `seed` gives Caffe's random numbers for that seed."""
        return self.build_for(self.state(phase, level, stages), RandomStream(seed), outputs)

    def state(
        self, phase: str | int = "TEST", level: int = 0, stages: Iterable[str] = ()
    ) -> Message:
        """The definition's NetState, with this phase and level, and these stages added."""
        number = schema.PHASES.get(phase.upper()) if isinstance(phase, str) else phase
        if number not in schema.PHASES.values():
            raise DefinitionError(f"the phase is {phase!r}; it must be TRAIN or TEST.")
        state = schema.clone(self.definition.param.state)
        state.MergeFrom(schema.NetState(phase=number, level=level, stage=_names(stages)))
        return state

    def filtered(self, state: Message) -> Message:
        """The NetParameter with only the layers that this NetState admits. Nothing is built."""
        param = schema.clone(self.definition.param)
        param.state.CopyFrom(state)
        del param.layer[:]
        param.layer.extend(entry.spec for entry in filter_layers(self.definition, state))
        return param

    def build_for(
        self,
        state: Message,
        stream: RandomStream,
        outputs: Iterable[str] | None = None,
        weights: Sequence[StrPath] = (),
        strict: bool = True,
    ) -> Net:
        """A net for exactly this NetState, which draws its random numbers from `stream`.

        `weights` are loaded as by `Net.load_weights`, but the fillers that they undo do not run.
        """
        param, source = self.definition.param, self.definition.source
        entries = filter_layers(self.definition, state)
        if not entries:
            raise DefinitionError(
                f"{source}: there is no layer for phase {schema.enum_name(state, 'phase')}, level "
                f"{state.level} and stages {list(state.stage)}. Check the file and its rules."
            )
        _log_definition(param, state, entries)
        # Before any layer opens its data, so that a net that cannot run says so first.
        forks.check_types(((entry.spec, entry.place) for entry in entries), LAYERS)

        entries = insert_splits(entries)
        with open_files(weights) as files:
            # With a seed, later numbers are Caffe's only if every filler draws its own.
            names = [] if stream.seeded else [entry.spec.name for entry in entries]
            replaced = {name for file in files for name in file.replaces(names)}
            wiring, params, layers = Wiring(), ParamTable(param.force_backward), []
            for entry in entries:
                with located(entry.place):
                    layers.append(self._add_layer(entry, state.phase, stream, wiring, replaced))
                    params.add(layers[-1])
            graph = wiring.finish()
            if outputs is not None:
                with located(source):
                    graph = graph.only(wiring.find(_names(outputs)))
            _log_graph(graph, layers, wiring, param.force_backward)
            if files:
                load(layers, files, graph if strict else None)
        return Net(param, source, state.phase, graph, layers, params.learnables)

    def _add_layer(
        self, entry: Entry, phase: int, stream: RandomStream, wiring: Wiring, replaced: set[str]
    ) -> Layer:
        spec = entry.spec
        log.info(f"Creating Layer {spec.name}")
        has_own_phase = spec.HasField("phase")
        spec.phase = spec.phase if has_own_phase else phase
        layer = layer_class(spec)(spec, stream)
        layer.place, layer.phase_is_fixed = entry.place, has_own_phase
        layer.awaits_weights = spec.name in replaced
        entry.check_counts(layer.top_count)
        if layer.is_loss and not spec.loss_weight:
            spec.loss_weight.append(1)
        weights = entry.loss_weights or list(spec.loss_weight)
        forced = self.definition.param.force_backward
        blocked = tuple(i for i, flag in enumerate(spec.propagate_down) if not (flag or forced))

        shapes = layer.build(*wiring.shapes(spec.bottom))
        wiring.add(layer, shapes, weights, blocked)

        for name in spec.bottom:
            log.info(f"{spec.name} <- {name}")
        for name in spec.top:
            log.info(f"{spec.name} -> {name}{' (in-place)' if name in spec.bottom else ''}")
        log.info(f"Setting up {spec.name}")
        for index, shape in enumerate(shapes):
            log.info(f"Top shape: {Blob(shape).shape_string()}")
            if any(weights[index : index + 1]):
                log.info(f"    with loss weight {weights[index]:g}")
        return layer


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _log_definition(param: Message, state: Message, entries: list[Entry]) -> None:
    if log.isEnabledFor(logging.INFO):
        shown = schema.NetParameter(name=param.name, state=state, layer=[e.spec for e in entries])
        log.info(f"Initializing net from parameters: \n{format_prototxt(shown).rstrip()}")


def _log_graph(graph: Graph, layers: list[Layer], wiring: Wiring, force_backward: bool) -> None:
    plan = plan_backward(graph, force_backward)
    running = {graph.nodes[index].layer for index in plan}
    for layer in reversed(layers):
        verb = "needs" if layer in running else "does not need"
        log.info(f"{layer.spec.name} {verb} backward computation.")
    for name in graph.outputs:
        log.info(f"This network produces output {name}")

    affected: dict[str, list[str]] = {}
    learns = force_backward or any(layer.training for layer in layers)
    for layer, sentence in Differences(graph, wiring.overwriters, plan if learns else None):
        affected.setdefault(f"{layer.spec.type}: {sentence}", []).append(layer.spec.name)
    for sentence, names in affected.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        log.warning(f"Difference from Caffe in layer {names[0]!r}{others}, {sentence}")
    log.info("Network initialization done.")
