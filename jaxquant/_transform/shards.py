"""What `shard_map` and `all_gather` do to a view."""

import math
from typing import Any

from jaxquant._jax.axes import AxisSpec
from jaxquant._transform.views import Digit, Untrackable, View

OUTER_MESH = (None,)  # for a digit that a `shard_map` around the whole function has divided


def axis_spec(spec: Any, rank: int) -> AxisSpec:
    """A partition spec with a tuple of mesh axes for every axis."""
    entries = (
        spec.update(reduced=frozenset())[axis] if axis < len(spec) else None for axis in range(rank)
    )
    return tuple(
        own if isinstance(own, tuple) else (own,) if isinstance(own, str) else () for own in entries
    )


def sharded_digits(view: View, spec: Any, mesh: Any) -> dict[Digit, Digit]:
    """The digits that a partition spec divides, and what each device has of them."""
    changes = {}
    for digits, mesh_axes in zip(view.axes, axis_spec(spec, len(view.axes)), strict=True):
        if (count := math.prod(mesh.shape[name] for name in mesh_axes)) > 1:
            outer = next(digit for digit in digits if digit.size > 1)
            if outer.size % count:
                raise Untrackable
            over = tuple(name for name in mesh_axes if mesh.shape[name] > 1)
            changes[outer] = outer._replace(size=outer.size // count, over=outer.over + over)
    return changes


def gathered_digit(eqn: Any, view: View, mesh: Any) -> tuple[Digit, Digit] | None:
    """The digit whose shards an `all_gather` puts together again, and what it becomes."""
    given, count = eqn.params["axis_name"], eqn.params["axis_size"]
    if count == 1:
        return None
    names = tuple(
        name
        for name in (given if isinstance(given, tuple) else [given])
        if mesh.shape.get(name) != 1
    )
    is_tiled = eqn.params["tiled"]
    for digits in [view.axes[eqn.params["all_gather_dimension"]]] if is_tiled else view.axes:
        outer = next((digit for digit in digits if digit.size > 1 or digit.over), None)
        if outer is None or outer.moves or eqn.params["axis_index_groups"] is not None:
            continue
        if outer.over[-len(names) :] == names:
            over = outer.over[: -len(names)]
        elif outer.over == OUTER_MESH and is_tiled:
            over = OUTER_MESH
        else:
            continue
        size = outer.size * count
        return outer, outer._replace(size=size, extent=max(outer.extent, size), over=over)
    raise Untrackable


def as_gathered(eqn: Any, before: View, after: View) -> View:
    """`after` has the shards side by side. Unless `tiled`, they are stacked along a new axis."""
    if eqn.params["tiled"]:
        return after
    shape, new = before.shape, eqn.params["all_gather_dimension"]
    axis = next((a for a, size in enumerate(after.shape) if size != shape[a]), 0)
    stacked = after.reshape((*shape[:axis], eqn.params["axis_size"], *shape[axis:]))
    order = [a for a in range(len(shape) + 1) if a != axis]
    return stacked.transpose([*order[:new], axis, *order[new:]])


def gathered(eqn: Any, view: View) -> list[View] | None:
    """The result of an `all_gather`, if it is a view."""
    try:
        change = gathered_digit(eqn, view, eqn.outvars[0].aval.sharding.mesh)
        return [as_gathered(eqn, view, view.with_digits(dict([change] if change else [])))]
    except Untrackable:
        return None
