"""The shape rules of the products."""

from collections.abc import Callable
from typing import NamedTuple

from jaxquant._basics.groups import ACTIVATION_BLOCK, BLOCK, PER_ROW
from jaxquant._basics.types import CODES, FLOATS, INT8, Array, Shape, ceil_div
from jaxquant._ops.layouts import ROWS, Layout
from jaxquant._ops.operation import Input, Operation, Outputs, Role, Spec, check_matrix, check_shape
from jaxquant._ops.quantize import QuantizeOptions, choose_rule

MAX_INT8_DEPTH = 131_071  # 128 * 128 * K must fit in an int32
ALIGNMENT = 16  # of the rows that tensor cores are fed from


class MatmulOptions(NamedTuple):
    out_dtype: str
    block_scaled: bool
    fast_accum: bool
    plan: str = ""  # forces a CUDA kernel, for tests and tuning; see csrc/cuda/matmul/plan.h
    layout: str = ROWS.name
    n: int = ROWS.n
    cache_size: int = ROWS.cache_size

    @property
    def b_layout(self) -> Layout:
        return Layout(self.layout, self.n, self.cache_size)


def activation_options(dtype: str, block_scaled: bool) -> QuantizeOptions:
    """How `LINEAR` quantises `x` for a weight of this dtype."""
    group = ACTIVATION_BLOCK if block_scaled else PER_ROW
    return QuantizeOptions(choose_rule(dtype, group), *group)


def aligned_depth(k: int) -> int:
    return ceil_div(k, ALIGNMENT) * ALIGNMENT


def _aligned_copy(options: MatmulOptions, shape: Shape, dtype: str) -> Spec | None:
    """Scratch for an operand whose rows cannot all be aligned where they are."""
    depth = aligned_depth(shape[-1])
    needed = depth != shape[-1] and options.b_layout.in_rows
    return Spec((*shape[:-1], depth), dtype) if needed else None


def check_weight_and_bias(k: int, b: Spec, bias: Spec | None) -> None:
    check_matrix("the weight", b, CODES)
    if b.dtype == INT8 and isinstance(k, int) and k > MAX_INT8_DEPTH:
        raise ValueError(
            f"K is {k}, but int8 sums are exact only up to K = {MAX_INT8_DEPTH} "
            f"({MAX_INT8_DEPTH:,}): split K, or use fp8"
        )
    check_shape("bias", bias, b.shape[-2:-1], FLOATS)


def _product(options: MatmulOptions, a: Spec, b: Spec, bias: Spec | None) -> Spec:
    if options.b_layout.in_rows:
        check_weight_and_bias(a.shape[-1], b, bias)
        return Spec((*a.shape[:-1], b.shape[-2]), options.out_dtype)
    check_shape("bias", bias, (options.n,), FLOATS)
    out = Spec((*a.shape[:-1], options.n), options.out_dtype)
    check_matrix("the result", out, FLOATS)
    return out


def _scaled_matmul_rule(options: MatmulOptions, a: Spec, b: Spec, **others: Spec) -> Outputs:
    check_matrix("a", a, CODES)
    out = _product(options, a, b, others.get("bias"))
    copies = _aligned_copy(options, *a), _aligned_copy(options, b.shape[-2:], b.dtype)
    return Outputs((out,), copies)


def _linear_rule(options: MatmulOptions, x: Spec, b: Spec, **others: Spec) -> Outputs:
    check_matrix("x", x, FLOATS)
    out = _product(options, x, b, others.get("bias"))
    if b.dtype in FLOATS:
        return Outputs((out,))
    *rows, k = x.shape
    codes = Spec((*rows, aligned_depth(k)), b.dtype)
    scale = Spec((*rows, ceil_div(k, BLOCK) if options.block_scaled else 1), "float32")
    return Outputs((out,), (codes, scale, _aligned_copy(options, b.shape[-2:], b.dtype)))


# The rows of `b` may be padded past K. `a_scale` and `a_zero_point` have one row, or one for each
# row of `a`. `b_scale` and `b_sums` are [rows, columns], with a leading axis if `b` is a stack.
SCALED_MATMUL = Operation(
    "scaled_matmul",
    {
        "a": Input(Role.DATA, strided=True, aligned=True),
        "a_scale": Input(Role.DATA_SCALE),
        "a_zero_point": Input(Role.DATA_SCALE),
        "b": Input(Role.WEIGHT, strided=True, aligned=True),
        "b_scale": Input(Role.WEIGHT_SCALE),
        "b_sums": Input(Role.WEIGHT_SUMS),
        "bias": Input(Role.BIAS),
        "index": Input(Role.INDEX),
    },
    MatmulOptions,
    _scaled_matmul_rule,
    scratch=("a_scratch", "b_scratch"),
)

# Quantises `x` dynamically to suit `b`, and multiplies. A float `b`, which only panels may be,
# has no scale and meets `x` as it is.
LINEAR = Operation(
    "linear",
    {"x": Input(Role.DATA, strided=True), **SCALED_MATMUL.select("b", "b_scale", "bias", "index")},
    MatmulOptions,
    _linear_rule,
    scratch=("codes", "codes_scale", "b_scratch"),
)


def run_matmul(
    run: Callable[..., Array], options: MatmulOptions, a: Array, **others: Array
) -> Array:
    """`SCALED_MATMUL`; or, without `a_scale`, `LINEAR` of a float `a`. `run` is a framework's."""
    if "a_scale" in others:
        return run(SCALED_MATMUL, options, a=a, **others)[0]
    return run(LINEAR, options, x=a, **others)[0]
