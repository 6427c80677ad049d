"""Random inputs and exact results in eager torch, which compiles nothing for a new shape."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.nn import functional

from jaxquant._api.quantized import Quantized
from jaxquant._basics.groups import group_counts
from jaxquant._basics.types import Shape, dtype_name
from jaxquant._cli.benchmark.operands import Codes, Fixed, Floats, Operand
from jaxquant._cli.benchmark.reference import LARGEST_CODE

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def _tiles(x: torch.Tensor, counts: Shape) -> torch.Tensor:
    return x.view(*x.shape[:-2], counts[-2], -1, counts[-1], x.shape[-1] // counts[-1])


def make(operand: Operand, seed: int, gpu: bool) -> torch.Tensor | Quantized:
    """What `operand.make` does in JAX."""
    device = "cuda" if gpu else "cpu"
    if isinstance(operand, Fixed):
        return torch.tensor(operand.values, device=device)
    generator = torch.Generator(device).manual_seed(seed)
    if isinstance(operand, Floats):
        floats = torch.empty(operand.shape, dtype=getattr(torch, operand.dtype), device=device)
        return floats.normal_(operand.mean, operand.spread, generator=generator)
    assert isinstance(operand, Codes)
    values = torch.empty(operand.shape, device=device)
    values.normal_(0, operand.spread, generator=generator)
    counts, largest = group_counts(operand.shape, operand.group), LARGEST_CODE[operand.dtype]
    tiles = _tiles(values, counts)
    scale = tiles.abs().amax(dim=(-3, -1), keepdim=True) / largest
    tiles.div_(scale).clamp_(-largest, largest)
    if operand.dtype == "int8":
        values.round_()
    codes = values.to(getattr(torch, dtype_name(operand.dtype)))
    return Quantized(codes, scale.view(*operand.shape[:-2], *counts), group=operand.group)


def _as_float32(x: torch.Tensor | Quantized) -> torch.Tensor:
    if not isinstance(x, Quantized):
        return x.float()
    values: torch.Tensor = x.values.float()
    _tiles(values, x.scale.shape).mul_(x.scale[:, None, :, None])
    return values


def _product(a: torch.Tensor | Quantized, b: torch.Tensor | Quantized) -> torch.Tensor:
    """In TF32 on a GPU, as JAX's reference is."""
    allowed, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        return _as_float32(a) @ _as_float32(b).T
    finally:
        torch.backends.cuda.matmul.allow_tf32 = allowed


def _worst_row_error(out: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Relative, in norm. A NaN in any row gives NaN, which is within no tolerance."""
    errors: torch.Tensor = (out - exact).norm(dim=1) / exact.norm(dim=1)
    return errors.max()


def product_error(
    out: torch.Tensor, a: torch.Tensor | Quantized, b: torch.Tensor | Quantized
) -> torch.Tensor:
    return _worst_row_error(out, _product(a, b))


def _mlp(
    activation: str,
    x: torch.Tensor,
    gate_up: torch.Tensor | Quantized,
    down: torch.Tensor | Quantized,
) -> torch.Tensor:
    gate, up = _product(x, gate_up).chunk(2, dim=1)
    return _product(_ACTIVATIONS[activation](gate) * up, down)


def mlp_error(
    activation: str,
    out: torch.Tensor,
    x: torch.Tensor,
    gate_up: torch.Tensor | Quantized,
    down: torch.Tensor | Quantized,
) -> torch.Tensor:
    return _worst_row_error(out, _mlp(activation, x, gate_up, down))


def _by_expert(
    function: Callable[..., torch.Tensor], rows: torch.Tensor, sizes: torch.Tensor, *stacks: Any
) -> torch.Tensor:
    """`function` of each group of rows and its expert's matrices."""
    results = [
        function(group, *jax.tree.map(operator.itemgetter(expert), stacks))
        for expert, group in enumerate(rows.split(sizes.tolist()))
        if len(group)
    ]
    return torch.cat(results)


def ragged_error(
    out: torch.Tensor, x: torch.Tensor | Quantized, w: torch.Tensor | Quantized, sizes: torch.Tensor
) -> torch.Tensor:
    return _worst_row_error(out, _by_expert(_product, _as_float32(x), sizes, w))


def moe_error(
    out: torch.Tensor,
    x: torch.Tensor,
    gate_up: torch.Tensor | Quantized,
    down: torch.Tensor | Quantized,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    slots = ids.flatten().long()
    order = slots.argsort()
    mlp = functools.partial(_mlp, "silu")
    terms = _by_expert(mlp, x[order // ids.shape[1]], slots.bincount(), gate_up, down)
    terms = terms[order.argsort()].view(*ids.shape, -1)
    return _worst_row_error(out, (terms * weights[..., None]).sum(1))
