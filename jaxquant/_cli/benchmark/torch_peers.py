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


def arrange_groups(x: Any, w: Any, sizes: torch.Tensor) -> tuple[Any, Any, torch.Tensor]:
    """torch's grouped products take the row at which each group ends."""
    return x, w, sizes.cumsum(0, dtype=torch.int32)


def scaled_grouped_mm(x: Quantized, w: Quantized, ends: torch.Tensor) -> torch.Tensor:
    operands = x.values, w.values.mT, x.scale.squeeze(-1), w.scale.squeeze(-1)
    return private.scaled_grouped_mm(*operands, offs=ends, out_dtype=torch.bfloat16)


def grouped_mm(x: torch.Tensor, w: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return private.grouped_mm(x, w.mT, offs=ends)


def grouped_mm_layer(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """`moe` in bfloat16. It reads nothing back, as `bincount` would, so a graph can capture it."""
    slots, order = ids.flatten().sort()
    experts = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(slots, experts, right=True, out_int32=True)
    gate, up = grouped_mm(x[order // ids.shape[1]], gate_up, ends).chunk(2, dim=1)
    terms = grouped_mm(torch.nn.functional.silu(gate) * up, down, ends)
    terms = terms[order.argsort()].view(*ids.shape, -1)
    return (terms * weights.to(terms.dtype)[..., None]).sum(1)
