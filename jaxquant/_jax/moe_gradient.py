"""The derivative of `moe` in JAX, which is that of its steps: sort, two ragged products, sum."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxquant._basics.types import Array
from jaxquant._jax.call import Inputs
from jaxquant._jax.gradients import add_terms, attach
from jaxquant._jax.primitives import vary_alike
from jaxquant._jax.ragged_gradient import on_every_device
from jaxquant._jax.rules.moe import local_experts
from jaxquant._jax.sharding import explicit_sharding, explicit_spec


def _in_steps(
    mlps: Callable[[Array, Array], Array], count: int, x: Array, experts: Array, weights: Array
) -> Array:
    """`x` is `[tokens, D]`. An expert of `count` stands for none."""
    (tokens, top_k), width = experts.shape, x.shape[-1]
    order = jnp.argsort(experts.ravel(), stable=True)
    sizes = jnp.zeros(count, "int32").at[experts.ravel()].add(1, mode="drop")
    # Only permutations, so that the backward pass adds in a fixed order.
    slots = jnp.broadcast_to(x[:, None], (tokens, top_k, width)).reshape(tokens * top_k, width)
    terms = on_every_device(mlps(slots.at[order].get(unique_indices=True), sizes))
    terms = terms.at[jnp.argsort(order)].get(unique_indices=True).reshape(tokens, top_k, width)
    weights = jnp.where(experts < count, weights, 0).astype("float32")
    return (terms.astype("float32") * weights[..., None]).sum(1).astype(terms.dtype)


def _tangent_of_steps(arrays: Inputs, moving: Inputs) -> Array:
    return add_terms([moving["x"]], arrays["out"])


def moe_gradients(
    out: Array,
    mlps: Callable[[Array, Array], Array],
    count: int,
    x: Array,
    ids: Array,
    weights: Array,
    first_expert: Array | None,
) -> Array:
    # Devices that have tokens of their own on explicit axes each sort their own.
    sharding = explicit_sharding(jax.typeof(out))
    mesh_axes = sum(explicit_spec(jax.typeof(out))[:-1], ()) if sharding else ()
    parts = math.prod(sharding.mesh.shape[name] for name in mesh_axes)
    by_part = sharding and sharding.update(spec=jax.P(mesh_axes or None))

    def split(array: Array) -> Array:
        shape = parts, math.prod(out.shape[:-1]) // parts, array.shape[-1]
        return jnp.reshape(array, shape, out_sharding=by_part)

    @jax.checkpoint  # the backward pass then keeps `x`, and not `top_k` times as many rows
    def steps(x: Array, weights: Array) -> Array:
        x, experts, weights, _ = vary_alike(
            x, local_experts(ids, first_expert, count), weights, out
        )
        each = jax.vmap(functools.partial(_in_steps, mlps, count))
        return jnp.reshape(
            each(*map(split, (x, experts, weights))), out.shape, out_sharding=sharding
        )

    return attach(_tangent_of_steps, out, x=steps(x, weights))
