"""Carries out on the codes what a program does to the sharding of a weight."""

from typing import Any

import jax
from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.axes import AxisSpec
from jaxquant._jax.flatten import spec_of
from jaxquant._jax.sharding import partition_spec
from jaxquant._transform import arrays, parts, shards
from jaxquant._transform.codes import Codes, scale_spec
from jaxquant._transform.views import Digit, Untrackable, View


def _specs(codes: Codes, changes: dict[Digit, Digit], mesh: Any) -> tuple[AxisSpec, AxisSpec]:
    """Of the codes and the scales of a refined view whose digits are sharded so."""
    mesh_axes = {old.axis: new.over[len(old.over) :] for old, new in changes.items()}
    spec = tuple(mesh_axes.get(axis, ()) for axis in range(len(codes.shards)))
    return spec, scale_spec(codes.layout, spec, arrays.shard_counts(spec, mesh))


def constrain(view: View, sharding: Any) -> View:
    """A part is left as it is: the product gathers one layer, where this would gather the stack."""
    if not isinstance(sharding, jax.NamedSharding) or not all(d.is_whole for d in view.digits):
        return view
    view, mesh = parts.refined(view), sharding.mesh
    try:
        changes = shards.sharded_digits(view, sharding.spec, mesh)
    except Untrackable:
        return view
    if not changes and jax.P.UNCONSTRAINED in tuple(sharding.spec):
        return view
    codes: Codes = view.source
    specs = _specs(codes, changes, mesh)
    place: Any = jax.sharding.reshard if mesh.explicit_axes else lax.with_sharding_constraint
    values, scale = (
        place(array, sharding.update(spec=partition_spec(spec)))
        for array, spec in zip((codes.values, codes.scale), specs, strict=True)
    )
    return view.replace(source=codes.holding(values, scale, arrays.shard_counts(specs[0], mesh)))


class Crossing:
    """A view on its way into a `shard_map`. Raises `Untrackable` if it cannot go as codes."""

    def __init__(self, view: View, spec: Any, mesh: Any) -> None:
        if view.source.layout.cuts_blocks(
            view.with_digits(shards.sharded_digits(view, spec, mesh))
        ):
            raise Untrackable
        view = parts.refined(view)
        divided = [digit.axis for digit in shards.sharded_digits(view, spec, mesh)]
        if any(
            not d.is_whole and (d.axis in divided or view.source.shards[d.axis] > 1)
            for d in view.digits
        ):
            view = parts.copied(view, range(len(view.digits)))
        self._changes = shards.sharded_digits(view, spec, mesh)
        specs = _specs(view.source, self._changes, mesh)
        self.view = view
        # The rest of a view is scalars, which every device gets.
        self.specs = [*map(partition_spec, specs), *(jax.P() for _ in jax.tree.leaves(view)[2:])]

    def arrive(self, local: list[Array]) -> View:
        """The view of one device's shards."""
        view: View = jax.tree.unflatten(jax.tree.structure(self.view), local)
        codes = view.source.holding(*local[:2], (1,) * local[0].ndim)
        changes = {old: new._replace(extent=new.size) for old, new in self._changes.items()}
        return view.with_digits(changes).replace(source=codes)


def reshard_for(array: Array, spec: Any, manual: Any) -> Array:
    """`shard_map` wants its explicit axes to shard an operand as `spec` says already."""
    mesh = jax.typeof(array).sharding.mesh
    own = zip(shards.axis_spec(spec, array.ndim), spec_of(array), strict=True)
    wanted = tuple(
        (*(a for a in new if a in mesh.explicit_axes), *(a for a in old if a not in manual))
        for new, old in own
    )
    if wanted == spec_of(array):
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, partition_spec(wanted)))


def all_gather(eqn: Any, view: View) -> View | None:
    if view.source.layout.cuts_blocks(view):
        return None
    before = parts.refined(view)
    before = parts.copied(before, range(len(before.digits)))
    try:
        change = shards.gathered_digit(eqn, before, eqn.outvars[0].aval.sharding.mesh)
    except Untrackable:
        return None
    if change is None:
        return shards.as_gathered(eqn, before, before)

    codes, axis = before.source.frozen(), change[0].axis
    parameters = eqn.params | {"all_gather_dimension": axis, "tiled": True}

    def gather(array: Array) -> Array:
        return eqn.primitive.bind(arrays.varying_like(array, eqn.invars[0].aval), **parameters)

    # The codes go as int8, since XLA would widen fp8.
    values, scale = gather(lax.bitcast_convert_type(codes.values, "int8")), codes.scale
    if codes.layout.has_blocks or axis not in codes.layout.input_axes:
        scale = gather(scale)
    codes = codes.holding(lax.bitcast_convert_type(values, codes.values.dtype), scale, codes.shards)
    return shards.as_gathered(eqn, before, before.with_digits(dict([change])).replace(source=codes))
