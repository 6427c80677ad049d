"""vLLM's in-place operators. Each function checks a call, and is also its fake implementation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jaxquant._basics.groups import PER_ROW, PER_TENSOR
from jaxquant._basics.types import FP8, INT8
from jaxquant._torch import adapter  # noqa: F401 (registers the pytrees)
from jaxquant._torch.operators import LIBRARY
from jaxquant.vllm_ops._in_place import InPlaceCall, without_padding
from jaxquant.vllm_ops._requests import dynamic_request, static_request


def _operator(parameters: str) -> Callable[[Callable[..., InPlaceCall]], None]:
    def register(check: Callable[..., InPlaceCall]) -> None:
        def run(*arguments: Any) -> None:
            check(*arguments).run()

        def run_fake(*arguments: Any) -> None:
            check(*arguments)

        name = check.__name__
        LIBRARY.define(f"{name}({parameters}) -> ()")
        LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"jaxquant::{name}", run_fake, lib=LIBRARY)

    return register


@_operator("Tensor(a!) out, Tensor input, Tensor scale, Tensor? azp=None")
def static_scaled_int8_quant(
    out: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None = None
) -> InPlaceCall:
    request = static_request(input, INT8, scale, azp=azp)
    return InPlaceCall(request, {"input": input, "scale": scale, "azp": azp}, {"out": out})


@_operator("Tensor(a!) out, Tensor input, Tensor(b!) scale, Tensor(c!)? azp=None")
def dynamic_scaled_int8_quant(
    out: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None = None
) -> InPlaceCall:
    request = dynamic_request(input, INT8, PER_ROW, symmetric=azp is None)
    return InPlaceCall(request, {"input": input}, {"out": out, "scale": scale, "azp": azp})


@_operator("Tensor(a!) out, Tensor input, Tensor scale, int[]? group_shape=None")
def static_scaled_fp8_quant(
    out: Tensor, input: Tensor, scale: Tensor, group_shape: list[int] | None = None
) -> InPlaceCall:
    request = static_request(input, FP8, scale, group_shape=group_shape)
    out = without_padding(out, out, input)
    return InPlaceCall(request, {"input": input, "scale": scale}, {"out": out})


@_operator("Tensor(a!) out, Tensor input, Tensor(b!) scale")
def dynamic_scaled_fp8_quant(out: Tensor, input: Tensor, scale: Tensor) -> InPlaceCall:
    if scale.numel() == 0:
        raise ValueError(f"scale must have an element to write, got shape {tuple(scale.shape)}")
    first = scale[(0,) * scale.ndim]
    request = dynamic_request(input, FP8, PER_TENSOR)
    out = without_padding(out, out, input)
    return InPlaceCall(request, {"input": input}, {"out": out, "scale": first})


@_operator("Tensor(a!) out, Tensor input, Tensor(b!) scale, Tensor? scale_ub")
def dynamic_per_token_scaled_fp8_quant(
    out: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None
) -> InPlaceCall:
    request = dynamic_request(input, FP8, PER_ROW, scale_ub=scale_ub)
    reads = {"input": input, "scale_ub": scale_ub}
    out, scale = without_padding(out, out, input), without_padding(scale, out, input)
    return InPlaceCall(request, reads, {"out": out, "scale": scale})


@_operator("Tensor(a!) out, Tensor input, Tensor scale")
def silu_and_mul_quant(out: Tensor, input: Tensor, scale: Tensor) -> InPlaceCall:
    request = static_request(input, FP8, scale, producer="silu_mul")
    return InPlaceCall(request, {"input": input, "scale": scale}, {"out": out})
