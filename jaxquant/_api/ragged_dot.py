"""An 8-bit stand-in for `jax.lax.ragged_dot`."""

import functools
from typing import Any

import jax
from jax import lax

from jaxquant._api.dot_general import result_dtype, straight_through_jvp
from jaxquant._api.experts import as_integers
from jaxquant._api.frameworks import framework_of
from jaxquant._api.quantized import Quantized
from jaxquant._api.ragged import ragged_linear
from jaxquant._api.weights import check_scheme, quantize_weight
from jaxquant._basics.types import INTEGERS, Array, DTypeLike
from jaxquant._jax.adapter import JAX
from jaxquant._jax.ragged_gradient import float_ragged_dot
from jaxquant._ops.operation import check_shape, spec_of


def _weight(scheme: str, kernels: Array) -> Quantized:
    return quantize_weight(kernels, scheme, contract_axes=1, batch_axes=0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _product(scheme: str, out_dtype: str, x: Array, kernels: Array, group_sizes: Array) -> Array:
    return ragged_linear(x, _weight(scheme, kernels), group_sizes, out_dtype=out_dtype)


def _product_jvp(scheme: str, out_dtype: str, primals: Any, tangents: Any) -> Any:
    w, group_sizes = _weight(scheme, primals[1]), primals[2]
    layer = functools.partial(ragged_linear, w=w, group_sizes=group_sizes, out_dtype=out_dtype)
    floats_product = functools.partial(float_ragged_dot, *primals[1:])
    return straight_through_jvp(layer, w, floats_product, primals, tangents)


_product.defjvp(_product_jvp, symbolic_zeros=True)


def ragged_dot(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    scheme: str = "fp8",
    group_offset: None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.ragged_dot` in 8 bits, differentiable in both operands straight through.

    `lhs` `[M, K]` is quantised as the activations of `scheme`, and `rhs` `[E, K, N]` as its
    weights, at every call. `group_sizes` is as in `ragged_linear`. `precision` and `group_offset`
    are taken because libraries pass them: 8-bit products have one precision, and, as in JAX, there
    can be no offset.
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
    out = _product(scheme, out_dtype, lhs, rhs, as_integers(JAX, "group_sizes", group_sizes))
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)
