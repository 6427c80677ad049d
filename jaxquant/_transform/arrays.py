"""Reshapes and slices that keep an array's explicit sharding, or else are plain ones."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._basics.types import Array, Shape
from jaxquant._jax.axes import AxisSpec
from jaxquant._jax.flatten import explicit_mesh, spec_of
from jaxquant._jax.sharding import explicit_sharding, partition_spec

T = TypeVar("T")


def shard_counts(spec: AxisSpec, mesh: Any) -> Shape:
    return tuple(math.prod(mesh.shape[name] for name in mesh_axes) for mesh_axes in spec)


def to_outermost(
    values: Sequence[T], counts: Shape, pieces: Sequence[Shape], none: T
) -> tuple[T, ...]:
    """When axes are split into pieces, the first piece of each takes its shards, if it can."""
    result: list[T] = []
    for value, count, sizes in zip(values, counts, pieces, strict=True):
        first = next((place for place, size in enumerate(sizes) if size > 1), 0)
        result += (
            value if i == first and size % count == 0 else none for i, size in enumerate(sizes)
        )
    return tuple(result)


def reshape(array: Array, shape: Shape, spec: AxisSpec) -> Array:
    mesh = explicit_mesh(array)
    if mesh is None:
        return array.reshape(shape)
    sharding = jax.NamedSharding(mesh, partition_spec(spec))
    return jax.sharding.reshard(jnp.reshape(array, shape, out_sharding=sharding), sharding)


def split_axes(array: Array, pieces: Sequence[Shape]) -> Array:
    """Reshapes each axis to its own sizes."""
    shape, mesh, spec = sum(pieces, ()), explicit_mesh(array), spec_of(array)
    if shape == array.shape:
        return array
    return reshape(array, shape, to_outermost(spec, shard_counts(spec, mesh), pieces, ()))


def arrange(array: Array, labels: Sequence[int], wanted: Sequence[int]) -> Array:
    """Reorders labelled axes. A label that only one list has is of an axis of size 1."""
    array = jnp.squeeze(array, [axis for axis, label in enumerate(labels) if label not in wanted])
    kept = [label for label in labels if label in wanted]
    array = jnp.transpose(array, [kept.index(label) for label in wanted if label in kept])
    return jnp.expand_dims(array, [axis for axis, label in enumerate(wanted) if label not in kept])


def window(array: Array, axis: int, start: Any, size: int) -> Array:
    spec = spec_of(array)
    if size % shard_counts(spec, explicit_mesh(array))[axis]:
        array = reshape(array, array.shape, (*spec[:axis], (), *spec[axis + 1 :]))
    if isinstance(start, int):
        return lax.slice_in_dim(array, start, start + size, axis=axis)
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def conform(array: Array, aval: Any) -> Array:
    """Gives an array the type that the float program has here: shape, dtype and sharding."""
    sharding = explicit_sharding(aval)
    array = jnp.reshape(array.astype(aval.dtype), aval.shape, out_sharding=sharding)
    if sharding is not None:
        array = jax.sharding.reshard(array, sharding)
    return varying_like(array, aval)


def varying_like(array: Array, aval: Any) -> Array:
    missing = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(missing), to="varying") if missing else array
