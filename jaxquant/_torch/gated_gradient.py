"""The gradient of a gated layer's activation, in torch."""

from typing import Any

import torch
from torch import Tensor

from jaxquant._ops.gated import GATED_ACTIVATION, GELU_CUBIC, GELU_LINEAR
from jaxquant._torch.gradients import is_differentiated, refuse_tangents
from jaxquant._torch.operators import OPERATORS

# Each activation is `gate * sigmoid(gate * (linear + cubic * gate**2))`.
_COEFFICIENTS = {"silu": (1.0, 0.0), "gelu_tanh": (GELU_LINEAR, GELU_CUBIC)}


def _run(activation: str, gate: Tensor, up: Tensor | None) -> Tensor:
    out: Tensor = OPERATORS[GATED_ACTIVATION.name](gate, up, activation)[0]
    return out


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
        linear, cubic = _COEFFICIENTS[ctx.activation]
        curved = cubic * gate * gate if cubic else 0.0
        sigmoid = torch.sigmoid(gate * (linear + curved))
        slope = sigmoid + sigmoid * (1 - sigmoid) * gate * (linear + 3 * curved)
        both = [(gradient * each).to(first.dtype) for each in (slope * up, gate * sigmoid)]
        return (None, torch.cat(both, -1), None) if second is None else (None, *both)


def gated_activation(activation: str, gate: Tensor, up: Tensor | None = None) -> Tensor:
    refuse_tangents(gate, up)
    if not is_differentiated(gate, up):
        return _run(activation, gate, up)
    out: Tensor = _GatedActivation.apply(activation, gate, up)  # type: ignore[no-untyped-call]
    return out
