"""Logical axes, which say which axes of a call's arrays go together, and their map to a mesh."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxquant._basics.types import Shape
from jaxquant._ops.operation import Operation, Role, Spec

# The logical name of each axis of an array. An axis that has none is never sharded.
Labels: TypeAlias = tuple[str | None, ...]
MeshAxes: TypeAlias = tuple[Any, ...]
AxisSpec: TypeAlias = tuple[MeshAxes, ...]  # a partition spec, with a tuple for every axis
AxisMap: TypeAlias = Mapping[str | None, MeshAxes]  # the mesh axes that shard each logical axis
Specs: TypeAlias = dict[str, Spec]


class LogicalAxes(NamedTuple):
    inputs: dict[str, Labels]
    results: list[Labels]
    tiles: dict[str | None, int]  # a shard of these axes must be a multiple of the tile
    gathers_weight: bool = False  # whether smaller shards of it are all-gathered first (FSDP)
    batch: Labels = ()  # the axes that `vmap` added
    stationary: Labels = ()  # the weight stays sharded along these, and the data moves instead
    located: Labels = ()  # a device must know which shard of these it has


def numbered(count: int) -> Labels:
    return tuple(f"d{axis}" for axis in range(count))


def broadcast_labels(labels: Labels, spec: Spec) -> Labels:
    """The labels of an array that may lack leading axes, or have size 1 along some."""
    own = labels[len(labels) - len(spec.shape) :]
    return tuple(None if size == 1 else label for label, size in zip(own, spec.shape, strict=True))


def label_by_role(
    operation: Operation, inputs: Specs, labels: Mapping[Role, Labels]
) -> dict[str, Labels]:
    roles = {name: operation.inputs[name].role for name in inputs}
    if unknown := [name for name, role in roles.items() if role not in labels]:
        raise NotImplementedError(f"{operation.name} has no axes for the role of {unknown[0]}")
    return {name: broadcast_labels(labels[roles[name]], spec) for name, spec in inputs.items()}


def map_to_mesh(
    operation: Operation,
    axes: LogicalAxes,
    shapes: Sequence[Shape],
    inputs: Sequence[AxisSpec],
    results: Sequence[AxisSpec],
    mesh_sizes: Mapping[Any, int],
) -> AxisMap:
    """Gives each mesh axis to at most one logical axis. `results` is empty if they are unknown."""

    def sharded(labels: Labels, spec: AxisSpec) -> list[tuple[str, MeshAxes]]:
        return [(label, own) for label, own in zip(labels, spec, strict=True) if label and own]

    by_input = {
        name: sharded(labels, spec)
        for (name, labels), spec in zip(axes.inputs.items(), inputs, strict=True)
    }
    (data, *_), weights = (
        [by_input[name] for name in operation.having(role) if name in by_input] or [[]]
        for role in (Role.DATA, Role.WEIGHT)
    )
    weight = weights[0]
    contracted = [pair for pair in data if pair[0] not in axes.results[0]]
    by_priority = [
        *(pair for own in weights for pair in own if pair[0] in axes.stationary),
        *(pair for pair in data if pair in weight),  # nothing has to move for these
        *(sharded(axes.results[0], results[0]) if results else ()),
        *(pair for pair in data if pair not in contracted),
        *weight,
        *contracted,
        # Scales and biases are cheap to move, but a `vmap` may have its axis on them alone.
        *(pair for own in by_input.values() for pair in own if pair[0] in axes.batch),
    ]
    sizes: dict[str | None, int] = {}
    for labels, shape in zip(axes.inputs.values(), shapes, strict=True):
        sizes = dict(zip(labels, shape, strict=True)) | sizes

    mapped: dict[str | None, MeshAxes] = {}
    for label, mesh_axes in by_priority:
        for mesh_axis in mesh_axes:
            extended = (*mapped.get(label, ()), mesh_axis)
            step = axes.tiles.get(label, 1) * math.prod(mesh_sizes[name] for name in extended)
            if sizes[label] % step == 0 and not any(mesh_axis in own for own in mapped.values()):
                mapped[label] = extended
    return mapped


def axis_spec(labels: Labels, axis_map: AxisMap) -> AxisSpec:
    return tuple(axis_map.get(label, ()) for label in labels)
