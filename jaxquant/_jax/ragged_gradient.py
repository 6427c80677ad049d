"""The straight-through derivative of `ragged_linear`, in JAX."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxquant._basics.types import Array
from jaxquant._jax.call import Call, Inputs, as_call
from jaxquant._jax.gradients import add_terms, attach, shard_like
from jaxquant._jax.primitives import PRIMITIVES, bind, refuse_gradient, run, vary_alike
from jaxquant._jax.rules.grouped_product import FACTORS, GROUPED_PRODUCT, Options
from jaxquant._jax.rules.ragged import group_bounds
from jaxquant._jax.sharding import explicit_sharding
from jaxquant._ops.framework import FrozenWeight
from jaxquant._ops.layouts import Layout


def _product_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
    floats = ("x", "y") if "b_scale" in call.names else FACTORS
    moving = [slot for slot, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    if any(call.names[slot] not in floats for slot in moving):
        refuse_gradient(primals, tangents, call=call)
    (out,) = bind(call, primals)
    terms = [bind(call, [*primals[:i], tangents[i], *primals[i + 1 :]])[0] for i in moving]
    return [out], [add_terms(terms, out)]


def _product_transpose(cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
    """The cotangent takes the result's place, and the linear factor becomes the result."""
    (cotangent,), inputs = cotangents, dict(zip(call.names, arrays, strict=True))
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arrays)
    (linear,) = (name for name, array in inputs.items() if ad.is_undefined_primal(array))
    aval, result = inputs.pop(linear).aval, call.options.result
    options = call.options._replace(out_dtype=aval.dtype.name, result=linear)
    transposed, operands = as_call(GROUPED_PRODUCT, options, inputs | {result: cotangent})
    mapped = tuple((result, *(name for name in names if name != linear)) for names in call.mapped)
    (out,) = bind(transposed._replace(mapped=mapped), operands)
    if shared := [level for level, names in enumerate(call.mapped) if linear not in names]:
        out = out.sum(shared)
    return [shard_like(out, aval) if name == linear else None for name in call.names]


ad.primitive_jvps[PRIMITIVES[GROUPED_PRODUCT]] = _product_jvp
ad.primitive_transposes[PRIMITIVES[GROUPED_PRODUCT]] = _product_transpose


def on_every_device(array: Array) -> Array:
    """Gathers what explicit mesh axes shard, as JAX will not sort or index along those."""
    sharding = explicit_sharding(jax.typeof(array))
    return array if sharding is None else jax.sharding.reshard(array, sharding.update(spec=jax.P()))


def routing_of(group_sizes: Array, m: int) -> Inputs:
    """Group sizes as `GROUPED_PRODUCT` takes them. Rows past the last group get the expert E."""
    _, ends = group_bounds(on_every_device(group_sizes), m)
    row_experts = jnp.zeros(m, "int32").at[ends].add(1, mode="drop").cumsum(dtype="int32")
    return {"row_experts": row_experts, "experts": jnp.arange(len(ends), dtype="int32")}


def bias_of_rows(bias: Array, group_sizes: Array, out: Array) -> Array:
    """The bias of each row of `out`: its expert's, or zeros."""
    bias, _ = vary_alike(on_every_device(bias).astype("float32"), out)
    of_rows = bias.at[routing_of(group_sizes, out.shape[0])["row_experts"]]
    return of_rows.get(mode="fill", fill_value=0).astype(out.dtype)


@dataclasses.dataclass(frozen=True)
class _RaggedTangent:
    block_scaled: bool
    layout: Layout

    def __call__(self, arrays: Inputs, moving: Inputs) -> Array:
        out = arrays["out"]
        terms: list[Array] = []
        if (x := moving.get("x")) is not None:
            routing = routing_of(arrays["group_sizes"], out.shape[0])
            weight = {name: arrays.get(name) for name in ("b", "b_scale", "index")}
            as_it_is = self.layout.in_rows and arrays["b"].shape[-1] == x.shape[-1]
            depth = None if as_it_is else x.shape[-1]
            precision = jax.default_matmul_precision.value
            options = Options(out.dtype.name, "y", precision, self.block_scaled, self.layout, depth)
            terms += run(GROUPED_PRODUCT, options, x=x, **weight, **routing)
        if (bias := moving.get("bias")) is not None:
            terms.append(bias_of_rows(bias, arrays["group_sizes"], out))
        return add_terms(terms, out)


def straight_through(
    out: Array, x: Array | None, bias: Array | None, weight: FrozenWeight, group_sizes: Array
) -> Array:
    tangent = _RaggedTangent(weight.block_scaled, weight.layout)
    arrays = {"b": weight.values, "b_scale": weight.scale, "index": weight.layer}
    return attach(tangent, out, x=x, bias=bias, group_sizes=group_sizes, **arrays)


def float_ragged_dot(
    kernels: Array, group_sizes: Array, x: Array, tangent: Array, out: Array
) -> Array:
    """`lax.ragged_dot` with a `tangent` of the kernels, as a tangent of `out`."""
    # Read as [E, N, K], the kernels lead from N to K.
    options = Options(out.dtype.name, "x", jax.default_matmul_precision.value)
    routing = routing_of(group_sizes, x.shape[0])
    like = jax.lax.stop_gradient(kernels)
    return add_terms(run(GROUPED_PRODUCT, options, y=x, b=tangent, like=like, **routing), out)
