"""A quantised layer's product in eager mode, where the host's time is often all that counts."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

import jaxquant as jq
from jaxquant._api import torch_replay
from jaxquant._api.linear import run_linear
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.groups import WEIGHT_BLOCK
from jaxquant._ops.framework import FrozenWeight
from jaxquant._ops.layouts import ROWS
from jaxquant._torch import gradients, private

Operands = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # x, codes, scale and bias


def replay_linear(operands: Operands, scheme: str, out_dtype: torch.dtype | None) -> Tensor | None:
    """What `linear` gives, with its gradient; or `None` if this call needs `linear` itself."""
    if private.is_observed():
        if not private.only_default_device_is_set():
            return None
        with private.without_torch_function():  # every tensor made here names its device
            return replay_linear(operands, scheme, out_dtype)
    if (signature := torch_replay.signature_of(operands)) is None:
        return None
    key = signature, scheme, out_dtype
    if (replay := torch_replay.REPLAYS.get(key)) is None:
        return None if key in torch_replay.REPLAYS else _record(key, operands, scheme, out_dtype)

    x, _, _, bias = operands
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _replay_with_gradients(x, bias, (replay, operands, scheme))
    return replay(operands)  # type: ignore[no-any-return]


def _record(key: Hashable, operands: Operands, scheme: str, out_dtype: Any) -> Tensor | None:
    x, codes, scale, bias = operands
    if codes is None or scale is None or codes.requires_grad or scale.requires_grad:
        return None
    weight = jq.Quantized(codes, scale, group=SCHEMES[scheme][1])
    fixed_x, fixed_bias = x.detach(), None if bias is None else bias.detach()
    call = functools.partial(run_linear, fixed_x, weight, fixed_bias, out_dtype, False, None)
    out = torch_replay.record(key, (fixed_x, codes, scale, fixed_bias), call)
    frozen = FrozenWeight(weight.values, weight.scale, None, weight.group == WEIGHT_BLOCK, ROWS)
    return gradients.straight_through(out, x, bias, frozen)


class _Replay(torch.autograd.Function):
    """`straight_through` around a replay. Each argument costs time, so the rest travel together."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, call: Any) -> Any:
        replay, operands, scheme = call
        _, codes, scale, _ = operands
        block_scaled = SCHEMES[scheme][1] == WEIGHT_BLOCK
        gradients.save_for_gradients(ctx, x, bias, (codes, scale, None, block_scaled, ROWS))
        return replay(operands)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients.gradients(ctx, gradient), None


_replay_with_gradients: Callable[..., Tensor | None] = private.native_apply(_Replay)
