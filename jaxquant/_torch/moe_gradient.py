"""The gradient of `moe` in torch, which is that of its steps: sort, two ragged products, sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jaxquant._torch.gradients import refuse_tangents


class _WithGradientOf(torch.autograd.Function):
    """`out`, in the place of an equal result that has a gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, equal: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        return gradient if ctx.needs_input_grad[0] else None, gradient


def moe_gradients(
    out: Tensor,
    mlps: Callable[[Tensor, Tensor], Tensor],
    count: int,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first_expert: Tensor | None,
) -> Tensor:
    refuse_tangents(x, weights)
    first = 0 if first_expert is None else first_expert
    experts = ids.long() - first  # if that overflows, it is negative, or `ids` is under `first`
    is_here = (ids.long() >= first) & (experts >= 0) & (experts < count)
    in_order, order = experts.where(is_here, count).flatten().sort(stable=True)
    sizes = torch.searchsorted(in_order, torch.arange(count + 1, device=x.device)).diff()
    # Only permutations, so that the backward pass adds in a fixed order.
    slots = x.unsqueeze(-2).expand(*ids.shape, -1)
    terms = mlps(slots.flatten(0, -2).index_select(0, order), sizes)
    terms = terms.index_select(0, order.argsort()).view(slots.shape)
    total = (terms.float() * weights.where(is_here, 0).float().unsqueeze(-1)).sum(-2)
    result: Tensor = _WithGradientOf.apply(out, total.to(out.dtype))  # type: ignore[no-untyped-call]
    return result
