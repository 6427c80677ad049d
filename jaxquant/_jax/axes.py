"""Which axes of a call's arrays go together, and which of them can be cut across devices."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import Shape
from jaxquant._jax.call import Call, present
from jaxquant._jax.wide import WIDE_PRODUCT
from jaxquant._ops import DEQUANTIZE, LINEAR, PANEL_MATMUL, QUANTIZE, SCALED_MATMUL, SUM_ROWS
from jaxquant._ops.operation import Operation, Spec

# A name for each axis of an array. An axis with none is whole on every device.
Labels: TypeAlias = tuple[str | None, ...]
MeshAxes: TypeAlias = tuple[Any, ...]
Cuts: TypeAlias = tuple[MeshAxes, ...]  # the mesh axes that cut each axis of an array
Plan: TypeAlias = Mapping[str | None, MeshAxes]  # those that cut each label

Specs: TypeAlias = dict[str, Spec]


class Axes(NamedTuple):
    inputs: dict[str, Labels]
    results: list[Labels]
    tiles: dict[str | None, int]  # a label can be cut only between tiles of this size


def numbered(count: int) -> Labels:
    return tuple(f"d{axis}" for axis in range(count))


def _unless_shared(labels: Labels, spec: Spec) -> Labels:
    """The labels of a table that may have one entry for a whole axis, and may lack leading ones."""
    own = labels[len(labels) - len(spec.shape) :]
    return tuple(None if size == 1 else label for label, size in zip(own, spec.shape, strict=True))


def _tiles(options: Any, labels: Labels, scale: Spec) -> dict[str | None, int]:
    group = options.group_columns, options.group_rows
    sides = zip(labels[::-1], scale.shape[::-1], group, strict=False)
    return {label: tile for label, count, tile in sides if count != 1}


def _quantize(options: Any, inputs: Specs, results: list[Spec]) -> Axes:
    labels = numbered(len(results[0].shape))
    # A norm must sum its row as one device does, and gate|up keeps its halves far apart.
    if "weight" in inputs or (options.producer == "silu_mul" and "second" not in inputs):
        labels = (*labels[:-1], None)
    own = {name: _unless_shared(labels, spec) for name, spec in inputs.items()}
    own["x"] = labels[::-1] if options.transposed else labels
    scale = inputs.get("scale") or results[1]
    return Axes(own, [_unless_shared(labels, r) for r in results], _tiles(options, labels, scale))


def _dequantize(options: Any, inputs: Specs, results: list[Spec]) -> Axes:
    labels = numbered(len(results[0].shape))
    own = {name: _unless_shared(labels, spec) for name, spec in inputs.items()}
    return Axes(own, [labels], _tiles(options, labels, inputs["scale"]))


def _product(options: Any, inputs: Specs, results: list[Spec]) -> Axes:
    first = inputs.get("x") or inputs["a"]
    rows = numbered(len(first.shape) - 1)
    padding = getattr(options, "padding", inputs["b"].shape[-1] - first.shape[-1])
    k = "k" if padding == 0 else None  # padding would shift the cuts
    inner, outer = ("n", k) if getattr(options, "backward", False) else (k, "n")
    own = {
        name: _unless_shared(
            ("n",) if name == "bias" else (None, "n", k) if name[0] == "b" else (*rows, inner), spec
        )
        for name, spec in inputs.items()
    }
    tiles: dict[str | None, int] = {}
    if options.block_scaled:
        tiles = {"k": BLOCK, "n": BLOCK if inputs["b_scale"].shape[-2] != 1 else 1}
    return Axes(own, [(*rows, outer)], tiles)


def _panel_product(options: Any, inputs: Specs, results: list[Spec]) -> Axes:
    """Only the rows of `a` can be cut."""
    labels = (*numbered(len(results[0].shape) - 1), None)
    own = {
        name: _unless_shared(labels, spec) if name[0] == "a" else (None,) * len(spec.shape)
        for name, spec in inputs.items()
    }
    return Axes(own, [labels], {})


def _sum_rows(options: Any, inputs: Specs, results: list[Spec]) -> Axes:
    if "index" in inputs:
        return Axes({"values": (None, "n", "k"), "index": ()}, [("n", None)], {})
    rows = numbered(len(results[0].shape) - 1)
    return Axes({"values": (*rows, "k")}, [(*rows, None)], {})


_RULES: dict[Operation, Callable[[Any, Specs, list[Spec]], Axes]] = {
    QUANTIZE: _quantize,
    DEQUANTIZE: _dequantize,
    SCALED_MATMUL: _product,
    LINEAR: _product,
    WIDE_PRODUCT: _product,
    PANEL_MATMUL: _panel_product,
    SUM_ROWS: _sum_rows,
}


def axes_of(call: Call, arrays: Sequence[Any]) -> Axes:
    results = present(call.outputs(arrays).results)
    axes = _RULES[call.operation](call.options, call.specs(arrays), results)
    batch = tuple(f"v{level}" for level in range(len(call.mapped)))
    return Axes(
        {
            name: (*(batch[level] for level in call.levels(name)), *axes.inputs[name])
            for name in call.names
        },
        [batch + labels for labels in axes.results],
        axes.tiles,
    )


def make_plan(
    axes: Axes,
    shapes: Sequence[Shape],
    inputs: Sequence[Cuts],
    results: Sequence[Cuts],
    mesh_sizes: Mapping[Any, int],
) -> Plan:
    """Gives each mesh axis to one label at most. `results` is empty unless they have shardings."""

    def wishes(labels: Labels, cuts: Cuts) -> list[tuple[str, MeshAxes]]:
        return [(label, cut) for label, cut in zip(labels, cuts, strict=True) if label and cut]

    by_input = {
        name: wishes(labels, cuts)
        for (name, labels), cuts in zip(axes.inputs.items(), inputs, strict=True)
    }
    first, weight = next(iter(by_input.values())), by_input.get("b", [])
    summed = [wish for wish in first if wish[0] not in axes.results[0]]
    in_order = [
        *(wish for wish in first if wish in weight),  # nothing has to move for these
        *(wishes(axes.results[0], results[0]) if results else ()),
        *(wish for wish in first if wish not in summed),
        *weight,
        *summed,
        # Scales and biases are cheap to move, but a `vmap` may have its axis on them alone.
        *(wish for own in by_input.values() for wish in own if wish[0].startswith("v")),
    ]
    sizes: dict[str | None, int] = {}
    for labels, shape in zip(axes.inputs.values(), shapes, strict=True):
        sizes = dict(zip(labels, shape, strict=True)) | sizes

    plan: dict[str | None, MeshAxes] = {}
    for label, cut in in_order:
        for mesh_axis in cut:
            extended = (*plan.get(label, ()), mesh_axis)
            step = axes.tiles.get(label, 1) * math.prod(mesh_sizes[name] for name in extended)
            if sizes[label] % step == 0 and not any(mesh_axis in own for own in plan.values()):
                plan[label] = extended
    return plan


def cuts_of(labels: Labels, plan: Plan) -> Cuts:
    return tuple(plan.get(label, ()) for label in labels)
