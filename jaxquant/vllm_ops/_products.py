"""vLLM's scaled products, whose weights are `[K, N]`."""

import math
from typing import Any

from jaxquant._api.frameworks import framework_of
from jaxquant._api.matmul import multiply
from jaxquant._api.operands import Weight, as_weight
from jaxquant._api.packed import Packed
from jaxquant._api.quantized import Quantized
from jaxquant._api.scales import as_scales
from jaxquant._basics.arguments import as_count, as_flag, unless_number
from jaxquant._basics.groups import (
    ACTIVATION_BLOCK,
    BLOCK,
    MAX_EXTENT,
    PER_ROW,
    PER_TENSOR,
    WEIGHT_BLOCK,
    Group,
)
from jaxquant._basics.types import CODES, FLOATS, INT8, Array, DTypeLike, ceil_div, check_dtype
from jaxquant._ops.operation import check_matrix, spec_of
from jaxquant.vllm_ops._operands import as_activations, as_bias, is_vector, shape_of


def _as_activations(name: str, a: Array, scale_a: Any, azp: Any = None) -> Quantized:
    framework_of(name, a)
    check_matrix(name, spec_of(a), CODES if azp is None else [INT8])
    return as_activations((name, "scale_a", "azp"), a, scale_a, azp, blocks=azp is None)


def _per_channel(scale_b: Any, n: int, k: int, a: Quantized) -> tuple[Any, Group]:
    """Turns the scale of a `[K, N]` weight into that of its transpose."""
    shape = shape_of("scale_b", scale_b, FLOATS)
    blocks = ceil_div(k, BLOCK), ceil_div(n, BLOCK)
    if math.prod(shape) == 1:
        return scale_b, PER_TENSOR
    if shape == blocks and (a.group == ACTIVATION_BLOCK or not is_vector(shape, n)):
        return scale_b.T, WEIGHT_BLOCK
    if is_vector(shape, n):
        return scale_b.reshape(n, 1), PER_ROW
    raise ValueError(
        f"scale_b must have one element, shape {(1, n)} or {(n, 1)}, or {blocks} with block "
        f"scales; got {shape}"
    )


def _as_transposed_weight(name: str, b: Any, scale_b: Any, a: Quantized) -> Weight:
    packed = as_weight(name, b) if isinstance(b, Packed) else None
    framework_of(name, packed.values if packed else b, scale_b=unless_number(scale_b))
    shape = packed.shape[::-1] if packed else tuple(b.shape)
    if len(shape) != 2 or shape[0] != a.shape[-1]:
        raise ValueError(f"{name} must be [K, N] with K = {a.shape[-1]}, got shape {shape}")
    k, n = shape
    dtype = check_dtype(name, b.dtype, CODES)
    scale, group = _per_channel(scale_b, n, k, a)
    values = packed.values if packed else b.T
    scale, _, group = as_scales(name, values, (n, k), dtype, scale, None, group)
    if packed:
        return packed._replace(group=group, scale=scale)
    return Weight(name, (n, k), dtype, group, values, scale, None)


def _with_sums(b: Weight, azp_adj: Array, a: Quantized, name: str) -> Weight:
    n = b.shape[0]
    framework_of("azp_adj", azp_adj, **{name: a.values})
    if not is_vector(shape := shape_of("azp_adj", azp_adj, ("int32",)), n):
        raise ValueError(f"azp_adj must have shape {(n,)} or {(1, n)}, got {shape}")
    return b._replace(sums=azp_adj.reshape(n, 1))


def _multiply(name: str, a: Quantized, b: Weight, bias: Any, out_dtype: DTypeLike) -> Array:
    return multiply(name, a, b, as_bias(bias, b.shape[0]), out_dtype=out_dtype)


def triton_scaled_mm(
    input: Array,
    weight: Array | Packed,
    scale_a: Array | float,
    scale_b: Array | float,
    out_dtype: DTypeLike,
    bias: Array | None = None,
    block_size_m: int = 32,
    block_size_n: int = 32,
    block_size_k: int = 32,
    use_heuristic: bool = True,
    use_td: bool | None = None,
    azp_adj: Array | None = None,
    azp: Array | int | None = None,
) -> Array:
    """`cutlass_scaled_mm`, or with `azp_adj` `cutlass_scaled_mm_azp`, as vLLM's Triton kernel.

    The arguments from `block_size_m` to `use_td` tune that kernel, and have no effect here.
    """
    for axis, size in zip("mnk", (block_size_m, block_size_n, block_size_k), strict=True):
        as_count(f"block_size_{axis}", size, 1, MAX_EXTENT)
    as_flag("use_heuristic", use_heuristic)
    as_flag("use_td", use_td)
    if azp_adj is None and azp is not None:
        raise ValueError("azp needs azp_adj, the column sums of weight")
    a = _as_activations("input", input, scale_a, 1 if azp is None and azp_adj is not None else azp)
    b = _as_transposed_weight("weight", weight, scale_b, a)
    if azp_adj is not None:
        b = _with_sums(b, azp_adj, a, "input")
    return _multiply("input", a, b, bias, out_dtype)


def cutlass_scaled_mm(
    a: Array,
    b: Array | Packed,
    scale_a: Array | float,
    scale_b: Array | float,
    out_dtype: DTypeLike,
    bias: Array | None = None,
) -> Array:
    """Returns `(scale_a * a) @ (scale_b * b) + bias`, for int8 or fp8 codes.

    Args:
        a: `[..., K]`, with M rows in all.
        b: `[K, N]` in either memory order, or the `Packed` form of its transpose.
        scale_a: one element, `[M, 1]`, or `[M, K / 128]` with block scales.
        scale_b: one element, `[1, N]`, `[N, 1]`, or `[K / 128, N / 128]` with block scales.
    """
    activations = _as_activations("a", a, scale_a)
    weight = _as_transposed_weight("b", b, scale_b, activations)
    return _multiply("a", activations, weight, bias, out_dtype)


def cutlass_scaled_mm_azp(
    a: Array,
    b: Array | Packed,
    scale_a: Array | float,
    scale_b: Array | float,
    out_dtype: DTypeLike,
    azp_adj: Array,
    azp: Array | int | None = None,
    bias: Array | None = None,
) -> Array:
    """`cutlass_scaled_mm` for an int8 `a` with a zero point.

    Args:
        azp_adj: the N column sums of `b`, in int32. Without `azp`, the sums times the zero point.
        azp: int32, with one element or one for each row of `a`.
    """
    activations = _as_activations("a", a, scale_a, 1 if azp is None else azp)
    weight = _as_transposed_weight("b", b, scale_b, activations)
    return _multiply(
        "a", activations, _with_sums(weight, azp_adj, activations, "a"), bias, out_dtype
    )
