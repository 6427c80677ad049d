"""An 8-bit stand-in for `jax.lax.ragged_dot`."""

from typing import Any

import jax
from jax import lax

from jaxquant._api.dot_general import result_dtype
from jaxquant._api.frameworks import framework_of
from jaxquant._api.ragged import train_ragged_linear
from jaxquant._api.training import Recipe
from jaxquant._api.weights import check_scheme
from jaxquant._basics.types import INTEGERS, Array, DTypeLike
from jaxquant._jax.adapter import JAX
from jaxquant._ops.operation import check_shape, spec_of


def ragged_dot(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    scheme: str = "fp8",
    backward: str | None = None,
    group_offset: None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.ragged_dot` in 8 bits, differentiable in both operands straight through.

    `lhs` `[M, K]` is quantised as the activations of `scheme`, and `rhs` `[E, K, N]` as its
    weights, at every call. `group_sizes` and `backward` are as in `ragged_linear`. `precision` and
    `group_offset` are taken because libraries pass them: 8-bit products have one precision, and, as
    in JAX, there can be no offset.
    """
    framework_of("rhs", rhs)
    framework_of("group_sizes", group_sizes)
    if framework_of("lhs", lhs, rhs=rhs, group_sizes=group_sizes) is not JAX:
        raise TypeError("ragged_dot is for JAX arrays only: with torch tensors, use ragged_linear")
    out_dtype = result_dtype(lhs, rhs, preferred_element_type)
    check_scheme(scheme)
    if group_offset is not None:
        raise ValueError("group_offset must be None: slice rhs and group_sizes instead")
    if (lhs.ndim, rhs.ndim) != (2, 3) or lhs.shape[1] != rhs.shape[1] or rhs.shape[0] == 0:
        raise ValueError(
            f"lhs must be [M, K] and rhs [E, K, N] with E > 0, got shapes {lhs.shape} and "
            f"{rhs.shape}"
        )
    check_shape("group_sizes", spec_of(group_sizes), rhs.shape[:1], INTEGERS)
    recipe = Recipe.of(scheme, backward)
    out = train_ragged_linear(recipe, lhs, rhs, group_sizes, out_dtype=out_dtype, transposed=True)
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)
