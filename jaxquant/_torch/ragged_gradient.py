"""The straight-through gradient of `ragged_linear`, in torch. No size is read by the host."""

from typing import Any

import torch
from torch import Tensor

from jaxquant._basics.types import ceil_div, dtype_name
from jaxquant._ops.framework import FrozenWeight, weight_group
from jaxquant._ops.layouts import Layout
from jaxquant._ops.quantize import DEQUANTIZE
from jaxquant._torch.gradients import is_differentiated, refuse_tangents, save_for_gradients
from jaxquant._torch.operators import LIBRARY, OPERATORS

_WIDENED_AT_ONCE = 2**26  # weights


def group_ends(group_sizes: Tensor, m: int) -> Tensor:
    return group_sizes.long().clamp(0, m).cumsum(0).clamp(max=m)


def _tiles(ends: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """Cuts each group into tiles of a mean group's height, so they have under 2M + E rows in all.

    Returns each tile's expert, and its rows. Row M stands for none.
    """
    height, starts = ceil_div(m, len(ends)), torch.cat([ends.new_zeros(1), ends[:-1]])
    counts = (ends - starts + height - 1) // height
    tiles = torch.arange(min(m, m // height + len(ends)), device=ends.device)
    experts = torch.searchsorted(counts.cumsum(0), tiles, right=True).clamp(max=len(ends) - 1)
    tops = starts[experts] + height * (tiles - (counts.cumsum(0) - counts)[experts])
    rows = tops[:, None] + torch.arange(height, device=ends.device)
    return experts, rows.where(rows < ends[experts, None], m)


def _dequantize(weight: FrozenWeight, experts: Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    """The matrices of these experts."""
    values, scale, layer = weight.values, weight.scale, weight.layer
    at = (experts,) if layer is None else (layer.clamp(0, len(values) - 1).reshape(1), experts)
    scale = scale.expand(*values.shape[: len(at)], -1, -1)[at]
    values = weight.layout.as_rows(values.view(torch.int8)[at], depth).view(values.dtype)
    options = dtype_name(dtype), *weight_group(weight.block_scaled, scale[0])
    floats: Tensor = OPERATORS[DEQUANTIZE.name](values[..., :depth], scale, None, *options)[0]
    return floats


def _grouped_product(
    rows: Tensor,
    ends: Tensor,
    values: Tensor,
    scale: Tensor,
    index: Tensor | None,
    block_scaled: bool,
    layout: str,
    n: int,
    depth: int,
    backward: bool,
) -> Tensor:
    """Each group of `rows` times its expert's matrix if `backward`, or else times the transpose."""
    weight, m = FrozenWeight(values, scale, index, block_scaled, Layout(layout, n)), len(rows)
    out = rows.new_zeros(m + 1, depth if backward else n)
    if m and n and depth:
        step = ceil_div(_WIDENED_AT_ONCE, n * depth)
        for experts, at in zip(*(each.split(step) for each in _tiles(ends, m)), strict=True):
            floats = _dequantize(weight, experts, depth, rows.dtype)
            products = rows[at.clamp(max=m - 1)] @ (floats if backward else floats.mT)
            out[at] = products.to(out.dtype)  # which autocast may have changed
    return out[:m]


def _fake_product(rows: Tensor, *others: Any) -> Tensor:
    *_, n, depth, backward = others
    return rows.new_empty(rows.shape[0], depth if backward else n)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.options = inputs[5:]


def _transposed_product(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *options, backward = ctx.options
    return _GROUPED_PRODUCT(gradient, *ctx.saved_tensors, *options, not backward), *[None] * 9


# An operator, so that torch.compile does not unroll its loop.
LIBRARY.define(
    "_grouped_product(Tensor rows, Tensor ends, Tensor values, Tensor scale, Tensor? index, "
    "bool block_scaled, str layout, SymInt n, SymInt depth, bool backward) -> Tensor"
)
LIBRARY.impl("_grouped_product", _grouped_product, "CompositeExplicitAutograd")
torch.library.register_fake("jaxquant::_grouped_product", _fake_product, lib=LIBRARY)
torch.library.register_autograd(
    "jaxquant::_grouped_product", _transposed_product, setup_context=_save_operands, lib=LIBRARY
)
_GROUPED_PRODUCT = torch.ops.jaxquant._grouped_product.default


def sum_groups(rows: Tensor, group_sizes: Tensor) -> Tensor:
    (m, n), ends = rows.shape, group_ends(group_sizes, rows.shape[0])
    experts = torch.searchsorted(ends, torch.arange(m, device=ends.device), right=True)
    sums = rows.new_zeros(ends.shape[0] + 1, n, dtype=torch.float32)
    return sums.index_add(0, experts, rows.float())[:-1]


def weight_gradient(dy: Tensor, x: Tensor, group_sizes: Tensor) -> Tensor:
    """`dy.T @ x` over each group of rows, in float32."""
    (m, n), k = dy.shape, x.shape[1]
    out = x.new_zeros(group_sizes.shape[0], n, k, dtype=torch.float32)
    if m and n and k:
        dy, x = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (dy, x))  # for row M
        step, tiles = ceil_div(_WIDENED_AT_ONCE, n * k), _tiles(group_ends(group_sizes, m), m)
        for experts, at in zip(*(each.split(step) for each in tiles), strict=True):
            out.index_add_(0, experts, (dy[at].mT @ x[at]).float())
    return out


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, out: Tensor, x: Tensor | None, bias: Tensor | None, sizes: Tensor, *weight: Any
    ) -> Tensor:
        save_for_gradients(ctx, x, bias, weight, sizes)
        ctx.refused = out.requires_grad  # as in `linear`
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values, scale, index, sizes), (block_scaled, layout) = ctx.saved_tensors, ctx.static
        m, n = gradient.shape
        ends = group_ends(sizes, m)
        x_gradient = bias_gradient = None
        if ctx.x_dtype is not None:
            rows = gradient if gradient.dtype == ctx.x_dtype else gradient.float()
            weight = values.detach(), scale.detach(), index, block_scaled, layout.name, n, ctx.depth
            x_gradient = _GROUPED_PRODUCT(rows, ends, *weight, True).to(ctx.x_dtype)
        if ctx.bias_dtype is not None:
            bias_gradient = sum_groups(gradient, sizes).to(ctx.bias_dtype)
        return gradient if ctx.refused else None, x_gradient, bias_gradient, *[None] * 6


def straight_through(
    out: Tensor, x: Tensor | None, bias: Tensor | None, weight: FrozenWeight, group_sizes: Tensor
) -> Tensor:
    refuse_tangents(x, bias)
    if is_differentiated(x, bias):
        arguments = out, x, bias, group_sizes, *weight
        out = _StraightThrough.apply(*arguments)  # type: ignore[no-untyped-call]
    return out
