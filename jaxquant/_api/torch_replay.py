"""Repeats an eager product without its checks, which cost the host far more than the launch.

The first call with a signature takes the usual path. If that was one launch on the caller's own
tensors, later calls with the same signature go straight to the launch.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaxquant._api.quantized import Quantized
from jaxquant._basics.pytrees import Pytree
from jaxquant._ops.matmul import ALIGNMENT
from jaxquant._torch import bridge
from jaxquant._torch.private import is_observed

_MAX_SIGNATURES = 4096
_PLAIN = (Tensor, torch.nn.Parameter)


class _Replay(NamedTuple):
    name: str
    inputs: list[int | None]  # positions among the call's tensors
    outputs: list[tuple[tuple[int, ...], torch.dtype] | None]  # the result, then scratch arrays
    device: torch.device
    options: dict[str, Any]


_REPLAYS: dict[Hashable, _Replay | None] = {}


def _describe(value: Any, tensors: list[Tensor]) -> Any:
    """All that the usual path looks at. Raises `TypeError` for what only that path can take."""
    kind = type(value)
    if kind in _PLAIN:
        tensors.append(value)
        return (
            value.shape,
            value.stride(),
            value.dtype,
            value.device,
            value.requires_grad,
            value.is_neg(),
            value.data_ptr() % ALIGNMENT,
        )
    if kind is Quantized and value.zero_point is None:  # the usual case, spelt out for speed
        return value.group, _describe(value.values, tensors), _describe(value.scale, tensors)
    if value is None:
        return None
    if isinstance(value, Pytree):
        arrays = [_describe(getattr(value, name), tensors) for name in value._arrays]
        return kind, value._static_values(), *arrays
    raise TypeError


def _as_replay(
    launches: list[bridge.Launch], tensors: list[Tensor], result: Tensor
) -> _Replay | None:
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    if len(launches) != 1 or result.requires_grad:
        return None
    name, inputs, outputs, options = launches[0]
    if outputs[0] is not result or any(t is not None and id(t) not in positions for t in inputs):
        return None
    return _Replay(
        name,
        [None if t is None else positions[id(t)] for t in inputs],
        [None if t is None else (tuple(t.shape), t.dtype) for t in outputs],
        result.device,
        options,
    )


def _record(signature: Hashable, tensors: list[Tensor], call: Callable[[], Tensor]) -> Tensor:
    launches: list[bridge.Launch] = []
    token = bridge.RECORDED.set(launches)
    try:
        result = call()
    finally:
        bridge.RECORDED.reset(token)
    if len(set(map(id, tensors))) == len(tensors):  # or the launch would not show which was which
        if len(_REPLAYS) >= _MAX_SIGNATURES:
            _REPLAYS.clear()
        _REPLAYS[signature] = _as_replay(launches, tensors, result)
    return result


def run_or_replay(
    function: Callable[..., Tensor],
    a: Any,
    b: Any,
    bias: Any,
    out_dtype: Any,
    fast_accum: Any,
    index: Any,
) -> Tensor:
    tensors: list[Tensor] = []
    signature = replay = None
    if not is_observed():
        try:
            signature = (
                function,
                _describe(a, tensors),
                _describe(b, tensors),
                bias is None or _describe(bias, tensors),
                index is None or _describe(index, tensors),
                out_dtype,
                fast_accum,
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
            )
            replay = _REPLAYS.get(signature)
        except (TypeError, RuntimeError):  # the second is for a tensor with no plain memory
            signature = None
    if replay is None:
        call = functools.partial(function, a, b, bias, out_dtype, fast_accum, index)
        known = signature is None or signature in _REPLAYS
        return call() if known else _record(signature, tensors, call)

    name, inputs, outputs, device, options = replay
    operands = [None if position is None else tensors[position] for position in inputs]
    written: list[Any] = [
        spec and torch.empty(spec[0], dtype=spec[1], device=device) for spec in outputs
    ]
    bridge._BRIDGE.run(name, (*operands, *written), options)
    result: Tensor = written[0]
    return result
