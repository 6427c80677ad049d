"""A layer that sees a `vmap` before it is differentiated.

A custom derivative is batched after it is applied, so under `grad(vmap(f))` each example would make
a whole gradient of the weight, only to be summed. This primitive makes the batch more rows first.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxquant._basics.types import FLOATS, Array
from jaxquant._jax import flatten, private
from jaxquant._jax.gradients import shard_like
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


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, layer: _Layer, traced: Any) -> Any:
    def plain(arrays: dict[int, Array]) -> Array:
        # Its blocks may gather other axes, but the program around it knows the type of `fast`.
        return shard_like(layer.plain(*arrays.values()), traced.out_avals[0])

    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return jvp_of_moving(plain, dict(enumerate(primals)), moving)


def _for_each_example(layer: _Layer, axes: dict[int, int]) -> _Layer:
    """`axes` are those of the mapped operands, by their places."""

    def mapped(function: Callable[..., Array], *arrays: Array) -> Array:
        # `vmap` takes no shared argument that is sharded by a mesh axis of the batch, as in FSDP.
        def each(own: dict[int, Array]) -> Array:
            return function(*(own.get(i, array) for i, array in enumerate(arrays)))

        return jax.vmap(each, (axes,))({i: arrays[i] for i in axes})

    def plain(*arrays: Array) -> Array:
        # Each example makes a gradient of a shared float, and a mesh axis cannot shard that twice.
        batch = tuple(flatten.spec_of(arrays[i])[axis] for i, axis in axes.items())
        shared = (i not in axes and a.dtype.name in FLOATS for i, a in enumerate(arrays))
        pairs = zip(arrays, shared, strict=True)
        return mapped(layer.plain, *(flatten.gather(a, batch) if own else a for a, own in pairs))

    return _Layer(functools.partial(mapped, layer.fast), plain, 0)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, layer: _Layer, **_: Any) -> Any:
    if all((axis is not None) == (i < layer.rows) for i, axis in enumerate(axes)):
        pairs = zip(arrays, axes, strict=True)
        return _bind(
            layer, [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
        ), 0
    mapped = {i: axis for i, axis in enumerate(axes) if axis is not None}
    return _bind(_for_each_example(layer, mapped), arrays), 0


def _run(*arrays: Array, traced: Any, **_: Any) -> Array:
    return jaxpr_as_fun(traced)(*arrays)[0]


ROWWISE.def_impl(_run)
ROWWISE.def_abstract_eval(lambda *avals, layer, traced: traced.out_avals[0])
ad.primitive_jvps[ROWWISE] = _jvp
batching.primitive_batchers[ROWWISE] = _batch
mlir.register_lowering(ROWWISE, mlir.lower_fun(_run, multiple_results=False))
private.require_devices_during_lowering(ROWWISE)
