"""torch's own quantisers and 8-bit products."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jaxquant._api.quantized import Quantized
from jaxquant._basics.types import dtype_name
from jaxquant._cli.benchmark.reference import LARGEST_CODE
from jaxquant._torch import private


def compiled_quantizer(dtype: str, silu: bool) -> Callable[..., Any]:
    """Per-row quantisation by `torch.compile`."""
    largest, code_dtype = LARGEST_CODE[dtype], getattr(torch, dtype_name(dtype))

    def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = x.float()
        if silu:
            gate, up = x.chunk(2, dim=1)
            x = torch.nn.functional.silu(gate) * up
        scale = x.abs().amax(dim=1, keepdim=True).clamp(min=1e-10) / largest
        codes = (x * scale.reciprocal()).clamp(-largest, largest)
        return (codes.round() if dtype == "int8" else codes).to(code_dtype), scale

    @functools.cache
    def compiled() -> Callable[..., Any]:
        # Put off, since loading the compiler takes seconds and this case may not be chosen.
        function = torch.compile(quantize, fullgraph=True, dynamic=False)
        private.set_recompile_limit(64)  # each shape and dtype counts as one
        return function

    return lambda x: compiled()(x)


def scaled_mm(a: Quantized, b: Quantized, fast_accum: bool = False) -> torch.Tensor:
    operands = a.values, b.values.T, a.scale, b.scale.T
    return private.scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)


def arrange_blocks(a: Quantized, b: Quantized) -> tuple[Quantized, Quantized]:
    """cuBLASLt reads the activations' block scales in column-major order."""
    return Quantized._unflatten((a.group,), (a.values, a.scale.T.contiguous().T, None)), b


def int_mm(a: Quantized, b: Quantized) -> torch.Tensor:
    return private.int_mm(a.values, b.values.T)
