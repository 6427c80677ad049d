"""Notices when `shard_map` splits the groups of a `Quantized`, or joins shards that end mid-group.

960 rows have 8 blocks of 128. A quarter of each is 240 rows and 2 scales: a valid array, whose
blocks start at the wrong rows. Only JAX's flattening and unflattening see both shapes, so the
pytree's static data carries the first to the second. The `Quantized` then keeps, in `split_from`,
the sizes that its groups were made for, and is refused until it has them again.
"""

import functools
import warnings
from typing import Any, TypeAlias

import jax

from jaxquant._basics.groups import Group
from jaxquant._basics.types import Shape, ceil_div

Sizes: TypeAlias = tuple[int | None, ...]  # rows and columns; `None` where all is well
NO_SIZES: Sizes = (None, None)


class _Static(tuple[Any, ...]):
    """Static data that compares and is stored as a plain tuple, so that tree structures match."""

    uneven: Sizes
    manual_axes: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)


def _manual_axes() -> Any:
    return jax.sharding.get_abstract_mesh().manual_axes


def _last_two(shape: Shape) -> Sizes:
    return (None, None, *shape)[-2:]


def _uneven_sizes(values: Shape, scale: Shape, group: Group) -> Sizes:
    """Of the axes that end mid-group, and have the right number of scales."""
    return tuple(
        size if isinstance(size, int) and size % tile and count == ceil_div(size, tile) else None
        for size, count, tile in zip(_last_two(values), _last_two(scale), group, strict=True)
    )


def to_static(values: Shape, scale: Shape, group: Group, split_from: Sizes) -> Any:
    return _static(values, scale, group, split_from, _manual_axes())


@functools.lru_cache(1024)  # every jitted call flattens every weight
def _static(values: Shape, scale: Shape, group: Group, split_from: Sizes, manual: Any) -> Any:
    fields = (group,) if split_from == NO_SIZES else (group, split_from)
    if (uneven := _uneven_sizes(values, scale, group)) == NO_SIZES:
        return fields
    static = _Static(fields)
    static.uneven, static.manual_axes = uneven, manual
    return static


def from_static(static: tuple[Any, ...], values: Any, scale: Any) -> Sizes:
    """The `split_from` of these leaves, which need not be arrays."""
    group, split_from = static if len(static) > 1 else (static[0], NO_SIZES)
    if isinstance(static, _Static) and static.manual_axes != _manual_axes():
        uneven = _uneven_sizes(getattr(values, "shape", ()), getattr(scale, "shape", ()), group)
        split_from = tuple(
            first or (before if before and now and max(before, now) > tile else None)
            for first, before, now, tile in zip(
                split_from, static.uneven, uneven, group, strict=True
            )
        )
    if split_from == NO_SIZES:
        return NO_SIZES
    sizes = _last_two(getattr(values, "shape", ()))
    return tuple(a if a != b else None for a, b in zip(split_from, sizes, strict=True))


def refuse_split_groups(name: str, shape: Shape, group: Group, split_from: Sizes) -> None:
    for before, now, tile in zip(split_from, _last_two(shape), group, strict=True):
        if before:
            raise ValueError(
                f"{name} has groups of {tile} along an axis that shard_map has changed from "
                f"{before} to {now}, so its scales no longer line up with its values. Make each "
                f"shard a multiple of {tile}, or leave the sharding to jit"
            )


def warn_if_groups_may_be_split(values: Any, scale: Any, group: Group) -> None:
    """For arrays that came into `shard_map` apart, of which only the shards can be seen."""
    if max(group) <= 1 or not isinstance(values, jax.core.Tracer):
        return
    mesh = jax.sharding.get_abstract_mesh()
    counts = [mesh.shape[name] for name in mesh.manual_axes if mesh.shape[name] > 1]
    for size, tile in zip(_uneven_sizes(values.shape, scale.shape, group), group, strict=True):
        if size and any(ceil_div(n * size, tile) == n * ceil_div(size, tile) for n in counts):
            warnings.warn(
                f"values has groups of {tile} along an axis of {size}, inside shard_map. If that "
                "is a shard of an axis that was quantised whole, the scales do not line up with "
                "it. Pass the Quantized itself to shard_map, and this is checked",
                stacklevel=3,
            )
