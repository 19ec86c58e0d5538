import pytest

from benchmarks.generated import deploy_net
from benchmarks.nets import CASES
from caffe_on_torch import NetBuilder


@pytest.mark.parametrize("name", CASES)
def test_the_benchmarks_generated_net_does_the_work_of_the_real_one(name, zoo):
    def work(definition):
        graph = NetBuilder(definition).build().graph
        nodes = [
            node for node in graph.nodes if node.layer.spec.type in ("Convolution", "InnerProduct")
        ]
        return [(node.layer.weight.shape, graph.values[node.tops[0]].shape[1:]) for node in nodes]

    case = CASES[name]
    assert work(deploy_net(case.architecture, case.image)) == work(zoo / case.deploy)
