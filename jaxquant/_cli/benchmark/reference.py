"""Quantisation and products in plain jax.numpy: XLA's entries, and what results are held to."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._api.quantized import Quantized
from jaxquant._basics.groups import BLOCK, Group, group_counts
from jaxquant._basics.types import Array, Shape, dtype_name

LARGEST_CODE = {"int8": 127.0, "fp8": 448.0}
# For the programs that make inputs and check results, whose own speed does not matter.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_PRODUCER_SLACK = 0.02  # a fused producer rounds to bfloat16 up to three times


def _tiles(x: Array, counts: Shape) -> Array:
    """Only blocks can end short, and those are filled with zeros."""
    (*stack, m, k), (down, across) = x.shape, counts[-2:]
    rows, columns = (size // n if n in (1, size) else BLOCK for size, n in ((m, down), (k, across)))
    x = jnp.pad(x, [(0, 0)] * len(stack) + [(0, down * rows - m), (0, across * columns - k)])
    return x.reshape(*stack, down, rows, across, columns)


def _times(x: Array, scale: Array) -> Array:
    tiles = _tiles(x, scale.shape) * scale[..., None, :, None]
    *stack, down, rows, across, columns = tiles.shape
    return tiles.reshape(*stack, down * rows, across * columns)[..., : x.shape[-2], : x.shape[-1]]


def dynamic_scale(x: Array, dtype: str, group: Group) -> Array:
    amax = jnp.abs(_tiles(x, group_counts(x.shape, group))).max(axis=(-3, -1))
    return jnp.maximum(amax, 1e-10) / LARGEST_CODE[dtype]


def _unrounded_codes(x: Array, scale: Array, dtype: str) -> Array:
    lowest = -128.0 if dtype == "int8" else -LARGEST_CODE[dtype]
    return jnp.clip(_times(x, 1 / scale), lowest, LARGEST_CODE[dtype])


def encode(x: Array, scale: Array, dtype: str) -> Array:
    codes = _unrounded_codes(x, scale, dtype)
    return (jnp.round(codes) if dtype == "int8" else codes).astype(dtype_name(dtype))


def quantize(x: Array, dtype: str, group: Group) -> tuple[Array, Array]:
    scale = dynamic_scale(x, dtype, group)
    return encode(x, scale, dtype), scale


def codes_error(codes: Array, scale: Array, x: Array, dtype: str) -> Array:
    """The worst code's distance from `x`, where 1 is the most that rounding explains."""
    exact = _unrounded_codes(x, scale, dtype)
    half_step = 0.5 if dtype == "int8" else jnp.maximum(jnp.abs(exact) / 16, 2.0**-10)
    allowed = half_step + _PRODUCER_SLACK * jnp.abs(exact)
    return _worst(jnp.abs(codes.astype("float32") - exact) / allowed)


def floats_error(found: Array, exact: Array) -> Array:
    """The worst element's relative error, where 1 is the most that rounding explains."""
    return _worst(jnp.abs(found - exact) / (_PRODUCER_SLACK * jnp.abs(exact) + 1e-30))


def _worst(errors: Array) -> Array:
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def _as_float32(x: Array | Quantized) -> Array:
    if isinstance(x, Quantized):
        return _times(x.values.astype("float32"), x.scale)
    return x.astype("float32")


def product(a: Array | Quantized, b: Array | Quantized) -> Array:
    # The barrier keeps XLA from turning the reference back into an 8-bit product.
    return jnp.inner(*jax.lax.optimization_barrier((_as_float32(a), _as_float32(b))))


def product_error(
    out: Array, a: Array | Quantized, b: Array | Quantized, bias: Array | None = None
) -> Array:
    """The relative error, in norm, of the worst row of `a @ b.T + bias`."""
    exact = product(a, b)
    if bias is not None:
        exact += bias
    return _worst(jnp.linalg.norm(out - exact, axis=1) / jnp.linalg.norm(exact, axis=1))


def scaled_matmul(a: Quantized, b: Quantized, bias: Array) -> Array:
    sum_dtype = "int32" if a.dtype == jnp.int8 else "float32"
    sums = jax.lax.dot_general(
        a.values, b.values, (((1,), (1,)), ((), ())), preferred_element_type=sum_dtype
    )
    return (sums * a.scale * b.scale.T + bias).astype("bfloat16")
