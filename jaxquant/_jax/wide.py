"""The float product with an 8-bit weight, which is the derivative of `linear`.

As one operation, it leaves a backward pass holding the codes and not the widened weight.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.call import Results, Run
from jaxquant._jax.numpy import pick
from jaxquant._ops.framework import weight_group
from jaxquant._ops.operation import Operation, Outputs, Spec
from jaxquant._ops.quantize import DEQUANTIZE, DequantizeOptions


class WideOptions(NamedTuple):
    out_dtype: str
    block_scaled: bool
    padding: int  # of the rows of `b`, past K
    backward: bool = False  # from [..., N] to [..., K]


def _rule(options: WideOptions, x: Spec, b: Spec, b_scale: Spec, index: Spec | None) -> Outputs:
    width = b.shape[-1] - options.padding if options.backward else b.shape[-2]
    return Outputs((Spec((*x.shape[:-1], width), options.out_dtype),))


WIDE_PRODUCT = Operation("wide_product", ("x", "b", "b_scale", "index"), WideOptions, _rule)


def after(x: Array, b_scale: Array, platform: str | None) -> tuple[Array, Array]:
    """Makes the scale wait for `x`. XLA would otherwise widen every layer's weight at the start."""
    if platform == "cpu" and x.size:  # which drops barriers before it schedules
        first = x[(0,) * x.ndim]
        never = (first < 0) & (first > 0)
        return x, jnp.where(never, 0, b_scale)
    both: tuple[Array, Array] = lax.optimization_barrier((x, b_scale))
    return both


def wide_product(
    run: Run, options: WideOptions, x: Array, b: Array, b_scale: Array, index: Array = None
) -> Results:
    b, b_scale = pick(b, index)[:, : b.shape[-1] - options.padding], pick(b_scale, index)
    group = weight_group(options.block_scaled, b_scale)
    dtype = options.out_dtype if x.dtype == options.out_dtype else "float32"
    wide: Array
    (wide,) = run(DEQUANTIZE, DequantizeOptions(dtype, *group), values=b, scale=b_scale)
    contracting = (x.ndim - 1,), (0 if options.backward else 1,)
    out = lax.dot_general(
        x.astype(dtype), wide, (contracting, ((), ())), preferred_element_type=jnp.float32
    )
    return (out.astype(options.out_dtype),)
