"""The float products in the derivatives of `ragged_linear` and `ragged_dot`.

With `e` the expert of row `m`, each is a derivative of the sum of `y[m, n] * b[e, n, k] * x[m, k]`:
a call is given two of the three, and its result has the place of the third. `lax.ragged_dot` does
the same, but XLA expands it to a product of every row with every expert.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import Array
from jaxquant._jax.axes import Labels, LogicalAxes, MeshAxes, Specs, broadcast_labels
from jaxquant._jax.call import Call, Inputs, Results, Run, Runner
from jaxquant._jax.rules.common import RULES, Rules, loop
from jaxquant._ops.framework import weight_group
from jaxquant._ops.layouts import ROWS, Layout
from jaxquant._ops.operation import Input, Operation, Outputs, Role, Spec
from jaxquant._ops.quantize import DEQUANTIZE, DequantizeOptions

FACTORS = ("x", "y", "b")
_SMALLEST_TILE, _LARGEST_TILE = 8, 512


class Options(NamedTuple):
    out_dtype: str
    result: str  # one of `FACTORS`
    precision: str | None  # JAX's default at the call, which lowering no longer sees
    block_scaled: bool = False
    layout: Layout = ROWS
    depth: int | None = None  # K, if `b` is padded past it


def _rule(options: Options, experts: Spec, row_experts: Spec, **factors: Spec) -> Outputs:
    if options.result == "b":
        shape = (*experts.shape, factors["y"].shape[1], factors["x"].shape[1])
    elif options.result == "x":
        depth = factors["b"].shape[-1] if options.depth is None else options.depth
        shape = (*row_experts.shape, depth)
    else:
        n = factors["b"].shape[-2] if options.layout.in_rows else options.layout.n
        shape = (*row_experts.shape, n)
    return Outputs((Spec(shape, options.out_dtype),))


def _axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    options = call.options
    n, k = "n" if options.layout.in_rows else None, "k" if options.depth is None else None
    matrix = (n, k) if options.layout.in_rows else (None,) * 3
    labels: dict[str, Labels] = {"x": ("m", k), "y": ("m", n), "b": (None, "e", *matrix)}
    labels |= {"b_scale": (None, "e", n, k), "index": (), "row_experts": ("m",), "experts": ("e",)}
    labels["like"] = labels["b"]
    tiles: dict[str | None, int] = {}
    if options.block_scaled:
        tiles = {"k": BLOCK, "n": BLOCK if inputs["b_scale"].shape[-2] != 1 else 1}
    own = {name: broadcast_labels(labels[name], spec) for name, spec in inputs.items()}
    result = broadcast_labels(labels[options.result], results[0])
    return LogicalAxes(own, [result], tiles, stationary=("e",))


def _sum_over_devices(op: Runner, inputs: Inputs, over: MeshAxes) -> Results:
    (partial,) = op.with_options(out_dtype="float32")(**inputs)
    return (lax.psum(partial, over).astype(op.options.out_dtype),)


def _matrix(run: Run, options: Options, inputs: Inputs, expert: Array, dtype: str) -> Array:
    """One expert's `[N, K]`, in floats."""

    def pick(stack: Array) -> Array:
        leading = [expert]
        if "index" in inputs:
            leading.insert(0, jnp.clip(inputs["index"], 0, len(stack) - 1).astype("int32"))
        rest = stack.shape[len(leading) :]  # an axis of size 1 serves all, as slices are clamped
        starts, sizes = [*leading, *(jnp.int32(0) for _ in rest)], (*(1 for _ in leading), *rest)
        return lax.dynamic_slice(stack, starts, sizes).reshape(rest)

    values = pick(inputs["b"])
    if options.depth is not None:
        values = options.layout.as_rows(values, options.depth)[:, : options.depth]
    if "b_scale" not in inputs:
        return values.astype(dtype)
    scale = pick(inputs["b_scale"])
    dequantize = DequantizeOptions(dtype, *weight_group(options.block_scaled, scale))
    return run(DEQUANTIZE, dequantize, values=values, scale=scale)[0]


def _bounds(row_experts: Array, count: int) -> tuple[Array, Array]:
    """The rows at which the groups of experts 0 to `count - 1` start and end."""
    slots = jnp.clip(row_experts + 1, 0, count + 1)
    edges = jnp.zeros(count + 2, "int32").at[slots].add(1).cumsum(dtype="int32")
    return edges[:-2], edges[1:-1]


def _multiply(run: Run, options: Options, **inputs: Array) -> Results:
    """Visits the experts that have rows, and takes each one's rows in tiles of a mean group."""
    specs = {name: Spec(array.shape, array.dtype.name) for name, array in inputs.items()}
    (spec,) = _rule(options, **specs).results
    assert spec is not None
    zeros = jnp.zeros(spec.shape, spec.dtype)
    if any(0 in array.shape for array in (zeros, *inputs.values())):
        return (zeros,)
    rows = [inputs[name] for name in ("y", "x") if name in inputs]
    dtype = spec.dtype if all(array.dtype == spec.dtype for array in rows) else "float32"
    row_experts, experts = inputs["row_experts"], inputs["experts"]
    m, smaller, larger = row_experts.shape[0], jax.core.min_dim, jax.core.max_dim
    tile = smaller(larger(m // len(experts), _SMALLEST_TILE), smaller(m, _LARGEST_TILE))
    starts, ends = _bounds(row_experts - experts[0], len(experts))
    used = jnp.argsort(starts == ends, stable=True).astype("int32")

    def dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
        numbers = ((axes[:1], axes[1:]), ((), ()))
        a, b = a.astype(dtype), b.astype(dtype)
        return lax.dot_general(a, b, numbers, options.precision, jnp.float32)

    def over_tiles(expert: Array, step: Callable[..., Array], carry: Array) -> Array:
        def body(number: Array, carry: Array) -> Array:
            first = starts[expert] + number * tile
            top = jnp.minimum(first, m - tile)  # the last tile reaches back, to stay inside
            positions = top + lax.broadcasted_iota("int32", (tile, 1), 0)
            inside = (first <= positions) & (positions < ends[expert])
            tiles = (jnp.where(inside, lax.dynamic_slice_in_dim(a, top, tile), 0) for a in rows)
            return step(carry, top, inside, *tiles)

        return lax.fori_loop(jnp.int32(0), -((starts - ends)[expert] // tile), body, carry)

    def write_matrix(turn: Array, out: Array) -> Array:
        def add(total: Array, top: Array, inside: Array, y: Array, x: Array) -> Array:
            return total + dot(y, x, (0, 0))

        total = over_tiles(used[turn], add, jnp.zeros(out.shape[1:], "float32"))
        return lax.dynamic_update_index_in_dim(out, total.astype(out.dtype), used[turn], 0)

    def write_rows(turn: Array, out: Array) -> Array:
        matrix = _matrix(run, options, inputs, used[turn], dtype)

        def write(out: Array, top: Array, inside: Array, given: Array) -> Array:
            new = dot(given, matrix, (1, int(options.result == "y"))).astype(out.dtype)
            new = jnp.where(inside, new, lax.dynamic_slice_in_dim(out, top, tile))
            return lax.dynamic_update_slice_in_dim(out, new, top, 0)

        return over_tiles(used[turn], write, out)

    visit = write_matrix if options.result == "b" else write_rows
    return (lax.fori_loop(jnp.int32(0), (starts < ends).sum(dtype="int32"), visit, zeros),)


def _expand(run: Run, call: Call, platform: str | None) -> Callable[..., list[Array]]:
    # Under `vmap`, each step of a loop would copy its whole result.
    one_by_one: Any = jax.custom_batching.sequential_vmap(
        lambda inputs: _multiply(run, call.options, **inputs)
    )
    return call.for_each_example(lambda **inputs: one_by_one(inputs))


# `row_experts` is the expert of each row, in ascending order, and `experts` counts the matrices.
# Both can be sharded, where group sizes could not. A row whose expert is not listed adds nothing.
GROUPED_PRODUCT = Operation(
    "grouped_product",
    {
        **dict.fromkeys(("x", "y"), Input(Role.DATA)),
        "b": Input(Role.WEIGHT),
        "like": Input(Role.WEIGHT),  # never read: it shows how to shard the gradient of `b`
        "b_scale": Input(Role.WEIGHT_SCALE),
        "index": Input(Role.INDEX),
        **dict.fromkeys(("row_experts", "experts"), Input(Role.PARAMETER)),
    },
    Options,
    _rule,
    native=False,
)
RULES[GROUPED_PRODUCT] = Rules(_axes, loop, None, reduce=_sum_over_devices, expand=_expand)
