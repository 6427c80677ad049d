"""A layer that sees a `vmap` before it is differentiated.

A custom derivative is batched after it is applied, so under `grad(vmap(f))` each example would make
a whole gradient of the weight, only to be summed. This primitive makes the batch more rows first.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxquant._basics.types import Array
from jaxquant._jax import private
from jaxquant._jax.traced import jvp_of_moving, split_traced

ROWWISE = Primitive("jaxquant_rowwise")


@dataclasses.dataclass(frozen=True, repr=False)
class _Layer:
    fast: Callable[..., Array]
    plain: Callable[..., Array]
    rows: int  # how many of the operands hold rows


def _bind(layer: _Layer, arrays: Sequence[Array]) -> Array:
    return ROWWISE.bind(*arrays, layer=layer, traced=jax.make_jaxpr(layer.fast)(*arrays))


def rowwise(
    fast: Callable[..., Array], plain: Callable[..., Array], rows: Any, *others: Any
) -> Array:
    traced, rebuild = split_traced((rows, *others))
    if not traced:
        return fast(rows, *others)
    places, count = list(traced), len(jax.tree.leaves(rows))

    def flat(function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *arrays: function(*rebuild(dict(zip(places, arrays, strict=True))))

    all_are_traced = all(place in traced for place in range(count))
    return _bind(_Layer(flat(fast), flat(plain), count * all_are_traced), list(traced.values()))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, layer: _Layer, **_: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return jvp_of_moving(lambda own: layer.plain(*own.values()), dict(enumerate(primals)), moving)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, layer: _Layer, **_: Any) -> Any:
    if all((axis is not None) == (i < layer.rows) for i, axis in enumerate(axes)):
        pairs = zip(arrays, axes, strict=True)
        return _bind(
            layer, [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
        ), 0
    fast, plain = (jax.vmap(function, tuple(axes)) for function in (layer.fast, layer.plain))
    return _bind(_Layer(fast, plain, 0), arrays), 0


def _run(*arrays: Array, traced: Any, **_: Any) -> Array:
    return jaxpr_as_fun(traced)(*arrays)[0]


ROWWISE.def_impl(_run)
ROWWISE.def_abstract_eval(lambda *avals, layer, traced: traced.out_avals[0])
ad.primitive_jvps[ROWWISE] = _jvp
batching.primitive_batchers[ROWWISE] = _batch
mlir.register_lowering(ROWWISE, mlir.lower_fun(_run, multiple_results=False))
private.require_devices_during_lowering(ROWWISE)
