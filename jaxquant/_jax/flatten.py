"""Flattens the operands of a general product into matrices, whatever their explicit sharding.

JAX merges axes only if none but the first is sharded, and `vmap` needs a batch axis to be sharded
alike in every operand. `dot_general` asks for neither. Without explicit axes these are reshapes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._basics.types import Array, Shape
from jaxquant._jax import private
from jaxquant._jax.axes import AxisSpec
from jaxquant._jax.sharding import explicit_sharding, explicit_spec, partition_spec


def spec_of(array: Array) -> AxisSpec:
    return explicit_spec(jax.typeof(array))


def explicit_mesh(*arrays: Array | None) -> Any:
    """The mesh whose explicit axes shard any of these arrays, or `None`."""
    sharded = (array for array in arrays if array is not None and any(spec_of(array)))
    return next((jax.typeof(array).sharding.mesh for array in sharded), None)


def _reshard(array: Array, mesh: Any, spec: AxisSpec) -> Array:
    if spec == spec_of(array):
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, partition_spec(spec)))


def shard_like(array: Array, other: Array) -> Array:
    return _reshard(array, explicit_mesh(other, array), spec_of(other))


def _without(spec: AxisSpec, taken: AxisSpec) -> AxisSpec:
    return tuple(tuple(a for a in axes if not any(a in each for each in taken)) for axes in spec)


def gather(array: Array, over: AxisSpec) -> Array:
    """`array`, which none of these mesh axes shards any more."""
    return _reshard(array, explicit_mesh(array), _without(spec_of(array), over))


def unmark_reduced(array: Array) -> Array:
    """A `reduced` array needs an unreduced gradient, which the transpose of this reshard makes."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec.reduced:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=partition_spec(spec_of(array))))


def shard_batch_alike(count: int, weight: Array, x: Array, *others: Array | None) -> list[Array]:
    """Shards the first `count` axes of all the arrays as the weight's, or else as those of `x`."""
    arrays = [None if a is None else unmark_reduced(a) for a in (weight, x, *others)]
    if not count or (mesh := explicit_mesh(*arrays)) is None:
        return arrays
    own = spec_of(weight)[:count]
    batch = tuple(a or b for a, b in zip(own, _without(spec_of(x)[:count], own), strict=True))
    return [
        None if a is None else _reshard(a, mesh, batch + _without(spec_of(a)[count:], batch))
        for a in arrays
    ]


def _only_outermost(spec: AxisSpec, sizes: Shape) -> AxisSpec:
    outermost = next((axis for axis, size in enumerate(sizes) if size > 1), 0)
    return tuple(axes if axis == outermost else () for axis, axes in enumerate(spec))


class Flattening(NamedTuple):
    """How adjacent axes of a weight become one: its N or its K.

    If an inner one is sharded, the flat axis holds one device's elements after another's, so that
    nothing moves between devices. Arrays that are flattened alike still line up.
    """

    sizes: Shape
    spec: AxisSpec
    mesh: Any

    @classmethod
    def of(cls, weight: Array, start: int, count: int, *, row_major: bool) -> "Flattening":
        """`row_major` keeps a reshape's order, as blocks need, by gathering inner axes."""
        sizes, spec = weight.shape[start : start + count], spec_of(weight)[start : start + count]
        return cls(
            sizes, _only_outermost(spec, sizes) if row_major else spec, explicit_mesh(weight)
        )

    @property
    def _is_row_major(self) -> bool:
        return self.spec == _only_outermost(self.spec, self.sizes)

    def _shards(self) -> tuple[Shape, Shape]:
        """How many there are along each axis, and the shape of one."""
        counts = tuple(math.prod(self.mesh.shape[name] for name in axes) for axes in self.spec)
        return counts, tuple(size // n for size, n in zip(self.sizes, counts, strict=True))

    def flatten(self, array: Array, start: int) -> Array:
        if len(self.sizes) == 1:
            return array
        count, mesh, spec = len(self.sizes), explicit_mesh(array), spec_of(array)
        stop = start + count
        own = spec[start:stop]
        if self._is_row_major:
            own = _only_outermost(own, self.sizes)
        elif own != self.spec:
            own = ((),) * count
        array = _reshard(array, mesh, spec[:start] + own + spec[stop:])
        if not self._is_row_major:
            pairs = tuple(size for pair in zip(*self._shards(), strict=True) for size in pair)
            array = _replace_axes(array, start, count, pairs, sum(((a, ()) for a in own), ()))
            array = jnp.moveaxis(array, range(start, stop + count, 2), range(start, stop))
            count *= 2
        return _replace_axes(array, start, count, (math.prod(self.sizes),), (sum(own, ()),))

    def unflatten(self, array: Array, axis: int) -> Array:
        if len(self.sizes) == 1:
            return array
        count, found = len(self.sizes), spec_of(array)[axis]
        own = tuple(tuple(name for name in axes if name in found) for axes in self.spec)
        if self._is_row_major:
            return _replace_axes(array, axis, 1, self.sizes, own)
        array = _replace_axes(array, axis, 1, sum(self._shards(), ()), own + ((),) * count)
        array = jnp.moveaxis(array, range(axis, axis + count), range(axis, axis + 2 * count, 2))
        return _replace_axes(array, axis, 2 * count, self.sizes, own)


def _replace_axes(array: Array, start: int, count: int, sizes: Shape, spec: AxisSpec) -> Array:
    """Reshapes `count` axes to `sizes`, with this partition spec."""
    shape, whole, stop = array.shape, spec_of(array), start + count
    shape, spec = shape[:start] + sizes + shape[stop:], whole[:start] + spec + whole[stop:]
    mesh = explicit_mesh(array)
    sharding = None if mesh is None else jax.NamedSharding(mesh, partition_spec(spec))
    return jnp.reshape(array, shape, out_sharding=sharding)


def as_matrix(array: Array, row_axes: int, batch_axes: int = 0) -> Array:
    for start, count in enumerate((row_axes, array.ndim - batch_axes - row_axes), batch_axes):
        array = Flattening.of(array, start, count, row_major=True).flatten(array, start)
    return array


def shard_like_floats(out: Array, float_call: Callable[[], Array]) -> Array:
    """Gives `out` the explicit sharding of the float operation's result, if JAX can infer one."""
    shardings = []
    try:
        jax.eval_shape(lambda: shardings.append(explicit_sharding(jax.typeof(float_call()))))
    except private.SHARDING_ERRORS:
        return out
    return jax.sharding.reshard(out, shardings[0])
