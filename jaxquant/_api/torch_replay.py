"""Repeats an eager product without its checks, which cost the host far more than the launch.

The first call with a signature takes the usual path. If that was one launch on the caller's own
tensors, later calls with the same signature go straight to the launch. No tensor is kept between
calls, and the stream is looked up at each.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from jaxquant._api.quantized import Quantized
from jaxquant._basics.pytrees import Pytree
from jaxquant._core import Replay, Signature
from jaxquant._torch import bridge, private

_MAX_SIGNATURES = 4096

signature_of = Signature(bridge._BRIDGE, (Tensor, torch.nn.Parameter))

# `None` for a call that only the usual path can make.
REPLAYS: dict[Hashable, Replay | None] = {}


def record(key: Hashable, tensors: Sequence[Tensor | None], call: Callable[[], Tensor]) -> Tensor:
    """Returns `call()`, and notes how to repeat it on other `tensors`."""
    launches: list[bridge.Launch] = []
    token = bridge.RECORDED.set(launches)
    try:
        result = call()
    finally:
        bridge.RECORDED.reset(token)
    ids = [id(tensor) for tensor in tensors if tensor is not None]
    if len(set(ids)) == len(ids):  # or the launch would not show which was which
        if len(REPLAYS) >= _MAX_SIGNATURES:
            REPLAYS.clear()
        REPLAYS[key] = _as_replay(launches, tensors, result)
    return result


def _as_replay(
    launches: list[bridge.Launch], tensors: Sequence[Tensor | None], result: Tensor
) -> Replay | None:
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    if len(launches) != 1 or result.requires_grad:
        return None
    name, inputs, outputs, options = launches[0]
    if outputs[0] is not result or any(t is not None and id(t) not in positions for t in inputs):
        return None
    sources = tuple(None if t is None else positions[id(t)] for t in inputs)
    empty = functools.partial(torch.empty, *result.shape, dtype=result.dtype, device=result.device)
    return Replay(bridge._BRIDGE, name, options, sources, empty, tuple(outputs[1:]))


def _flatten(value: Any, leaves: list[Any]) -> Any:
    """Appends the value's arrays to `leaves`, and returns the rest of it."""
    if type(value) is Quantized:  # the usual case, spelt out for speed
        leaves += value.values, value.scale, value.zero_point
        return Quantized, value.group
    if isinstance(value, Pytree):
        parts = [_flatten(getattr(value, name), leaves) for name in value._arrays]
        return type(value), value._static_values(), *parts
    if type(value) in (tuple, list):  # a gated layer's pair
        return tuple, *[_flatten(item, leaves) for item in value]
    leaves.append(value)
    return None


def run_or_replay(
    function: Callable[..., Tensor],
    a: Any,
    b: Any,
    bias: Any,
    out_dtype: Any,
    fast_accum: Any,
    index: Any,
) -> Tensor:
    arguments = a, b, bias, out_dtype, fast_accum, index
    leaves = [index]
    structure = _flatten(a, leaves), _flatten(b, leaves), _flatten(bias, leaves)
    tensors = tuple(leaves)
    if private.is_observed() or (signature := signature_of(tensors)) is None:
        return function(*arguments)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    key = function, signature, structure, out_dtype, fast_accum, modes
    try:
        replay = REPLAYS.get(key)
    except TypeError:  # a bad argument, which the usual path names
        return function(*arguments)
    if replay is None and key not in REPLAYS:
        return record(key, tensors, functools.partial(function, *arguments))
    result: Tensor | None = None if replay is None else replay(tensors)
    return function(*arguments) if result is None else result
