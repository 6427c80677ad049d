"""The straight-through derivative of `linear`, in JAX."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._basics.types import Array
from jaxquant._jax.call import Call, Inputs
from jaxquant._jax.primitives import PRIMITIVES, bind, refuse_gradient, run, vary_alike
from jaxquant._jax.rules.dequantized_matmul import DEQUANTIZED_MATMUL, Options
from jaxquant._jax.sharding import bias_rows, explicit_sharding
from jaxquant._jax.traced import jvp_of_moving, split_traced
from jaxquant._ops.framework import FrozenWeight
from jaxquant._ops.layouts import Layout


def shard_like(array: Array, aval: Any) -> Array:
    sharding = explicit_sharding(aval)
    return array if sharding is None else jax.sharding.reshard(array, sharding)


def _matmul_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[1:]):
        refuse_gradient(primals, tangents, call=call)
    return bind(call, primals), bind(call, [ad.instantiate_zeros(tangents[0]), *primals[1:]])


def _matmul_transpose(cotangents: Sequence[Any], x: Any, *weight: Array, call: Call) -> list[Any]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None] * len(call.names)
    options = call.options._replace(out_dtype=x.aval.dtype.name, backward=not call.options.backward)
    mapped = tuple(names if "x" in names else ("x", *names) for names in call.mapped)
    (out,) = bind(call._replace(options=options, mapped=mapped), [cotangent, *weight])
    if shared := [level for level, names in enumerate(call.mapped) if "x" not in names]:
        out = out.sum(shared)
    return [shard_like(out, x.aval), *(None for _ in weight)]


ad.primitive_jvps[PRIMITIVES[DEQUANTIZED_MATMUL]] = _matmul_jvp
ad.primitive_transposes[PRIMITIVES[DEQUANTIZED_MATMUL]] = _matmul_transpose


class _Static(NamedTuple):
    # Of one example: (arrays, tangents), each by name. A tangent that is zero is `None`.
    tangent: Callable[[Inputs, Inputs], Array]
    names: tuple[str, ...]  # of the operands, which start with "out"
    # For each `vmap` around the call, outermost first, the axis that it maps of each operand.
    mapped: tuple[tuple[int | None, ...], ...] = ()


# Returns `out`, with a derivative in `x` and `bias`. It is not a `custom_jvp`: jax 0.10
# and 0.11 drop those when they differentiate a `scan`, and a second derivative would be zero.
_ATTACH = Primitive("jaxquant_straight_through")


def add_terms(terms: Sequence[Array], out: Array) -> Array:
    """Their sum, as a tangent of `out`."""
    terms = [vary_alike(shard_like(term, jax.typeof(out)), out)[0] for term in terms]
    return functools.reduce(jnp.add, terms)


@dataclasses.dataclass(frozen=True)
class _LinearTangent:
    block_scaled: bool
    layout: Layout

    def __call__(self, arrays: Inputs, moving: Inputs) -> Array:
        out = arrays["out"]
        terms: list[Array] = []
        if (x := moving.get("x")) is not None:
            b = self.layout.as_rows(arrays["b"], x.shape[-1])
            padding, precision = b.shape[-1] - x.shape[-1], jax.default_matmul_precision.value
            options = Options(out.dtype.name, self.block_scaled, padding, precision=precision)
            weight = {"b": b, "b_scale": arrays["b_scale"], "index": arrays.get("index")}
            terms += run(DEQUANTIZED_MATMUL, options, x=x, **weight)
        if (bias := moving.get("bias")) is not None:
            terms.append(bias_rows(bias, out).astype(out.dtype))
        return add_terms(terms, out)


def _tangent(static: _Static, primals: Sequence[Array], tangents: Sequence[Array]) -> Array:
    arrays, moving = (dict(zip(static.names, each, strict=True)) for each in (primals, tangents))
    return static.tangent(arrays, moving)


def _attach_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, static: _Static) -> Any:
    out = _ATTACH.bind(*primals, static=static)
    moving = tuple(  # a tangent of any other input has raised already
        tangent if name in ("x", "bias") and not isinstance(tangent, ad.Zero) else None
        for name, tangent in zip(static.names, tangents, strict=True)
    )
    if all(tangent is None for tangent in moving):
        return out, tangents[0]
    tangent_of: Any = functools.partial(_tangent, static)
    for axes in reversed(static.mapped):
        tangent_of = jax.vmap(tangent_of, (axes, axes), axes[0])
    return out, tangent_of(tuple(primals), moving)


def _attach_batch(arrays: Sequence[Array], axes: Sequence[int | None], *, static: _Static) -> Any:
    static = static._replace(mapped=(tuple(axes), *static.mapped))
    return _ATTACH.bind(*arrays, static=static), axes[0]  # `out` was made from all the others


_ATTACH.def_impl(lambda out, *others, static: out)
_ATTACH.def_abstract_eval(lambda out, *others, static: out)
ad.primitive_jvps[_ATTACH] = _attach_jvp
batching.primitive_batchers[_ATTACH] = _attach_batch
mlir.register_lowering(_ATTACH, lambda ctx, out, *others, static: [out])


def attach(tangent: Callable[[Inputs, Inputs], Array], out: Array, **arrays: Array | None) -> Array:
    """Gives `out` a derivative in the arrays `x` and `bias`. `tangent` is as in `_Static`."""
    for name in ("x", "bias"):
        if not isinstance(arrays.get(name), jax.core.Tracer):
            arrays.pop(name, None)
    if "x" not in arrays and "bias" not in arrays:
        return out
    given = {name: array for name, array in arrays.items() if array is not None}
    return _ATTACH.bind(out, *given.values(), static=_Static(tangent, ("out", *given)))


def straight_through(
    out: Array, x: Array | None, bias: Array | None, weight: FrozenWeight
) -> Array:
    tangent = _LinearTangent(weight.block_scaled, weight.layout)
    arrays = {"b": weight.values, "b_scale": weight.scale, "index": weight.layer}
    return attach(tangent, out, x=x, bias=bias, **arrays)


def unless_differentiated(
    fast: Callable[..., Array], plain: Callable[..., Array], *trees: Any
) -> Array:
    traced, rebuild = split_traced(trees)
    if not traced:
        return fast(*trees)

    def jvp(primals: Any, tangents: Any) -> Any:
        moving = {i: t for i, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
        return jvp_of_moving(lambda arrays: plain(*rebuild(arrays)), primals[0], moving)

    function = jax.custom_jvp(lambda arrays: fast(*rebuild(arrays)))
    function.defjvp(jvp, symbolic_zeros=True)
    return function(traced)
