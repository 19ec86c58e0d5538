"""Layers that run over time: RNN, LSTM, and LSTMUnit, which is one step of the latter.

Axes are [T, N, ...]: time, then independent streams. `cont` is 0 where a sequence begins.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Buffers, Layer, register_layer
from caffe_on_torch.layers.fillers import fill
from caffe_on_torch.proto.schema import Message
from caffe_on_torch.proto.stored import Shape

Linear = Callable[..., Tensor]
Scan = Callable[..., Sequence[Tensor]]


class Recurrent(Layer):
    """Bottoms: x, cont, an optional static input, and with `expose_hidden` the first state.

    Tops: the output at each step, and with `expose_hidden` the last state. Without it the state
    carries over into the next forward pass, as a constant.
    """

    num_bottoms = range(2, 6)
    num_tops = range(1, 4)
    label_bottoms = (1,)
    caffe_buffers = Buffers(backward_reads=("bottom", "top"))
    num_gates: ClassVar[int]
    state_names: ClassVar[tuple[str, ...]]
    carried: Tensor

    def setup(self, *bottoms: Shape) -> None:
        param = self.spec.recurrent_param
        if not param.num_output:
            raise DefinitionError("num_output is missing or 0. Give the size of the hidden state.")
        self.num_output = param.num_output
        self.exposed = self.state_names if param.expose_hidden else ()
        if len(bottoms) - len(self.exposed) not in (2, 3) or self.top_count != 1 + len(
            self.exposed
        ):
            raise DefinitionError(
                f"there are {len(bottoms)} bottoms and {self.top_count} tops. With expose_hidden "
                f"{str(param.expose_hidden).lower()}, the bottoms are x, cont, an optional static "
                f"input{''.join(f', {name}_0' for name in self.exposed)}; the tops are the "
                f"output{''.join(f', {name}_T' for name in self.exposed)}."
            )
        self.has_static = len(bottoms) - len(self.exposed) == 3
        self._borrows = False

        rows, weights = self.num_gates * self.num_output, param.weight_filler
        self.weight = self.add_blob((rows, math.prod(bottoms[0][2:])), weights)
        self.bias = self.add_blob((rows,), param.bias_filler)
        if self.has_static:
            self.static_weight = self.add_blob((rows, math.prod(bottoms[2][1:])), weights)
        each_step = self._step_blobs(param)
        for name, (shape, filler) in each_step.items():
            setattr(self, name, self.add_blob(shape, filler))
        if self.stream.seeded:
            # Caffe unrolls time into layers, and each fills its blobs before it shares them.
            for shape, filler in [*each_step.values()] * (math.prod(bottoms[0][:1]) - 1):
                fill(shape, filler, self.stream)

        streams = 0 if self.exposed else math.prod(bottoms[0][1:2])
        state = torch.zeros(len(self.state_names), streams, self.num_output, dtype=torch.float32)
        self.register_buffer("carried", state, persistent=False)

    def _step_blobs(self, param: Message) -> dict[str, tuple[Shape, Message]]:
        """The shapes and fillers of the blobs that each time step uses, by attribute."""
        shape = (self.num_gates * self.num_output, self.num_output)
        return {"hidden_weight": (shape, param.weight_filler)}

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        x, cont, *states = bottoms
        if len(x) < 2 or cont != x[:2] or not x[0]:
            raise DefinitionError(
                f"x has shape {list(x)} and cont {list(cont)}. They must be [T, N, ...] and "
                "[T, N], for T > 0 time steps of N streams."
            )
        _check_features("x", x, x[:2], self.weight)
        if self.has_static:
            _check_features("the static input", states.pop(0), x[1:2], self.static_weight)
        for name, shape in zip(self.exposed, states, strict=True):
            if shape != (wanted := (1, x[1], self.num_output)):
                raise DefinitionError(
                    f"{name}_0 has shape {list(shape)}; it must be {list(wanted)}, "
                    "which is [1, N, num_output]."
                )
        return [(*cont, self.num_output), *states]

    def share_blob(self, index: int, storage: Tensor) -> None:
        super().share_blob(index, storage)
        self._borrows = True

    def run_state(self) -> dict[str, Any]:
        return {"carried": self.carried.to("cpu", torch.float64, copy=True).numpy()}

    def set_run_state(self, state: dict[str, Any]) -> None:
        carried = torch.from_numpy(state["carried"])
        self._carried_for(carried.shape[1]).copy_(carried)

    def differences(self, *bottoms: Shape) -> Iterator[str]:
        if not self.training:
            return
        if self.exposed:
            yield "Caffe passes no gradient through the exposed state. Here it flows."
        if self._borrows:
            yield "Caffe shares weights for the first time step only. Here all steps share them."
        if any(param.lr_mult == 0 for param in self.spec.param):
            yield "Caffe's clip_gradients counts the gradients of frozen blobs. Here it does not."

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        return self.run(F.linear, self.scan, *bottoms)

    def run(self, linear: Linear, scan: Scan, *bottoms: Tensor) -> list[Tensor]:
        """`forward`, with a choice of kernels."""
        x, cont, *given = bottoms
        drive = linear(x.reshape(*cont.shape, self.weight.shape[1]), self.weight, self.bias)
        if self.has_static:
            static = given.pop(0).reshape(x.shape[1], self.static_weight.shape[1])
            drive = drive + linear(static, self.static_weight)
        first = torch.cat(given) if self.exposed else self._carried_for(x.shape[1]).clone()
        h, *others = scan(drive, cont.detach().unsqueeze(2), self.hidden_weight, *first.unbind())
        last = torch.stack([h[-1], *others])
        if self.exposed:
            return [self.output(linear, h), *last.split(1)]
        self._carried_for(x.shape[1]).copy_(last.detach())
        return [self.output(linear, h)]

    def _carried_for(self, streams: int) -> Tensor:
        """Like a blob of Caffe's, the state keeps its values until it has to grow."""
        if streams > self.carried.shape[1]:
            with torch.inference_mode(False):
                self.carried = self.carried.new_zeros(len(self.carried), streams, self.num_output)
        return self.carried[:, :streams]

    @staticmethod
    def scan(drive: Tensor, cont: Tensor, weight: Tensor, *state: Tensor) -> Sequence[Tensor]:
        """h at every step, then the rest of the last state. `drive` is the inputs' part of z."""
        raise NotImplementedError

    def output(self, linear: Linear, h: Tensor) -> Tensor:
        return h


def _check_features(name: str, shape: Shape, leading: Shape, weight: Tensor) -> None:
    if shape[: len(leading)] != leading or math.prod(shape[len(leading) :]) != weight.shape[1]:
        raise DefinitionError(
            f"{name} has shape {list(shape)}. It must start with {list(leading)}, and the "
            f"weights need {weight.shape[1]} values in the other axes."
        )


@register_layer("RNN")
class RNN(Recurrent):
    """h = tanh(Wx x + b + Ws static + Wh (cont * h)); y = tanh(Wo h + bo)."""

    num_gates = 1
    state_names = ("h",)
    output_weight: Tensor
    output_bias: Tensor

    def _step_blobs(self, param: Message) -> dict[str, tuple[Shape, Message]]:
        return super()._step_blobs(param) | {
            "output_weight": ((self.num_output, self.num_output), param.weight_filler),
            "output_bias": ((self.num_output,), param.bias_filler),
        }

    @staticmethod
    def scan(drive: Tensor, cont: Tensor, weight: Tensor, *state: Tensor) -> Sequence[Tensor]:
        (h,), every_h = state, []
        for z, goes_on in zip(drive.unbind(), cont.unbind(), strict=True):
            h = torch.tanh(z + F.linear(goes_on * h, weight))
            every_h.append(h)
        return (torch.stack(every_h),)

    def output(self, linear: Linear, h: Tensor) -> Tensor:
        return torch.tanh(linear(h, self.output_weight, self.output_bias))


@register_layer("LSTM")
class LSTM(Recurrent):
    """z = Wx x + b + Ws static + Wh (cont * h); c, h = LSTMUnit(c, z, cont)."""

    num_gates = 4
    state_names = ("h", "c")

    @staticmethod
    def scan(drive: Tensor, cont: Tensor, weight: Tensor, *state: Tensor) -> Sequence[Tensor]:
        (h, c), every_h = state, []
        for z, goes_on in zip(drive.unbind(), cont.unbind(), strict=True):
            c, h = _cell(goes_on * c, z + F.linear(goes_on * h, weight))
            every_h.append(h)
        return torch.stack(every_h), c


@register_layer("LSTMUnit")
class LSTMUnit(Layer):
    """c = cont * sigmoid(f) * c + sigmoid(i) * tanh(g); h = sigmoid(o) * tanh(c)."""

    num_bottoms = 3
    num_tops = 2
    label_bottoms = (2,)
    caffe_buffers = Buffers(backward_reads=("bottom", "top"))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        c, z, cont = bottoms
        if len(c) != 3 or c[0] != 1 or z != (*c[:2], 4 * c[2]) or cont != c[:2]:
            raise DefinitionError(
                f"the bottoms have shapes {list(c)}, {list(z)} and {list(cont)}. They must be "
                "the cell [1, N, H], the gates [1, N, 4H] and cont [1, N]."
            )
        return [c, c]

    def forward(self, c: Tensor, z: Tensor, cont: Tensor) -> tuple[Tensor, Tensor]:
        return _cell(cont.detach().unsqueeze(2) * c, z)


def _cell(c: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    # torch's own order is i, f, g, o.
    i, f, o, g = z.chunk(4, -1)
    c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
    return c, o.sigmoid() * c.tanh()
