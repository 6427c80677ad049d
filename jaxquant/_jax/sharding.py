"""Spreads a call over a mesh: by `shard_map` if its axes are explicit, and else as XLA asks."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxquant._basics.types import Array
from jaxquant._jax import private
from jaxquant._jax.axes import (
    AxisMap,
    AxisSpec,
    Labels,
    LogicalAxes,
    MeshAxes,
    axis_spec,
    map_to_mesh,
    numbered,
)
from jaxquant._jax.call import Call, Run, Runner, present
from jaxquant._jax.kernels import TARGETS
from jaxquant._jax.rules.common import RULES
from jaxquant._jax.shards import run_shard
from jaxquant._ops.matmul import LINEAR
from jaxquant._ops.operation import Role

Function = Callable[..., list[Array]]


class Partition(NamedTuple):
    function: Function  # of one device's shards
    inputs: list[jax.P]
    results: list[jax.P]


def partition_spec(spec: AxisSpec) -> jax.P:
    return jax.P(*(mesh_axes or None for mesh_axes in spec))


def _of_several_devices(mesh_axes: Iterable[Any], mesh: Any) -> MeshAxes:
    return tuple(name for name in mesh_axes if mesh.shape[name] > 1)


def _logical_axes(call: Call, arrays: Sequence[Any]) -> LogicalAxes:
    """The operation's own axes, behind one for each `vmap`."""
    results = present(call.outputs(arrays).results)
    axes = RULES[call.operation].axes(call, call.specs(arrays), results)
    batch = tuple(f"v{level}" for level in range(len(call.mapped)))
    inputs = {
        name: (*(batch[level] for level in call.levels(name)), *axes.inputs[name])
        for name in call.names
    }
    return axes._replace(inputs=inputs, results=[batch + own for own in axes.results], batch=batch)


def _fsdp_axes(given: AxisSpec, needed: AxisSpec, shape: Sequence[int], mesh: Any) -> AxisSpec:
    """For a weight's N and K: the mesh axes whose all-gather turns `given` shards into `needed`."""
    taken = {name for mesh_axes in needed for name in mesh_axes}
    return tuple(
        _of_several_devices(own[len(kept) :], mesh)
        if own[: len(kept)] == kept
        and taken.isdisjoint(own[len(kept) :])
        and size % math.prod(mesh.shape[name] for name in own) == 0
        else ()
        for own, kept, size in zip(given[-2:], needed[-2:], shape[-2:], strict=True)
    )


def _safe_within(
    axis_map: AxisMap, summed: Labels, apart: bool, located: Labels, mesh: Any, within: MeshAxes
) -> AxisMap:
    """XLA does not say in which order the devices of the axes `within` come.

    So only a reduction over them all is safe, and a device knows its shard only along a lone axis.
    `apart` is for an operation that reduces over each logical axis on its own.
    """
    all_summed = sum(len(axis_map[label]) for label in summed) == len(mesh.shape)

    def is_safe(label: str | None) -> bool:
        if label in located:
            return len(within) == 1 and axis_map[label] == tuple(mesh.shape)
        if label in summed and apart:
            return len(axis_map[label]) == len(mesh.shape)
        return label not in summed or all_summed

    return {label: own for label, own in axis_map.items() if is_safe(label)}


def _partition(
    run: Run,
    call: Call,
    arrays: Sequence[Any],
    mesh: Any,
    given: Sequence[AxisSpec],
    wanted: Sequence[AxisSpec] = (),
    within: MeshAxes = (),
) -> Partition:
    """`given` is how the inputs are sharded, and `wanted` how the results should be.

    Under a `shard_map` that leaves the axes `within` to XLA, `mesh` stands for those alone.
    """
    axes, shapes = _logical_axes(call, arrays), [array.shape for array in arrays]
    axis_map = map_to_mesh(call.operation, axes, shapes, given, wanted, mesh.shape)
    summed = tuple(label for label in axis_map if any(label not in own for own in axes.results))
    if within:
        apart = RULES[call.operation].shard is not None
        axis_map = _safe_within(axis_map, summed, apart, axes.located, mesh, within)
    split = {label: _of_several_devices(own, mesh) for label, own in axis_map.items()}
    reduced = tuple(name for label in summed for name in split.get(label, ()))
    if within:  # whose names are the ones that a collective knows
        split, reduced = dict.fromkeys(split, within), reduced and within

    inputs = [axis_spec(labels, axis_map) for labels in axes.inputs.values()]
    fsdp: dict[str, AxisSpec] = {}
    gathered = call.operation.having(Role.WEIGHT) if axes.gathers_weight and not within else []
    for slot, name in enumerate(call.names):
        if name in gathered and any(
            own := _fsdp_axes(given[slot], inputs[slot], shapes[slot], mesh)
        ):
            *leading, n, k = inputs[slot]
            inputs[slot], fsdp[name] = (*leading, n + own[0], k + own[1]), own

    runner = Runner(run, call.operation, call.options)
    return Partition(
        call.for_each_example(functools.partial(run_shard, runner, split, reduced, fsdp)),
        [partition_spec(spec) for spec in inputs],
        [partition_spec(axis_spec(labels, axis_map)) for labels in axes.results],
    )


def explicit_spec(aval: Any) -> AxisSpec:
    spec = aval.sharding.spec.update(reduced=frozenset())
    if spec.unreduced:
        raise ValueError(f"jaxquant takes no unreduced array, got {aval}: reshard it first")
    each = (spec[axis] if axis < len(spec) else None for axis in range(aval.ndim))
    return tuple(() if own is None else own if isinstance(own, tuple) else (own,) for own in each)


def explicit_sharding(aval: Any) -> Any:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def bias_rows(bias: Array, out: Array) -> Array:
    """`bias` in float32, in the shape and the explicit sharding of `out`."""
    bias, sharding = jnp.asarray(bias, "float32"), explicit_sharding(jax.typeof(out))
    if sharding is not None:
        bias = jax.sharding.reshard(bias, sharding.update(spec=jax.P(sharding.spec[-1])))
    return jnp.broadcast_to(bias, out.shape, out_sharding=sharding)


def float_product_sharding(x: Array, w: Array) -> NamedSharding | None:
    """With explicit axes, how an 8-bit product of these operands would be sharded."""
    avals = [jax.typeof(x), jax.typeof(w)]
    mesh = next((aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return None
    rows = numbered(x.ndim - 1)
    axes = LogicalAxes({"x": (*rows, "k"), "b": ("n", "k")}, [(*rows, "n")], {})
    given = [explicit_spec(aval) for aval in avals]
    axis_map = map_to_mesh(LINEAR, axes, [x.shape, w.shape], given, (), mesh.shape)
    return NamedSharding(mesh, partition_spec(axis_spec(axes.results[0], axis_map)))


def explicit_partition(run: Run, call: Call, avals: Sequence[Any], mesh: Any) -> Partition:
    return _partition(run, call, avals, mesh, [explicit_spec(aval) for aval in avals])


def over_explicit_axes(
    run: Run, call: Call, avals: Sequence[Any], mesh: Any, context: Any
) -> Function:
    function, inputs, results = explicit_partition(run, call, avals, mesh)
    # Automatic axes need the devices, which JAX gives to `shard_map` only under `set_mesh`.
    if mesh.auto_axes and (devices := getattr(context, "device_assignment", None)):
        mesh = Mesh(np.reshape(devices, mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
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
    """XLA may shard an array along a part of a mesh axis, which only a finer mesh can name."""
    sizes = [factor for size in axis_sizes for factor in _prime_factors(size)]
    grid = np.array(devices[: math.prod(sizes)]).reshape(sizes)
    return Mesh(grid, [f"axis{i}" for i in range(len(sizes))])


def _automatic_spec(array: Any, mesh: Mesh) -> AxisSpec:
    """Reads XLA's sharding from how a shard moves with one step along each mesh axis."""
    sharding = private.hlo_sharding(array)
    if not sharding.is_tiled():
        return tuple(() for _ in array.shape)
    tiles = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
    moves = {
        name: np.argwhere(tiles == math.prod(mesh.axis_sizes[position + 1 :]))[0]
        for position, name in enumerate(mesh.axis_names)
    }

    def mesh_axes(axis: int) -> MeshAxes:
        return tuple(sorted((n for n in moves if moves[n][axis]), key=lambda n: -moves[n][axis]))

    return tuple(mesh_axes(axis) for axis in range(array.ndim))


def _sharding_rule(axes: LogicalAxes) -> SdyShardingRule:
    whole: list[str] = []

    def factor(label: str | None) -> str:
        if label is None:
            whole.append(f"whole{len(whole)}")
        return label or whole[-1]

    def mappings(arrays: Sequence[Any]) -> tuple[ArrayMapping, ...]:
        return tuple(ArrayMapping(*map(factor, labels)) for labels in arrays)

    inputs, results = mappings([*axes.inputs.values(), (None,)]), mappings(axes.results)
    # Shardy wants these in the order in which they first appear.
    labels = dict.fromkeys(label for own in axes.inputs.values() for label in own if label)
    summed = tuple(label for label in labels if all(label not in own for own in axes.results))
    return SdyShardingRule(inputs, results, reduction_factors=summed)


def _left_to_xla(context: Any) -> MeshAxes:
    """The mesh axes that no enclosing `shard_map` has made manual."""
    # In jax 0.10.0 the context knows only the innermost one's axes.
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
        given, wanted = ([_automatic_spec(a, mesh) for a in each] for each in (arrays, results))
        function, inputs, outputs = _partition(run, call, arrays, mesh, given, wanted, within)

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
    rule = _sharding_rule(_logical_axes(call, avals))
    partitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    # The compilation cache cannot see into `partition`. This unused operand tells calls apart.
    text = f"{list(TARGETS.values())} {call.operation.name} {call}"
    digest = np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint32)
    return lambda *arrays: partitioned(*arrays, digest)
