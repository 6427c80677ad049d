"""`requantize`."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._api.quantized import Quantized, check_quantized, describe
from jaxquant._api.weights import SCHEMES
from jaxquant._basics import groups
from jaxquant._basics.types import FLOATS, Array, dtype_name
from jaxquant._jax.shard_alike import shard_alike
from jaxquant._jax.sharding import explicit_sharding
from jaxquant._transform.encode import encode
from jaxquant._transform.program import dotted, is_array, is_weight
from jaxquant._transform.weight import QuantizedWeight


def _check_codes(name: str, old: QuantizedWeight, q: Quantized) -> None:
    check_quantized(name, q)
    form, (dtype, group) = old.form, SCHEMES[old.scheme]
    *stack, n, k = form.layout.matrix_shape
    shape = (*(stack[axis] for axis in form.order if axis < len(stack)), n, k)
    batches = ([size for size in own[:-2] if size != 1] for own in (shape, q.shape))
    if q.shape[-2:] != (n, k) or next(batches) != next(batches):
        raise ValueError(f"{name} must be a Quantized of shape {shape}, [*batch, N, K]; got {q}")
    suitable = [group] if form.layout.has_blocks else [group, groups.PER_TENSOR]
    is_tiled = any(groups.tiles_alike(q.shape, q.group, own) for own in suitable)
    if dtype_name(q.dtype) != dtype or q.zero_point is not None or not is_tiled:
        raise ValueError(f"{name} must be in {old.scheme}: {dtype} in groups of {group}; got {q}")


def check_leaf(name: str, old: Any, new: Any) -> None:
    """Raises unless `new` can take the place of `old`."""
    if isinstance(new, Quantized) and is_weight(old):
        return _check_codes(name, old, new)
    if not (is_weight(old) or is_array(old)):
        return None
    if isinstance(new, Quantized):
        raise ValueError(f"{name} is a Quantized, but was left in float: pass dequantised values")
    if not is_array(new) and (is_weight(old) or not isinstance(new, int | float)):
        raise TypeError(f"{name} must be an array like {describe(old)}, got {new!r}")
    dtype = jax.typeof(new).dtype
    is_float = dtype.name in FLOATS or (not is_weight(old) and jnp.issubdtype(dtype, jnp.floating))
    same_kind = is_float == jnp.issubdtype(old.dtype, jnp.floating)
    if jnp.shape(new) != old.shape or not same_kind:
        raise ValueError(f"{name} must be like {describe(old)}, got {describe(new)}")
    return None


def check_paths(argument: str, old: Collection[str], new: Collection[str]) -> None:
    """Raises unless these are the same paths."""
    if missing := [path for path in old if path not in new]:
        raise ValueError(f"{argument} lacks {missing[0]}, which the quantised model has")
    if extra := [path for path in new if path not in old]:
        raise ValueError(f"{argument} has {extra[0]}, which the quantised model lacks")


def placement(array: Any) -> Any:
    """Its sharding, if it has been given one. That of `eval_shape` is on the current mesh."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "committed", True):
        return None
    sharding: Any = getattr(array, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return None if sharding.mesh.empty else sharding.spec
    return sharding


def in_place_of(old: Any, new: Array) -> Array:
    """`new`, with the type and the placement of `old`, so that nothing compiles again."""
    dtype = jax.typeof(old).dtype
    if not isinstance(new, jax.Array) or new.dtype != dtype or jax.typeof(new).weak_type:
        new = jnp.asarray(new, dtype)
    if not isinstance(old, jax.core.Tracer):
        return jax.device_put(new, placement(old), may_alias=False)
    if (sharding := explicit_sharding(jax.typeof(old))) is not None:
        new = jax.sharding.reshard(new, sharding)
    new = shard_alike(old, new)  # or XLA would keep the trainer's sharding
    # XLA drops this choice. But `jit` reuses the memory of a donated argument only if it is read.
    return lax.select(False, old, new)


def refreshed(old: Any, new: Any) -> Any:
    if is_weight(old):
        counts = old.codes().shards if isinstance(new, jax.core.Tracer) else ()
        tables = jax.tree.leaves(encode(old.form, new, counts))
        olds, structure = jax.tree.flatten(old)
        return jax.tree.unflatten(structure, map(in_place_of, olds, tables))
    return in_place_of(old, new) if is_array(old) else new


def requantize(qparams: Any, params: Any) -> Any:
    """What `quantize_params` would give for these new `params`, with the structure of `qparams`.

    It can be jitted with `qparams` donated. A leaf of `params` may be a `Quantized`
    `[*batch, N, K]`, whose codes and scales are taken as they are.
    """
    old_pairs, structure = jax.tree.flatten_with_path(qparams, is_weight)
    if not any(is_weight(leaf) for _, leaf in old_pairs):
        raise ValueError("qparams holds no 8-bit weight: pass what quantize_params gave")
    olds = [(dotted(path) or "params", leaf) for path, leaf in old_pairs]
    # A `Quantized` that `qparams` had from the start is no weight's codes, but two more leaves.
    names = {name for name, _ in olds}

    def is_leaf(path: Any, node: Any) -> bool:
        return (is_weight(node) or isinstance(node, Quantized)) and (
            dotted(path) or "params"
        ) in names

    pairs = jax.tree.leaves_with_path(params, is_leaf, is_leaf_takes_path=True)
    news = {dotted(path) or "params": leaf for path, leaf in pairs}
    if len(news) < len(pairs):
        raise ValueError(
            "params has two leaves with one dotted path: rename a key with a dot in it"
        )
    check_paths("params", dict(olds), news)
    for name, old in olds:
        check_leaf(name, old, news[name])
    return jax.tree.unflatten(structure, [refreshed(old, news[name]) for name, old in olds])
