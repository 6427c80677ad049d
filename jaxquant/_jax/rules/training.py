"""The rules of the operations that a backward pass in 8 bits adds."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import INT8, Array
from jaxquant._jax.axes import (
    AxisMap,
    Labels,
    LogicalAxes,
    MeshAxes,
    Specs,
    broadcast_labels,
    numbered,
)
from jaxquant._jax.call import Call, Inputs, Results, Run, Runner
from jaxquant._jax.rules.common import RULES, Rules, loop, with_batch_axis
from jaxquant._jax.rules.matmul import dot, matmul_axes, sum_partial_products
from jaxquant._jax.rules.quantize import quantize
from jaxquant._ops.operation import Spec
from jaxquant._ops.quantize import QuantizeOptions
from jaxquant._ops.training import (
    LONG_MATMUL,
    MEASURE_LINES,
    QUANTIZE_BOTH_WAYS,
    SEGMENTED_MATMUL,
    SPANS,
    BothWaysOptions,
    MeasureOptions,
    SegmentedOptions,
    Side,
)


def _bits(magnitudes: Array) -> Array:
    """They are in the order of the floats, with NaN on top."""
    return lax.bitcast_convert_type(magnitudes, "int32")


def _floats(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, "float32")


def _in_runs(x: Array, runs: Array) -> Array:
    """`[runs, 128, K]`, padded with zeros."""
    within = lax.broadcasted_iota("int32", (len(runs), BLOCK), 1)
    rows = jnp.where(within < runs[:, 1:2], runs[:, :1] + within, len(x))
    return x.at[rows].get(mode="fill", fill_value=0)


def _measure(options: MeasureOptions, x: Array, runs: Array = None) -> Results:
    bits = _bits(jnp.abs(lax.optimization_barrier(x).astype("float32")))
    if runs is None:
        columns = bits.max(-2)
    else:
        columns = jnp.zeros((options.groups, x.shape[-1]), "int32")
        columns = columns.at[runs[:, 2]].max(_in_runs(bits, runs).max(1))
    return (
        _floats(bits.max(-1, keepdims=True)) if options.rows else None,
        _floats(columns)[..., None] if options.columns else None,
    )


def _quantize_side(side: Side, x: Array, maxima: Array) -> Results:
    if not side.rule:
        return None, None
    options = QuantizeOptions(side.rule, *SPANS[side.span], amax_floor=side.floor)
    return quantize(options, x, high=maxima)[:2]


def _both_ways(
    options: BothWaysOptions,
    x: Array,
    runs: Array = None,
    row_maxima: Array = None,
    column_maxima: Array = None,
) -> Results:
    by_rows, by_columns = options.sides
    rows = _quantize_side(by_rows, x, row_maxima)
    columns = x.mT if runs is None else lax.collapse(_in_runs(x, runs), 0, 2).T
    if runs is None or by_columns.span != "line":
        return rows + _quantize_side(by_columns, columns, column_maxima)
    of_runs = column_maxima[runs[:, 2], :, 0].T
    codes, _ = _quantize_side(by_columns._replace(span="run"), columns, of_runs)
    return *rows, codes, _quantize_side(by_columns, column_maxima, column_maxima)[1]


def _line_labels(inputs: Specs) -> tuple[Labels, Labels]:
    """Of `x` and of its transpose. A table of runs counts all the rows, so those stay together."""
    stack, m = numbered(len(inputs["x"].shape) - 2), None if "runs" in inputs else "m"
    return (*stack, m, "k"), (None, *stack, "k", m)


def _line_axes(inputs: Specs, sides: list[int], results: list[Spec]) -> LogicalAxes:
    """`sides` is 0 for each result that goes by rows, and 1 for one that goes by columns."""
    both = _line_labels(inputs)
    labels = {"x": both[0], "runs": (None, None), "row_maxima": both[0], "column_maxima": both[1]}
    return LogicalAxes(
        {name: broadcast_labels(labels[name], spec) for name, spec in inputs.items()},
        [broadcast_labels(both[side], spec) for side, spec in zip(sides, results, strict=True)],
        {},
    )


def _measure_axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    return _line_axes(inputs, [0] * call.options.rows + [1] * call.options.columns, results)


def _both_ways_axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    by_rows, by_columns = call.options.sides
    axes = _line_axes(inputs, [0, 0] * bool(by_rows.rule) + [1, 1] * bool(by_columns.rule), results)
    blocks = "block" in (by_rows.span, by_columns.span)
    spans = {"k": by_rows.span, "m": by_columns.span}
    return axes._replace(tiles={a: BLOCK for a, span in spans.items() if blocks or span == "run"})


def _as_stack(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    if "runs" in mapped | shared:
        return loop(op, mapped, shared)
    return op(**with_batch_axis(mapped, shared))


def _measure_shard(op: Runner, inputs: Inputs, axis_map: AxisMap) -> Results:
    """The devices that share a line agree on its maximum."""
    pairs = zip(op(**inputs), (axis_map.get("k"), axis_map.get("m")), strict=True)
    return tuple(
        _floats(lax.pmax(_bits(maxima), over)) if over and maxima is not None else maxima
        for maxima, over in pairs
    )


def _segmented(
    options: SegmentedOptions,
    a: Array,
    a_scale: Array,
    b: Array,
    b_scale: Array,
    starts: Array,
    lengths: Array,
) -> Results:
    def add_run(run: Array, total: Array) -> Array:
        sums = dot(*(lax.dynamic_slice_in_dim(codes, run * BLOCK, BLOCK, 1) for codes in (a, b)))
        if options.block_scaled:
            rows, columns = (lax.dynamic_slice_in_dim(s, run, 1, 1) for s in (a_scale, b_scale))
            sums *= rows * columns.T
        return total + sums

    def of_expert(segment: tuple[Array, Array]) -> Array:
        zeros = jnp.zeros((len(a), len(b)), "int32" if a.dtype == INT8 else "float32")
        return lax.fori_loop(segment[0], segment[0] + jnp.maximum(segment[1], 1), add_run, zeros)

    out = lax.map(of_expert, (starts, lengths)).astype("float32")
    return (
        (out if options.block_scaled else out * a_scale * b_scale.mT).astype(options.out_dtype),
    )


def _segmented_axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    a, b = ("e", "m", None), ("e", "n", None)
    labels = {"a": a, "a_scale": a, "b": b, "b_scale": b, "starts": ("e",), "lengths": ("e",)}
    own = {name: broadcast_labels(labels[name], spec) for name, spec in inputs.items()}
    return LogicalAxes(own, [broadcast_labels(("e", "m", "n"), results[0])], {}, stationary=("e",))


def _expand_steps(run: Run, call: Call, platform: str | None) -> Callable[..., list[Array]]:
    assert call.operation.steps
    return call.for_each_example(functools.partial(call.operation.steps, run, call.options))


def _with_given_maxima(op: Runner, inputs: Inputs, over: MeshAxes) -> Results:
    return op(**inputs)


RULES[MEASURE_LINES] = Rules(_measure_axes, _as_stack, _measure, shard=_measure_shard)
RULES[QUANTIZE_BOTH_WAYS] = Rules(_both_ways_axes, _as_stack, _both_ways, _with_given_maxima)
RULES[SEGMENTED_MATMUL] = Rules(_segmented_axes, loop, _segmented)
RULES[LONG_MATMUL] = Rules(matmul_axes, loop, None, sum_partial_products, expand=_expand_steps)
