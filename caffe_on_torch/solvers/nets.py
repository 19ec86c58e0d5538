"""Building the train and test nets that a solver names."""

import logging

from caffe_on_torch.data.lists import check_present
from caffe_on_torch.errors import DefinitionError, located
from caffe_on_torch.layers.data import PrefetchingSource
from caffe_on_torch.net import Net, NetBuilder
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.definitions import NetDefinition
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.text import Origin
from caffe_on_torch.rng import RandomStream

log = logging.getLogger(__name__)

_TRAIN_FIELDS = ("net", "net_param", "train_net", "train_net_param")


def build_nets(param: Message, origin: Origin, stream: RandomStream) -> tuple[Net, list[Net]]:
    """The train net and then the test nets, which is the order of their random numbers."""
    given = [field for field in _TRAIN_FIELDS if param.HasField(field)]
    if len(given) != 1:
        raise DefinitionError(
            f"{origin.name}: give exactly one of {', '.join(_TRAIN_FIELDS)}; "
            f"found {', '.join(given) or 'none'}."
        )
    train = (given[0], 0)
    tests = [(f, i) for f in ("test_net_param", "test_net") for i in range(len(getattr(param, f)))]
    if given[0] in ("net", "net_param"):
        tests += [train] * (len(param.test_iter) - len(tests))
    if len(param.test_iter) != len(tests) or len(param.test_state) not in (0, len(tests)):
        raise DefinitionError(
            f"{origin.at('test_iter')}: there are {len(tests)} test nets, {len(param.test_iter)} "
            f"test_iter and {len(param.test_state)} test_state. Give each test net a test_iter, "
            "and each or none a test_state."
        )
    if tests and param.test_interval <= 0:
        raise DefinitionError(f"{origin.at('test_iter')}: test nets need a positive test_interval.")

    definitions = {source: _definition(param, origin, *source) for source in [train, *tests]}

    def build(source: tuple[str, int], phase: int, overrides: list[Message]) -> Net:
        state = schema.NetState(phase=phase)
        for other in (definitions[source].param.state, *overrides):
            state.MergeFrom(other)
        return NetBuilder(definitions[source]).build_for(state, stream)

    def named(source: tuple[str, int]) -> str:
        field = source[0]
        return field if field.endswith("_param") else f"{field} file: {definitions[source].source}"

    log.info(f"Creating training net from {named(train)}")
    net, test_nets = build(train, schema.TRAIN, [param.train_state]), []
    for index, source in enumerate(tests):
        log.info(f"Creating test net (#{index}) specified by {named(source)}")
        test_nets.append(build(source, schema.TEST, param.test_state[index : index + 1]))
    return net, test_nets


def check_data(nets: list[Net]) -> None:
    """Find a missing file now, rather than hours into training."""
    for layer in (layer for net in nets for layer in net.layers):
        source = layer.batches.source if isinstance(layer, PrefetchingSource) else None
        if listed_files := getattr(source, "listed_files", None):
            with located(layer.place):
                check_present(listed_files())


def _definition(param: Message, origin: Origin, field: str, index: int) -> NetDefinition:
    nets = list(getattr(param, field)) if field.startswith("test") else [getattr(param, field)]
    if field.endswith("_param"):
        earlier = sum(len(net.layer) + len(net.layers) for net in nets[:index])
        return NetDefinition.from_message(nets[index], origin, f"{field}.", earlier)
    with located(origin.at(field, index)):
        return NetDefinition.from_file(nets[index])
