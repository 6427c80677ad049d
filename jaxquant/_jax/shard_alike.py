"""Gives a traced array the sharding of another on automatic axes, which no trace can see."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning

from jaxquant._basics.types import Array


def _second(model: Array, array: Array) -> Array:
    return array


def _partition(mesh: Any, arguments: Any, result: Any) -> Any:
    sharding = arguments[0].sharding
    return mesh, _second, sharding, (sharding, sharding)


def _sharding_rule(mesh: Any, types: Any, results: Any) -> SdyShardingRule:
    """The result shares its axes with the model alone."""
    rank = len(types[0].shape)
    model, array = (ArrayMapping(*(f"{name}{i}" for i in range(rank))) for name in "ma")
    return SdyShardingRule((model, array), (model,))


_alike = custom_partitioning(_second)
_alike.def_partition(_partition, sharding_rule=_sharding_rule)


def shard_alike(model: Array, array: Array) -> Array:
    mesh = jax.typeof(model).sharding.mesh
    is_automatic = mesh.are_all_axes_auto and mesh.size > 1
    is_plain = array.ndim > 0 and not jnp.issubdtype(array.dtype, jax.dtypes.extended)
    return _alike(model, array) if is_automatic and is_plain else array
