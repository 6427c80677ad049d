"""The gradients of a layer whose weight is trained, or whose backward pass is in 8 bits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaxquant._basics.types import Shape, dtype_name
from jaxquant._ops.framework import Backward, Tokens, TrainedLayer, no_gradient_message
from jaxquant._ops.matmul import SCALED_MATMUL
from jaxquant._ops.training import Runs, count_runs, tabulate_runs
from jaxquant._torch import ragged_gradient
from jaxquant._torch.gradients import is_differentiated, refuse_tangents, sum_over_tokens
from jaxquant._torch.private import pytree


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _if_differentiated(value: Any) -> Tensor | None:
    refuse_tangents(value if isinstance(value, Tensor) else None)
    return value if isinstance(value, Tensor) and is_differentiated(value) else None


def _refuse_second_derivative() -> None:
    """The saved codes have no graph, so it would lack terms."""
    if torch.is_grad_enabled():
        raise TypeError(
            "a layer with a scheme or a backward has no second derivative: do not pass "
            "create_graph=True"
        )


class _FloatWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, w: Tensor, rounded: Tensor, sizes: Tensor | None) -> Tensor:
        ctx.save_for_backward(rounded, sizes)
        ctx.dtype = w.dtype
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        x, sizes = ctx.saved_tensors
        dy, x = (t.unsqueeze(0).flatten(0, -2) for t in (gradient.to(x.dtype), x))
        dw = dy.T @ x if sizes is None else ragged_gradient.weight_gradient(dy, x, sizes)
        return gradient if ctx.needs_input_grad[0] else None, dw.to(ctx.dtype), None, None


def with_float_backward(layer: TrainedLayer, x: Any, w: Tensor, bias: Any, fixed: Any) -> Tensor:
    weight = layer.quantize_weight(w.detach())
    out: Tensor = layer.multiply(x, weight, bias, fixed)
    if _if_differentiated(w) is not None:
        dtype = dtype_name(w.dtype) if x.dtype == w.dtype else "float32"
        rounded = layer.rounded(_detached(x), weight, fixed, dtype).detach()
        out = _FloatWeightGradient.apply(out, w, rounded, fixed["sizes"])  # type: ignore[no-untyped-call]
    return out


class _Backward(torch.autograd.Function):
    """Its tensors are `out`; `x`, `w` and `bias` if they are differentiated; and those saved."""

    @staticmethod
    def forward(ctx: Any, rule: Backward, names: tuple[str, ...], out: Tensor, *others: Any) -> Any:
        ctx.save_for_backward(*others[3:])
        ctx.rule, ctx.names = rule, names
        ctx.dtypes = [None if t is None else dtype_name(t.dtype) for t in others[:3]]
        return out.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        x_dtype, w_dtype, bias_dtype = ctx.dtypes
        dx, dw = ctx.rule.gradients(saved, dy, x_dtype, w_dtype)
        sums = None
        if bias_dtype is not None:
            sizes = saved.get("sizes")
            sums = sum_over_tokens(dy) if sizes is None else ragged_gradient.sum_groups(dy, sizes)
            sums = sums.to(getattr(torch, bias_dtype))
        return None, None, None, dx, dw, sums, *[None] * len(saved)


def with_8_bit_backward(layer: TrainedLayer, x: Any, w: Any, bias: Any, fixed: Any) -> Tensor:
    rest = pytree.tree_leaves([each for each in (x, w, fixed) if not isinstance(each, Tensor)])
    if any(_if_differentiated(leaf) is not None for leaf in rest):
        raise TypeError(no_gradient_message(SCALED_MATMUL, ["b_scale"]))
    wanted = [_if_differentiated(each) for each in (x, w, bias)]
    wants = [each is not None for each in wanted]
    out, saved = layer.forward(_detached(x), _detached(w), _detached(bias), fixed, *wants[:2])
    if any(wants):
        arguments = layer.backward(x, w), tuple(saved), out, *wanted, *saved.values()
        out = _Backward.apply(*arguments)  # type: ignore[no-untyped-call]
    result: Tensor = out
    return result


class _Tokens(NamedTuple):
    sizes: Shape

    def flatten(self, array: Tensor, start: int) -> Tensor:
        return array.reshape(math.prod(self.sizes), array.shape[-1])

    def unflatten(self, array: Tensor, axis: int) -> Tensor:
        return array.reshape(*self.sizes, array.shape[-1])


def tokens_of(x: Tensor) -> Tokens:
    return _Tokens(tuple(x.shape[:-1]))


def runs_of(group_sizes: Tensor, rows: int, experts: Tensor) -> Runs:
    ends = ragged_gradient.group_ends(group_sizes, rows).int()
    edges = torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), rows)])
    runs = torch.arange(count_runs(rows, len(ends)), dtype=torch.int32, device=ends.device)
    return tabulate_runs(torch, edges, runs)
