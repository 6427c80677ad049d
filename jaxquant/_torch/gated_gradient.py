"""The gradient of a gated layer's activation, in torch."""

from typing import Any

import torch
from torch import Tensor

from jaxquant._ops.gated import GATED_ACTIVATION
from jaxquant._torch.gradients import is_differentiated, refuse_tangents
from jaxquant._torch.operators import OPERATORS


def _run(activation: str, gate: Tensor, up: Tensor | None) -> Tensor:
    out: Tensor = OPERATORS[GATED_ACTIVATION.name](gate, up, activation)[0]
    return out


def _slope_and_value(activation: str, gate: Tensor) -> tuple[Tensor, Tensor]:
    """With no float constants, which `torch.compile(dynamic=True)` fails on in a backward pass."""
    if activation == "silu":
        sigmoid = torch.sigmoid(gate)
        return sigmoid + sigmoid * (1 - sigmoid) * gate, gate * sigmoid
    slope = torch.ops.aten.gelu_backward(torch.ones_like(gate), gate, approximate="tanh")
    return slope, torch.nn.functional.gelu(gate, approximate="tanh")


class _GatedActivation(torch.autograd.Function):
    """Its gradient is that of the same function without its roundings."""

    @staticmethod
    def forward(ctx: Any, activation: str, gate: Tensor, up: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _run(activation, gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        first, second = ctx.saved_tensors
        halves = first.tensor_split(2, -1) if second is None else (first, second)
        gate, up, gradient = (tensor.float() for tensor in (*halves, gradient))
        slope, activated = _slope_and_value(ctx.activation, gate)
        both = [(gradient * each).to(first.dtype) for each in (slope * up, activated)]
        return (None, torch.cat(both, -1), None) if second is None else (None, *both)


def gated_activation(activation: str, gate: Tensor, up: Tensor | None = None) -> Tensor:
    refuse_tangents(gate, up)
    if not is_differentiated(gate, up):
        return _run(activation, gate, up)
    out: Tensor = _GatedActivation.apply(activation, gate, up)  # type: ignore[no-untyped-call]
    return out
