"""The straight-through gradient of `linear`, in torch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jaxquant._basics.types import dtype_name
from jaxquant._ops.framework import FrozenWeight, weight_group
from jaxquant._ops.quantize import DEQUANTIZE
from jaxquant._torch.bridge import pick
from jaxquant._torch.operators import OPERATORS
from jaxquant._torch.private import in_forward_ad, pytree


def _has_tangent(*tensors: Tensor | None) -> bool:
    return in_forward_ad() and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def _requires_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_differentiated(*tensors: Tensor | None) -> bool:
    return _requires_grad(*tensors) or _has_tangent(*tensors)


def unless_differentiated(fast: Any, plain: Any, *trees: Any) -> Any:
    tensors = [leaf for leaf in pytree.tree_leaves(trees) if isinstance(leaf, Tensor)]
    return (plain if is_differentiated(*tensors) else fast)(*trees)


def refuse_tangents(*tensors: Tensor | None) -> None:
    """torch would drop them without a word."""
    if _has_tangent(*tensors):
        raise TypeError("jaxquant has no forward-mode gradients in torch: use backward")


def _dequantize(weight: FrozenWeight, depth: int, dtype: torch.dtype) -> Tensor:
    values = weight.layout.as_rows(pick(weight.values, weight.layer), depth)
    scale = pick(weight.scale, weight.layer)
    options = dtype_name(dtype), *weight_group(weight.block_scaled, scale)
    floats: Tensor = OPERATORS[DEQUANTIZE.name](values[:, :depth], scale, None, *options)[0]
    return floats


def save_for_gradients(
    ctx: Any, x: Tensor | None, bias: Tensor | None, weight: Any, *others: Tensor
) -> None:
    values, scale, index, block_scaled, layout = weight  # the fields of a `FrozenWeight`
    ctx.save_for_backward(values, scale, index, *others)
    ctx.static = block_scaled, layout
    ctx.x_dtype = x.dtype if x is not None and x.requires_grad else None
    ctx.depth = 0 if x is None else x.shape[-1]
    ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None


def sum_over_tokens(gradient: Tensor) -> Tensor:
    return gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)


def gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Those of `x` and the bias."""
    x_gradient = bias_gradient = None
    if ctx.x_dtype is not None:
        values, scale, index = ctx.saved_tensors
        weight = FrozenWeight(values.detach(), scale.detach(), index, *ctx.static)
        dtype = ctx.x_dtype if ctx.x_dtype == gradient.dtype else torch.float32
        floats = _dequantize(weight, ctx.depth, dtype)
        x_gradient = (gradient.to(dtype) @ floats).to(ctx.x_dtype)
    if ctx.bias_dtype is not None:
        bias_gradient = sum_over_tokens(gradient).to(ctx.bias_dtype)
    return x_gradient, bias_gradient


class _StraightThrough(torch.autograd.Function):
    """Saves the codes, and dequantises them again for each backward pass."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor | None, bias: Tensor | None, *weight: Any) -> Any:
        save_for_gradients(ctx, x, bias, weight)
        ctx.refused = out.requires_grad  # a scale requires a gradient: its operator will raise
        return out.detach()  # `out` itself would become a view, which nobody may write to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient if ctx.refused else None, *gradients(ctx, gradient), *[None] * 5


def straight_through(
    out: Tensor, x: Tensor | None, bias: Tensor | None, weight: FrozenWeight
) -> Tensor:
    refuse_tangents(x, bias)
    if _requires_grad(x, bias):
        out = _StraightThrough.apply(out, x, bias, *weight)  # type: ignore[no-untyped-call]
    return out
