"""The straight-through derivative of `linear`, in JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._frameworks.base import NO_GRADIENT_MESSAGE, FrozenWeight
from jaxquant._frameworks.jax_call import Call
from jaxquant._frameworks.jax_primitives import PRIMITIVES, bind, run, vary_alike
from jaxquant._frameworks.jax_sharding import bias_rows, explicit_sharding
from jaxquant._frameworks.jax_wide import WIDE_PRODUCT, WideOptions
from jaxquant._panels import from_panels
from jaxquant._types import Array, Shape


def _shard_like(array: Array, aval: Any) -> Array:
    sharding = explicit_sharding(aval)
    return array if sharding is None else jax.sharding.reshard(array, sharding)


def _wide_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[1:]):
        raise TypeError(NO_GRADIENT_MESSAGE.format("8-bit weight"))
    return bind(call, primals), bind(call, [ad.instantiate_zeros(tangents[0]), *primals[1:]])


def _wide_transpose(cotangents: Sequence[Any], x: Any, *weight: Array, call: Call) -> list[Any]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None] * len(call.names)
    options = call.options._replace(out_dtype=x.aval.dtype.name, backward=not call.options.backward)
    mapped = tuple(names if "x" in names else ("x", *names) for names in call.mapped)
    (out,) = bind(call._replace(options=options, mapped=mapped), [cotangent, *weight])
    if shared := [level for level, names in enumerate(call.mapped) if "x" not in names]:
        out = out.sum(shared)
    return [_shard_like(out, x.aval), *(None for _ in weight)]


ad.primitive_jvps[PRIMITIVES[WIDE_PRODUCT]] = _wide_jvp
ad.primitive_transposes[PRIMITIVES[WIDE_PRODUCT]] = _wide_transpose


# In jax 0.10 and 0.11, differentiating a `scan` drops its custom rules, and a second derivative
# would be zero. This primitive stays behind in the rule's place: it returns its first operand,
# and refuses a derivative in the others.
_GUARD = Primitive("jaxquant_gradient_guard")


def _refuse_lost_rule(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "jaxquant's linear and dot_general have no second derivative through lax.scan: "
        "unroll the loop in Python, or use jax 0.12.1 or later"
    )


_GUARD.def_impl(lambda out, *others: out)
_GUARD.def_abstract_eval(lambda out, *others: out)
ad.primitive_jvps[_GUARD] = _refuse_lost_rule
batching.primitive_batchers[_GUARD] = lambda arrays, axes: (_GUARD.bind(*arrays), axes[0])
mlir.register_lowering(_GUARD, lambda ctx, out, *others: [out])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attach(
    block_scaled: bool, unpacked: Shape | None, out: Array, x: Array, bias: Array, weight: Any
) -> Array:
    return _GUARD.bind(out, *(array for array in (x, bias) if isinstance(array, jax.core.Tracer)))


def _attach_jvp(
    block_scaled: bool, unpacked: Shape | None, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    out, x, _, weight = primals
    _, x_tangent, bias_tangent, _ = tangents  # whatever else has a tangent has refused already
    aval = jax.typeof(out)
    terms: list[Array] = []
    if not isinstance(x_tangent, SymbolicZero | None):
        if unpacked:
            weight = weight | {"b": from_panels(weight["b"], unpacked)}
        options = WideOptions(out.dtype.name, block_scaled, weight["b"].shape[-1] - x.shape[-1])
        terms += run(WIDE_PRODUCT, options, x=x_tangent, **weight)
    if not isinstance(bias_tangent, SymbolicZero | None):
        terms.append(bias_rows(bias_tangent, out).astype(out.dtype))
    terms = [vary_alike(_shard_like(term, aval), out)[0] for term in terms]
    tangent = functools.reduce(jnp.add, terms) if terms else tangents[0]
    return _attach(block_scaled, unpacked, *primals), tangent


_attach.defjvp(_attach_jvp, symbolic_zeros=True)


def straight_through(
    out: Array, x: Array | None, bias: Array | None, weight: FrozenWeight
) -> Array:
    if not any(isinstance(array, jax.core.Tracer) for array in (x, bias)):
        return out
    arrays = {"b": weight.values, "b_scale": weight.scale, "index": weight.layer}
    return _attach(weight.block_scaled, weight.unpacked, out, x, bias, arrays)


def unless_differentiated(
    fast: Callable[..., Array], plain: Callable[..., Array], *arrays: Array | None
) -> Array:
    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        return fast(*arrays)

    def jvp(primals: Any, tangents: Any) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero | None)}

        def of_moving(own: dict[int, Array]) -> Array:
            return plain(*(own.get(i, primal) for i, primal in enumerate(primals)))

        return jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])

    function = jax.custom_jvp(fast)
    function.defjvp(jvp, symbolic_zeros=True)
    return function(*arrays)
