"""An 8-bit stand-in for `jax.lax.dot_general`."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._api.frameworks import framework_of
from jaxquant._api.linear import train_linear
from jaxquant._api.training import Recipe
from jaxquant._api.weights import check_scheme
from jaxquant._basics.types import FLOATS, Array, DTypeLike, check_dtype
from jaxquant._jax.adapter import JAX
from jaxquant._jax.flatten import Flattening, explicit_mesh, shard_batch_alike, shard_like_floats


def _as_axes(dimension_numbers: Any) -> tuple[list[int], list[int], list[int], list[int]]:
    def as_list(axes: Any) -> list[int]:
        return [operator.index(axis) for axis in axes]

    try:
        (lhs_k, rhs_k), (lhs_batch, rhs_batch) = dimension_numbers
        return as_list(lhs_k), as_list(rhs_k), as_list(lhs_batch), as_list(rhs_batch)
    except (TypeError, ValueError):
        raise ValueError(
            "dimension_numbers must be ((lhs_contracting, rhs_contracting), (lhs_batch, "
            f"rhs_batch)), each a sequence of axes; got {dimension_numbers!r}"
        ) from None


def _free_axes(name: str, array: Array, contracting: list[int], batch: list[int]) -> list[int]:
    free = [axis for axis in range(array.ndim) if axis not in contracting + batch]
    if sorted(free + contracting + batch) != list(range(array.ndim)):
        raise ValueError(
            f"dimension_numbers must name different axes of {name}, from 0 to {array.ndim - 1}; "
            f"got {contracting} to contract and {batch} as the batch"
        )
    return free


def _sizes(array: Array, axes: Sequence[int]) -> list[int]:
    return [array.shape[axis] for axis in axes]


def result_dtype(lhs: Array, rhs: Array, preferred_element_type: DTypeLike | None) -> str:
    dtypes = {check_dtype(name, x.dtype, FLOATS) for name, x in (("lhs", lhs), ("rhs", rhs))}
    if preferred_element_type is not None:
        return check_dtype("preferred_element_type", preferred_element_type, FLOATS)
    return dtypes.pop() if len(dtypes) == 1 else "float32"


def dot_general(
    lhs: Array,
    rhs: Array,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    scheme: str = "fp8",
    backward: str | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.dot_general` in 8 bits, differentiable in both operands straight through.

    `lhs` is quantised as the activations of `scheme`, and `rhs` as its weight, at every call.
    `backward` is as in `linear`. `precision` is taken because libraries pass it; 8-bit products
    have only one.
    """
    framework_of("rhs", rhs)
    if framework_of("lhs", lhs, rhs=rhs) is not JAX:
        raise TypeError("dot_general is for JAX arrays only: with torch tensors, use linear")
    out_dtype = result_dtype(lhs, rhs, preferred_element_type)
    check_scheme(scheme)
    recipe = Recipe.of(scheme, backward)
    lhs_k, rhs_k, lhs_batch, rhs_batch = _as_axes(dimension_numbers)
    lhs_free = _free_axes("lhs", lhs, lhs_k, lhs_batch)
    rhs_free = _free_axes("rhs", rhs, rhs_k, rhs_batch)
    batch, depths = _sizes(lhs, lhs_batch), _sizes(lhs, lhs_k)
    if (batch, depths) != (_sizes(rhs, rhs_batch), _sizes(rhs, rhs_k)):
        raise ValueError(
            f"dimension_numbers {dimension_numbers} pair axes of different sizes, in lhs "
            f"{lhs.shape} and rhs {rhs.shape}"
        )

    x = jnp.transpose(lhs, lhs_batch + lhs_free + lhs_k)
    k_first = rhs_k < rhs_free  # the order that is more likely to need no copy
    kernel = jnp.transpose(rhs, rhs_batch + (rhs_k + rhs_free if k_first else rhs_free + rhs_k))
    kernel, x = shard_batch_alike(len(batch), kernel, x)
    flattenings = []
    for start, axes in enumerate((rhs_k, rhs_free) if k_first else (rhs_free, rhs_k), len(batch)):
        flattenings.append(Flattening.of(kernel, start, len(axes), row_major="fp8-block" in recipe))
        kernel = flattenings[-1].flatten(kernel, start)
    k, n = flattenings if k_first else reversed(flattenings)
    x = k.flatten(x, x.ndim - len(lhs_k))

    product: Any = functools.partial(train_linear, recipe, out_dtype=out_dtype, transposed=k_first)
    for _ in batch:
        product = jax.vmap(product)
    out = n.unflatten(product(x, kernel), x.ndim - 1)
    if out_sharding is not None:
        return jax.sharding.reshard(out, out_sharding)
    if explicit_mesh(lhs, rhs) is None:
        return out
    numbers = (lhs_k, rhs_k), (lhs_batch, rhs_batch)
    return shard_like_floats(out, lambda: lax.dot_general(lhs, rhs, numbers))
