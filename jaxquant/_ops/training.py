"""The shape rules of the operations that a backward pass in 8 bits adds."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxquant._basics.groups import ACTIVATION_BLOCK, BLOCK, PER_ROW, WEIGHT_BLOCK, group_counts
from jaxquant._basics.types import CODES, FLOATS, Array, Shape, ceil_div
from jaxquant._ops.matmul import MAX_INT8_DEPTH, SCALED_MATMUL, MatmulOptions
from jaxquant._ops.operation import Input, Operation, Outputs, Role, Spec, check_matrix
from jaxquant._ops.quantize import SCALE_RULES

SPANS = {"line": PER_ROW, "run": ACTIVATION_BLOCK, "block": WEIGHT_BLOCK}
MOST_INT8_RUNS = MAX_INT8_DEPTH // BLOCK


class Side(NamedTuple):
    """How a matrix is quantised by rows, or by columns. With no rule, it is not."""

    rule: str = ""
    span: str = ""  # one of `SPANS`
    floor: float = 0.0


class MeasureOptions(NamedTuple):
    rows: bool
    columns: bool
    groups: int = 0  # of the rows, with a table of runs


class BothWaysOptions(NamedTuple):
    row_rule: str
    row_span: str
    row_floor: float
    column_rule: str
    column_span: str
    column_floor: float
    groups: int = 0

    @property
    def sides(self) -> tuple[Side, Side]:
        return (
            Side(self.row_rule, self.row_span, self.row_floor),
            Side(self.column_rule, self.column_span, self.column_floor),
        )


class SegmentedOptions(NamedTuple):
    out_dtype: str
    block_scaled: bool
    plan: str = ""  # forces a CUDA kernel, as in `MatmulOptions`


class Runs(NamedTuple):
    """Groups of rows, in runs of 128. The rows past the last expert's are one more group.

    Every group has a run, even if it has no rows, so that its product has something to sum.
    """

    table: Array  # [runs, 3]: each one's first row, number of rows and group
    starts: Array  # [E]: each expert's first run
    lengths: Array


def count_runs(rows: int, experts: int) -> int:
    return rows // BLOCK + experts + 1


def tabulate_runs(xp: Any, edges: Array, runs: Array) -> Runs:
    """`xp` is jax.numpy or torch. `edges` are the E + 2 rows between groups; `runs` counts runs."""
    lengths = xp.clip(ceil_div(edges[1:] - edges[:-1], BLOCK), 1)
    starts = xp.cumsum(lengths, 0, dtype=xp.int32) - lengths
    groups = xp.sum(starts[None, 1:] <= runs[:, None], 1, dtype=xp.int32)
    first_rows = edges[groups] + (runs - starts[groups]) * BLOCK
    rows = xp.clip(edges[groups + 1] - first_rows, 0, BLOCK)
    return Runs(xp.stack([first_rows, rows, groups], 1), starts[:-1], lengths[:-1])


def _whole_columns(x: Spec, groups: int) -> Shape:
    return *((groups,) if groups else x.shape[:-2]), x.shape[-1], 1


def _measure_rule(options: MeasureOptions, x: Spec, runs: Spec | None = None) -> Outputs:
    check_matrix("x", x, FLOATS)
    rows = Spec((*x.shape[:-1], 1), "float32") if options.rows else None
    columns = Spec(_whole_columns(x, options.groups), "float32") if options.columns else None
    return Outputs((rows, columns))


def _both_ways_rule(
    options: BothWaysOptions, x: Spec, runs: Spec | None = None, **maxima: Spec
) -> Outputs:
    check_matrix("x", x, FLOATS)
    *stack, m, k = x.shape

    def of_side(side: Side, shape: Shape, lines: Shape) -> tuple[Spec | None, Spec | None]:
        if not side.rule:
            return None, None
        scale = lines if side.span == "line" else (*stack, *group_counts(shape, SPANS[side.span]))
        return Spec(shape, SCALE_RULES[side.rule]), Spec(scale, "float32")

    by_rows, by_columns = options.sides
    transposed = (*stack, k, m if runs is None else runs.shape[0] * BLOCK)
    return Outputs(
        of_side(by_rows, x.shape, (*stack, m, 1))
        + of_side(by_columns, transposed, _whole_columns(x, options.groups))
    )


def _segmented_rule(
    options: SegmentedOptions, a: Spec, b: Spec, starts: Spec, **others: Spec
) -> Outputs:
    check_matrix("a", a, CODES)
    out = Spec((*starts.shape, a.shape[0], b.shape[0]), options.out_dtype)
    check_matrix("the result", out, FLOATS)
    return Outputs((out,))


def sum_in_parts(
    operation: Operation, run: Callable[..., Any], options: MatmulOptions, **inputs: Array
) -> tuple[Array]:
    """An int8 product in parts of K whose sums are exact. Their total is in float32."""
    a, b, step = inputs.pop("a"), inputs.pop("b"), MOST_INT8_RUNS * BLOCK
    options = options._replace(out_dtype="float32")
    parts = [
        run(operation, options, a=a[..., k : k + step], b=b[..., k : k + step], **inputs)[0]
        for k in range(0, a.shape[-1], step)
    ]
    return (functools.reduce(operator.add, parts),)


_RUNS = {"x": Input(Role.DATA, strided=True), "runs": Input(Role.PARAMETER)}

# The largest magnitude in each row and in each column of `x`, which is a stack of matrices. With
# the table of `Runs`, it is one matrix, and each group of its rows has column maxima of its own.
MEASURE_LINES = Operation(
    "measure_lines", _RUNS, MeasureOptions, _measure_rule, results=("row_maxima", "column_maxima")
)

# Reads `x` once, and gives its codes and those of its transpose. A side whose scales span whole
# lines needs their maxima. With a table, the transposed codes hold each run padded with zeros.
QUANTIZE_BOTH_WAYS = Operation(
    "quantize_both_ways",
    _RUNS | dict.fromkeys(("row_maxima", "column_maxima"), Input(Role.DATA_SCALE)),
    BothWaysOptions,
    _both_ways_rule,
    results=("row_codes", "row_scale", "column_codes", "column_scale"),
)

# `a` [M, K] times `b` [N, K] over each expert's runs of K: [E, M, N]. Block scales are for runs on
# both sides; others are [E, rows, 1].
SEGMENTED_MATMUL = Operation(
    "segmented_matmul",
    SCALED_MATMUL.select("a", "a_scale", "b", "b_scale")
    | dict.fromkeys(("starts", "lengths"), Input(Role.WEIGHT)),  # they are sharded as experts are
    SegmentedOptions,
    _segmented_rule,
)

# `SCALED_MATMUL` in int8 for any K. It is an operation so that a device splits only its own shard.
LONG_MATMUL = Operation(
    "long_matmul",
    SCALED_MATMUL.select("a", "a_scale", "b", "b_scale"),
    MatmulOptions,
    lambda options, a, b, **scales: Outputs((Spec((*a.shape[:-1], b.shape[-2]), "float32"),)),
    native=False,
    steps=functools.partial(sum_in_parts, SCALED_MATMUL),
)
