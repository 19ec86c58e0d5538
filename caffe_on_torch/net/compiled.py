"""Running stretches of a graph through torch.compile."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.errors import CaffeError
from caffe_on_torch.net.graph import Graph, Node
from caffe_on_torch.net.program import Program


def compile_stretches(plain: Graph, tuned: Graph) -> Graph:
    """Make one node of each run of nodes that suits the compiler. The rest are those of `tuned`.

    The two graphs have the same nodes, but `plain` leaves the choice of kernels to the compiler.
    """
    nodes: list[Node] = []
    for places, stretch in plain.stretches(_suits_compiler):
        if stretch:
            nodes.append(stretch.as_node(_Stretch(Program(stretch))))
        else:
            nodes += [tuned.nodes[index] for index in places]
    return replace(tuned, nodes=tuple(nodes))


def _suits_compiler(node: Node) -> bool:
    # Layers with labels or indices stay outside, where they can still name a bad one. That also
    # keeps out the recurrent layers, whose every time step would be compiled apart.
    return not any(
        layer.shapes_vary or layer.needs_host or layer.label_bottoms or not node.bottoms
        for layer in node.layers
    )


def _run(program: Program, bottoms: Sequence[Tensor]) -> list[Tensor]:
    return program.run_in_order(bottoms)


class _Stretch:
    """Runs uncompiled when shapes are new, which checks them and spares shapes that never recur."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._shapes: list[torch.Size] | None = None
        # torch allows each code object only a few compilations, so each stretch gets its own.
        own = FunctionType(_run.__code__.replace(), _run.__globals__)
        self._compiled: Callable[..., Any] = torch.compile(own, dynamic=False)

    def __call__(self, *bottoms: Tensor) -> list[Tensor]:
        shapes = [bottom.shape for bottom in bottoms]
        if shapes != self._shapes:
            tops = _run(self._program, bottoms)
            self._shapes = shapes
            return tops
        try:
            return self._compiled(self._program, bottoms)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise CaffeError(
                f"torch.compile failed: {str(error).splitlines()[0]}\n"
                "It needs a C++ compiler, and on a GPU, Triton. Install them, or do not compile."
            ) from error
