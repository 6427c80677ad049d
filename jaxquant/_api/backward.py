"""The two backward products in 8 bits, and the quantisation of their operands."""

from typing import NamedTuple

from jaxquant._api.scales import for_kernels
from jaxquant._api.weights import SCHEMES
from jaxquant._basics.groups import BLOCK, WEIGHT_BLOCK, Group
from jaxquant._basics.types import INT8, Array, dtype_name
from jaxquant._ops.experts import RAGGED_MATMUL
from jaxquant._ops.framework import Framework, Saved, Tokens
from jaxquant._ops.layouts import Layout
from jaxquant._ops.matmul import MAX_INT8_DEPTH, SCALED_MATMUL, MatmulOptions
from jaxquant._ops.quantize import DEQUANTIZE, DequantizeOptions
from jaxquant._ops.training import (
    LONG_MATMUL,
    MEASURE_LINES,
    MOST_INT8_RUNS,
    QUANTIZE_BOTH_WAYS,
    SEGMENTED_MATMUL,
    BothWaysOptions,
    MeasureOptions,
    SegmentedOptions,
    Side,
    sum_in_parts,
)

NOT_WANTED = Side()


class Codes(NamedTuple):
    values: Array
    scale: Array


def has_blocks(scheme: str) -> bool:
    return SCHEMES[scheme][1] == WEIGHT_BLOCK


def backward_side(scheme: str, of_weight: bool = False) -> Side:
    """These rules have no floor, so a tiny gradient is as accurate as any other."""
    rule = "int8_dynamic" if SCHEMES[scheme][0] == INT8 else "fp8_group"
    return Side(rule, "line" if not has_blocks(scheme) else "block" if of_weight else "run")


def quantize_both_ways(
    framework: Framework, x: Array, by_rows: Side, by_columns: Side, saved: Saved | None = None
) -> tuple[Codes, Codes]:
    """The codes of `x` and of its transpose. `saved` may hold the runs of a ragged layer."""
    runs, groups = None, 0
    if saved is not None and "runs" in saved:
        runs, groups = saved["runs"], saved["starts"].shape[0] + 1
    lines = MeasureOptions(by_rows.span == "line", by_columns.span == "line", groups)
    maxima: tuple[Array | None, ...] = None, None
    if lines.rows or lines.columns:
        maxima = framework.run(MEASURE_LINES, lines, x=x, runs=runs)
    options = BothWaysOptions(*by_rows, *by_columns, groups)
    results = framework.run(
        QUANTIZE_BOTH_WAYS, options, x=x, runs=runs, row_maxima=maxima[0], column_maxima=maxima[1]
    )
    return Codes(*results[:2]), Codes(*results[2:])


class Frozen(NamedTuple):
    """What is static of a weight that came in 8 bits."""

    group: Group
    layout: Layout
    depth: int


class Backward(NamedTuple):
    """The backward pass of one layer.

    Of the saved arrays, `x` and `x_scale` are the activations by columns. `w` and `w_scale` are the
    weight by input channel; or, if it is `frozen`, as it came, with its `index`. A ragged layer has
    its `sizes`, and the `runs`, `starts` and `lengths` of `Runs`.
    """

    framework: Framework
    scheme: str
    tokens: Tokens
    transposed: bool  # whether `w` is [..., K, N]
    frozen: Frozen | None

    def gradients(
        self, saved: Saved, dy: Array, x_dtype: str | None, w_dtype: str | None
    ) -> tuple[Array | None, Array | None]:
        if not x_dtype and not w_dtype:
            return None, None
        framework, side = self.framework, backward_side(self.scheme)
        for_dx, for_dw = (side if dtype else NOT_WANTED for dtype in (x_dtype, w_dtype))
        by_token, by_column = quantize_both_ways(
            framework, self.tokens.flatten(dy, 0), for_dx, for_dw, saved
        )
        dx = dw = None
        if x_dtype:
            w = self._weight(saved)
            dx = self._multiply(by_token, w, x_dtype, saved.get("sizes"))
            dx = self.tokens.unflatten(dx, 0)
        if w_dtype:
            x = Codes(saved["x"], saved["x_scale"])
            a, b = (x, by_column) if self.transposed else (by_column, x)
            if "runs" in saved:
                dw = self._multiply_segments(a, b, w_dtype, saved)
            else:
                dw = self._multiply(a, b, w_dtype, None)
        return dx, dw

    def _weight(self, saved: Saved) -> Codes:
        """`[..., K, N]`."""
        if self.frozen is None:
            return Codes(saved["w"], saved["w_scale"])
        framework, (group, layout, depth) = self.framework, self.frozen
        values, scale = (framework.pick(saved[n], saved.get("index")) for n in ("w", "w_scale"))
        values = layout.as_rows(values, depth)[..., :depth]
        if has_blocks(self.scheme) and (dtype_name(values.dtype), group) == SCHEMES[self.scheme]:
            return Codes(values.mT, scale.mT)  # a square block is its own transpose's
        scale = for_kernels(framework, scale, values.shape, group)
        options = DequantizeOptions("float32", *group)
        (floats,) = framework.run(DEQUANTIZE, options, values=values, scale=scale)
        side = backward_side(self.scheme, of_weight=True)
        return quantize_both_ways(framework, floats, NOT_WANTED, side)[1]

    def _multiply(self, a: Codes, b: Codes, dtype: str, sizes: Array | None) -> Array:
        framework = self.framework
        inputs = {"a": a.values, "a_scale": a.scale, "b": b.values, "b_scale": b.scale}
        if sizes is not None:
            inputs["group_sizes"] = sizes
        options, depth = MatmulOptions(dtype, has_blocks(self.scheme), False), a.values.shape[-1]
        if not self._is_too_long(depth):
            operation = SCALED_MATMUL if sizes is None else RAGGED_MATMUL
            return framework.run(operation, options, **inputs)[0]
        if sizes is None:
            (total,) = framework.run(LONG_MATMUL, options._replace(out_dtype="float32"), **inputs)
        else:
            (total,) = sum_in_parts(RAGGED_MATMUL, framework.run, options, **inputs)
        return framework.astype(total, dtype)

    def _multiply_segments(self, a: Codes, b: Codes, dtype: str, saved: Saved) -> Array:
        blocks, starts, lengths = has_blocks(self.scheme), saved["starts"], saved["lengths"]
        # The last group is the rows that no expert has.
        a_scale, b_scale = (each.scale if blocks else each.scale[:-1] for each in (a, b))
        inputs = {"a": a.values, "b": b.values, "b_scale": b_scale}

        def multiply(dtype: str, **own: Array) -> Array:
            options = SegmentedOptions(dtype, blocks)
            return self.framework.run(SEGMENTED_MATMUL, options, **inputs, **own)[0]

        most_runs = saved["runs"].shape[0] - starts.shape[0]  # each other group takes one
        if not self._is_too_long(most_runs * BLOCK):
            return multiply(dtype, a_scale=a_scale, starts=starts, lengths=lengths)
        # An expert whose runs end before a part multiplies its last one again, with a scale of 0.
        total = sum(
            multiply(
                "float32",
                a_scale=a_scale
                * self.framework.astype(lengths > skipped, "float32")[:, None, None],
                starts=starts + (lengths - 1).clip(max=skipped),
                lengths=(lengths - skipped).clip(1, MOST_INT8_RUNS),
            )
            for skipped in range(0, most_runs, MOST_INT8_RUNS)
        )
        return self.framework.astype(total, dtype)

    def _is_too_long(self, depth: int) -> bool:
        """Whether an int32 sum could overflow."""
        return SCHEMES[self.scheme][0] == INT8 and bool(depth > MAX_INT8_DEPTH)
