"""The rules of the ragged product."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import Array
from jaxquant._jax.axes import AxisMap, Labels, LogicalAxes, Specs, broadcast_labels
from jaxquant._jax.call import Call, Inputs, Results, Runner
from jaxquant._jax.rules.common import RULES, Rules, loop_over_stack, with_batch_axis
from jaxquant._jax.rules.matmul import check_platform, scaled_matmul
from jaxquant._jax.rules.quantize import quantize, quantize_shard
from jaxquant._ops.experts import RAGGED_MATMUL, experts_and_channels
from jaxquant._ops.layouts import Layout
from jaxquant._ops.matmul import MatmulOptions, activation_options
from jaxquant._ops.operation import OF_DATA, Spec, spec_of
from jaxquant._ops.quantize import QUANTIZE

_BY_ROW = RAGGED_MATMUL.having(*OF_DATA)
_FEWEST_TILE_ROWS, _MOST_TILE_ROWS = 8, 256


def group_bounds(group_sizes: Array, m: int) -> tuple[Array, Array]:
    """The row at which each group starts, and the one before which it ends, in int32."""
    sizes = jnp.clip(group_sizes, 0, m).astype("int32")
    # A plain cumulative sum could overflow.
    ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, m - a), sizes)
    return jnp.pad(ends[:-1], (1, 0)), ends


def map_groups(
    function: Callable[..., Array], group_sizes: Array, rows: Inputs, out: Spec
) -> Array:
    """Calls `function(expert, **tile)` on tiles of `rows` that each begin in that expert's group.

    Only the last tile of a group wastes work. Rows past the last group give zeros.
    """
    m, experts = out.shape[0], group_sizes.shape[0]
    known = isinstance(m, int) and isinstance(experts, int)
    height = min(max(m // experts, _FEWEST_TILE_ROWS), _MOST_TILE_ROWS) if known else BLOCK
    starts, ends = group_bounds(group_sizes, m)
    tiles = (ends - starts + height - 1) // height
    tile_ends = jnp.cumsum(tiles)
    padded = {name: jnp.pad(array, [(0, height), (0, 0)]) for name, array in rows.items()}

    def add_tile(tile: Array, result: Array) -> Array:
        expert = (tile_ends <= tile).sum(dtype="int32")
        row = starts[expert] + (tile - tile_ends[expert] + tiles[expert]) * height
        own = {name: lax.dynamic_slice_in_dim(a, row, height) for name, a in padded.items()}
        in_group = row + jnp.arange(height, dtype="int32")[:, None] < ends[expert]
        # Tiles come in order, so the next group overwrites these zeros.
        values = jnp.where(in_group, function(expert, **own), 0)
        return lax.dynamic_update_slice_in_dim(result, values, row, 0)

    zeros = jnp.zeros((m + height, *out.shape[1:]), out.dtype)
    return lax.fori_loop(jnp.int32(0), tile_ends[-1], add_tile, zeros)[:m]


def _reference(
    options: MatmulOptions, group_sizes: Array, index: Array = None, **inputs: Array
) -> tuple[Array]:
    if "a_scale" not in inputs:
        quantizer = activation_options(inputs["b"].dtype.name, options.block_scaled)
        inputs["a"], inputs["a_scale"], *_ = quantize(quantizer, inputs["a"])
    m, b = inputs["a"].shape[0], inputs["b"]
    rows = {name: inputs.pop(name) for name in _BY_ROW if name in inputs}
    rows = {name: jnp.broadcast_to(array, (m, array.shape[1])) for name, array in rows.items()}
    layer = () if index is None else (jnp.clip(index, 0, b.shape[0] - 1).astype("int32"),)

    def multiply(expert: Array, **tile: Array) -> Array:
        def own(name: str, array: Array) -> Array:
            position = (expert,) if name == "bias" else (*layer, expert)
            return array.at[position].get(mode="clip")  # a shared table has one entry

        return scaled_matmul(options, **tile, **{n: own(n, a) for n, a in inputs.items()})[0]

    n = experts_and_channels(spec_of(b), options.b_layout)[1]
    return (map_groups(multiply, group_sizes, rows, Spec((m, n), options.out_dtype)),)


def weight_labels(
    inputs: Specs, name: str, layout: Layout, n: str | None, k: str | None
) -> dict[str, Labels]:
    """Of the weight `name` and its tables. Of panels, only the experts can be sharded."""
    table = None, "e", n, k
    labels = {name: table if layout.in_rows else (None, "e", None, None, None)}
    labels |= dict.fromkeys((f"{name}_scale", f"{name}_sums"), table)
    return {key: broadcast_labels(own, inputs[key]) for key, own in labels.items() if key in inputs}


def _axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    layout = call.options.b_layout
    n = "n" if layout.in_rows else None
    k = "k" if n and inputs["a"].shape[-1] == inputs["b"].shape[-1] else None  # or it is padded
    others: dict[str, Labels] = dict.fromkeys(_BY_ROW, ("m", k))
    others |= {"bias": ("e", n), "index": (), "group_sizes": (None,)}
    labels = weight_labels(inputs, "b", layout, n, k)
    labels |= {
        name: broadcast_labels(own, inputs[name]) for name, own in others.items() if name in inputs
    }
    tiles: dict[str | None, int] = {}
    if call.options.block_scaled:
        tiles = {"k": BLOCK, "n": BLOCK if inputs["b_scale"].shape[-2] != 1 else 1}
    return LogicalAxes(
        {name: labels[name] for name in inputs},
        [("m", n)],
        tiles,
        gathers_weight=True,
        stationary=("e",),
        located=("m", "e"),
    )


def _batch(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    """Examples that share their groups are interleaved, which makes each group longer."""
    size = next(iter(mapped.values())).shape[0]
    if any(name not in _BY_ROW for name in mapped):
        return loop_over_stack(op, mapped, shared, 3 if op.options.b_layout.in_rows else 4, 3)
    rows = with_batch_axis(mapped, {name: a for name, a in shared.items() if name in _BY_ROW})
    m = rows["a"].shape[1]
    for name, array in rows.items():
        whole = jnp.broadcast_to(array, (size, m, array.shape[-1]))
        rows[name] = lax.collapse(whole.swapaxes(0, 1), 0, 2)
    (out,) = op(**shared | rows | {"group_sizes": jnp.clip(shared["group_sizes"], 0, m) * size})
    assert out is not None
    return (out.reshape(m, size, out.shape[-1]).swapaxes(0, 1),)


def _over_depth(op: Runner, inputs: Inputs, axis_map: AxisMap) -> Array:
    """Multiplies this device's part of K."""
    if not (over := axis_map.get("k")):
        return op(**inputs)[0]
    if "a_scale" not in inputs and not op.options.block_scaled:  # a row's scale spans devices
        quantizer = Runner(op.run, QUANTIZE, activation_options(inputs["b"].dtype.name, False))
        inputs["a"], inputs["a_scale"], *_ = quantize_shard(quantizer, {"x": inputs["a"]}, over)
    if "b_sums" in inputs:
        inputs["b_sums"] = jnp.where(lax.axis_index(over) == 0, inputs["b_sums"], 0)
    if "bias" in inputs:
        inputs["bias"] = jnp.where(lax.axis_index(over) == 0, inputs["bias"], 0)
    (partial,) = op.with_options(out_dtype="float32")(**inputs)
    return lax.psum(partial, over).astype(op.options.out_dtype)


def _shard(op: Runner, inputs: Inputs, axis_map: AxisMap) -> Results:
    """A device multiplies those of its rows that belong to its experts."""
    by_rows, by_experts = axis_map.get("m", ()), axis_map.get("e", ())
    if not by_rows and not by_experts:
        return (_over_depth(op, inputs, axis_map),)
    m = inputs["a"].shape[0]
    first_row = lax.axis_index(by_rows) * m if by_rows else 0
    bounds = group_bounds(inputs["group_sizes"], m * lax.axis_size(by_rows) if by_rows else m)
    starts, ends = (jnp.clip(each - first_row, 0, m) for each in bounds)
    if not by_experts:
        return (_over_depth(op, inputs | {"group_sizes": ends - starts}, axis_map),)

    experts = experts_and_channels(spec_of(inputs["b"]), op.options.b_layout)[0]
    first = lax.axis_index(by_experts) * experts
    inputs["group_sizes"] = lax.dynamic_slice_in_dim(ends - starts, first, experts)
    inputs |= {
        name: jnp.roll(inputs[name], -starts[first], 0) for name in _BY_ROW if name in inputs
    }
    out = jnp.roll(_over_depth(op, inputs, axis_map), starts[first], 0)
    return (lax.psum(out, by_experts),)  # which is exact: the other devices give zeros


RULES[RAGGED_MATMUL] = Rules(_axes, _batch, _reference, check_platform=check_platform, shard=_shard)
