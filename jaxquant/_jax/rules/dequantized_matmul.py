"""The float product with an 8-bit weight, which is the derivative of `linear`.

As one operation, it leaves a backward pass holding the codes and not the dequantised weight.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.axes import LogicalAxes, Specs
from jaxquant._jax.call import Call, Results, Run
from jaxquant._jax.rules.common import RULES, Rules, loop, pick
from jaxquant._jax.rules.matmul import product_axes, sum_partial_products
from jaxquant._ops.framework import weight_group
from jaxquant._ops.matmul import LINEAR
from jaxquant._ops.operation import Operation, Outputs, Spec
from jaxquant._ops.quantize import DEQUANTIZE, DequantizeOptions


class Options(NamedTuple):
    out_dtype: str
    block_scaled: bool
    padding: int  # of the rows of `b`, past K
    backward: bool = False  # from [..., N] to [..., K]
    precision: str | None = None  # JAX's default at the call, which lowering no longer sees


def _rule(options: Options, x: Spec, b: Spec, **others: Spec) -> Outputs:
    width = b.shape[-1] - options.padding if options.backward else b.shape[-2]
    return Outputs((Spec((*x.shape[:-1], width), options.out_dtype),))


def _axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    return product_axes(call, inputs, call.options.padding != 0, call.options.backward)


def _after(x: Array, b_scale: Array, platform: str | None) -> tuple[Array, Array]:
    """Makes the scale depend on `x`, or XLA would dequantise every layer's weight at the start."""
    if platform == "cpu" and x.size:  # XLA's CPU compiler drops barriers before it schedules
        first = x[(0,) * x.ndim]
        never = (first < 0) & (first > 0)
        return x, jnp.where(never, 0, b_scale)
    both: tuple[Array, Array] = lax.optimization_barrier((x, b_scale))
    return both


def _multiply(
    run: Run, options: Options, x: Array, b: Array, b_scale: Array, index: Array = None
) -> Results:
    b, b_scale = pick(b, index)[:, : b.shape[-1] - options.padding], pick(b_scale, index)
    group = weight_group(options.block_scaled, b_scale)
    dtype = options.out_dtype if x.dtype == options.out_dtype else "float32"
    floats: Array
    (floats,) = run(DEQUANTIZE, DequantizeOptions(dtype, *group), values=b, scale=b_scale)
    contracting = (x.ndim - 1,), (0 if options.backward else 1,)
    numbers = contracting, ((), ())
    out = lax.dot_general(x.astype(dtype), floats, numbers, options.precision, jnp.float32)
    return (out.astype(options.out_dtype),)


def _expand(run: Run, call: Call, platform: str | None) -> Callable[..., list[Array]]:
    product = call.for_each_example(functools.partial(_multiply, run, call.options))

    def in_order(x: Array, b: Array, b_scale: Array, *index: Array) -> list[Array]:
        x, b_scale = _after(x, b_scale, platform)
        return product(x, b, b_scale, *index)

    return in_order


DEQUANTIZED_MATMUL = Operation(
    "dequantized_matmul", LINEAR.select("x", "b", "b_scale", "index"), Options, _rule, native=False
)
RULES[DEQUANTIZED_MATMUL] = Rules(_axes, loop, None, reduce=sum_partial_products, expand=_expand)
