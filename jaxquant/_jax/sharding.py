"""Spreads a call over a mesh: by `shard_map` if its axes are explicit, and else as XLA asks."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxquant._basics.types import Array
from jaxquant._jax.axes import (
    Axes,
    Cuts,
    Labels,
    MeshAxes,
    Plan,
    axes_of,
    cuts_of,
    make_plan,
    numbered,
)
from jaxquant._jax.call import Call, Run
from jaxquant._jax.kernels import TARGETS
from jaxquant._jax.shards import run_shard
from jaxquant._ops import QUANTIZE

Function = Callable[..., list[Array]]


class Partition(NamedTuple):
    function: Function  # of one device's shards
    inputs: list[jax.P]
    results: list[jax.P]


def _as_spec(cuts: Cuts) -> jax.P:
    return jax.P(*(cut or None for cut in cuts))


def _of_several_devices(mesh_axes: MeshAxes, mesh: Any) -> MeshAxes:
    return tuple(name for name in mesh_axes if mesh.shape[name] > 1)


def _storage_cuts(found: Cuts, needed: Cuts, shape: Sequence[int], mesh: Any) -> Cuts:
    """The further cuts that a weight comes with, where gathering them gives the shard it needs."""
    taken = {name for cut in needed for name in cut}
    return tuple(
        _of_several_devices(own[len(cut) :], mesh)
        if own[: len(cut)] == cut
        and taken.isdisjoint(own[len(cut) :])
        and size % math.prod(mesh.shape[name] for name in own) == 0
        else ()
        for own, cut, size in zip(found[-2:], needed[-2:], shape[-2:], strict=True)
    )


def _across(call: Call, axes: Axes, plan: Plan) -> MeshAxes:
    """The mesh axes that cut a sum, or a group whose scale is computed."""
    computes_scale = call.operation is QUANTIZE and "scale" not in call.names
    kept = axes.results[1 if computes_scale else 0]
    return tuple(name for label, cut in plan.items() if label not in kept for name in cut)


def _partition(
    run: Run,
    call: Call,
    arrays: Sequence[Any],
    mesh: Any,
    found: Sequence[Cuts],
    wanted: Sequence[Cuts] = (),
    within: MeshAxes = (),
) -> Partition:
    """`found` are the cuts of the inputs, and `wanted` those of the results.

    Under a `shard_map` that leaves the axes `within` to XLA, `mesh` stands for those alone. XLA
    does not say in which order their devices come, so only a reduction over them all is safe.
    """
    axes = axes_of(call, arrays)
    plan = make_plan(axes, [array.shape for array in arrays], found, wanted, mesh.shape)
    across = _of_several_devices(_across(call, axes, plan), mesh)
    if within and len(across) == len(mesh.shape):
        across = within
    elif within:
        plan, across = {label: cut for label, cut in plan.items() if cut[0] not in across}, ()

    inputs = [cuts_of(labels, plan) for labels in axes.inputs.values()]
    stored: Cuts = ()
    if "b" in call.names and not within:
        slot = call.names.index("b")
        *leading, n, k = inputs[slot]
        stored = _storage_cuts(found[slot], inputs[slot], arrays[slot].shape, mesh)
        inputs[slot] = (*leading, n + stored[0], k + stored[1])

    shard = functools.partial(run_shard, run, call.operation, call.options, across, stored)
    return Partition(
        call.for_each_example(shard),
        [_as_spec(cuts) for cuts in inputs],
        [_as_spec(cuts_of(labels, plan)) for labels in axes.results],
    )


def _typed_cuts(aval: Any) -> Cuts:
    spec = aval.sharding.spec
    if spec.unreduced:
        raise ValueError(f"jaxquant takes no unreduced array, got {aval}: reshard it first")
    cuts = (spec[axis] if axis < len(spec) else None for axis in range(aval.ndim))
    return tuple(() if cut is None else cut if isinstance(cut, tuple) else (cut,) for cut in cuts)


def explicit_sharding(aval: Any) -> Any:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def bias_rows(bias: Array, out: Array) -> Array:
    """`bias` in float32, in the shape and the explicit sharding of `out`."""
    bias, sharding = jnp.asarray(bias, "float32"), explicit_sharding(jax.typeof(out))
    if sharding is not None:
        bias = jax.sharding.reshard(bias, sharding.update(spec=jax.P(sharding.spec[-1])))
    return jnp.broadcast_to(bias, out.shape, out_sharding=sharding)


def float_product_sharding(x: Array, w: Array) -> NamedSharding | None:
    """With explicit axes, how an 8-bit product of these operands would be cut."""
    avals = [jax.typeof(x), jax.typeof(w)]
    mesh = next((aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return None
    rows = numbered(x.ndim - 1)
    axes = Axes({"x": (*rows, "k"), "b": ("n", "k")}, [(*rows, "n")], {})
    plan = make_plan(axes, [x.shape, w.shape], [_typed_cuts(a) for a in avals], (), mesh.shape)
    return NamedSharding(mesh, _as_spec(cuts_of(axes.results[0], plan)))


def explicit_partition(run: Run, call: Call, avals: Sequence[Any], mesh: Any) -> Partition:
    return _partition(run, call, avals, mesh, [_typed_cuts(aval) for aval in avals])


def over_explicit_axes(run: Run, call: Call, avals: Sequence[Any], mesh: Any) -> Function:
    function, inputs, results = explicit_partition(run, call, avals, mesh)
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=tuple(inputs),
        out_specs=results,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    return lambda *arrays: mapped(*jax.sharding.reshard(list(arrays), inputs))


def _prime_factors(number: int) -> list[int]:
    factor = next((f for f in range(2, number + 1) if number % f == 0), None)
    return [] if factor is None else [factor, *_prime_factors(number // factor)]


def _finest_mesh(devices: Sequence[Any], axis_sizes: Sequence[int]) -> Mesh:
    """XLA may cut an array along a part of a mesh axis, which only a finer mesh can name."""
    sizes = [factor for size in axis_sizes for factor in _prime_factors(size)]
    grid = np.array(devices[: math.prod(sizes)]).reshape(sizes)
    return Mesh(grid, [f"axis{i}" for i in range(len(sizes))])


def _found_cuts(array: Any, mesh: Mesh) -> Cuts:
    """Reads XLA's sharding from how a shard moves with one step along each mesh axis."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    if not sharding.is_tiled():
        return tuple(() for _ in array.shape)
    tiles = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
    moves = {
        name: np.argwhere(tiles == math.prod(mesh.axis_sizes[position + 1 :]))[0]
        for position, name in enumerate(mesh.axis_names)
    }

    def cut(axis: int) -> MeshAxes:
        return tuple(sorted((n for n in moves if moves[n][axis]), key=lambda n: -moves[n][axis]))

    return tuple(cut(axis) for axis in range(array.ndim))


def _sharding_rule(axes: Axes) -> SdyShardingRule:
    whole: list[str] = []

    def factor(label: str | None) -> str:
        if label is None:
            whole.append(f"whole{len(whole)}")
        return label or whole[-1]

    def mappings(arrays: Sequence[Labels]) -> tuple[ArrayMapping, ...]:
        return tuple(ArrayMapping(*map(factor, labels)) for labels in arrays)

    inputs, results = mappings([*axes.inputs.values(), (None,)]), mappings(axes.results)
    summed = {label for own in axes.inputs.values() for label in own if label}
    summed -= set(axes.results[0])
    return SdyShardingRule(inputs, results, reduction_factors=tuple(sorted(summed)))


def _left_to_xla(context: Any) -> MeshAxes:
    """Under `shard_map`. jax 0.10.0's context knows only the innermost one's axes."""
    manual = {*context.manual_axes, *jax.sharding.get_abstract_mesh().manual_axes}
    return _of_several_devices(
        tuple(n for n in context.mesh.shape if n not in manual), context.mesh
    )


def is_partitioned_by_xla(context: Any) -> bool:
    under_shard_map = isinstance(context, mlir.SPMDAxisContext)
    return bool(_left_to_xla(context) if under_shard_map else context.num_devices > 1)


def over_automatic_axes(
    run: Run, call: Call, avals: Sequence[Any], whole: Function, context: Any
) -> Function:
    """`whole` is the same call on one device, and `context` is the lowering's axis context."""
    outer = None
    within: MeshAxes = ()
    if isinstance(context, mlir.SPMDAxisContext):
        outer = Mesh(context.mesh.devices, context.mesh.axis_names)
        within = _left_to_xla(context)
        mesh = _finest_mesh(list(outer.devices.flat), [outer.shape[name] for name in within])
    else:
        sizes = context.abstract_mesh.axis_sizes if context.abstract_mesh else ()
        mesh = _finest_mesh(context.device_assignment, sizes or [context.num_devices])

    def partition(_mesh: Mesh, arguments: Any, results: Any) -> Any:
        *arrays, _ = arguments
        found, wanted = ([_found_cuts(a, mesh) for a in each] for each in (arrays, results))
        function, inputs, outputs = _partition(run, call, arrays, mesh, found, wanted, within)

        def run_shards(*shards: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # and not the caller's
                return function(*shards[:-1])

        return (
            outer or mesh,
            run_shards,
            [NamedSharding(mesh, spec) for spec in outputs],
            tuple(NamedSharding(mesh, spec) for spec in (*inputs, jax.P())),
        )

    partitioned = custom_partitioning(lambda *arguments: whole(*arguments[:-1]))
    partitioned.def_partition(
        partition, decode_shardings=False, sharding_rule=_sharding_rule(axes_of(call, avals))
    )
    # The compilation cache cannot see into `partition`. This unused operand tells calls apart.
    text = f"{list(TARGETS.values())} {call.operation.name} {call}"
    digest = np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint32)
    return lambda *arrays: partitioned(*arrays, digest)
