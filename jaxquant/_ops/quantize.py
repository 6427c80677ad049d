"""The shape rules of quantisation and its inverse."""

import math
from typing import NamedTuple

from jaxquant._basics import groups
from jaxquant._basics.groups import Group
from jaxquant._basics.types import CODES, FLOATS, FP8, INT8, Shape, check_dtype
from jaxquant._ops.operation import Input, Operation, Outputs, Role, Spec, check_matrix, check_shape

PRODUCERS = ("plain", "silu_mul", "rms_norm", "add_rms_norm")
# The rows of the table in docs/numerics.md, and the codes that each makes.
SCALE_RULES = {
    **dict.fromkeys(("int8_static", "int8_static_zero_point"), INT8),
    **dict.fromkeys(("int8_dynamic", "int8_dynamic_zero_point"), INT8),
    **dict.fromkeys(("fp8_static", "fp8_tensor", "fp8_row", "fp8_group"), FP8),
}


class QuantizeOptions(NamedTuple):
    rule: str  # one of SCALE_RULES
    group_rows: int
    group_columns: int
    producer: str = "plain"  # one of PRODUCERS
    eps: float = 0.0
    amax_floor: float = 1e-10
    amax_cap: float = math.inf
    transposed: bool = False  # x is [..., K, N] and the codes are [..., N, K]
    stack_axes: int = 0  # leading axes that never share a dynamic scale
    power_of_two: bool = False  # rounds a dynamic fp8 scale up


class DequantizeOptions(NamedTuple):
    dtype: str
    group_rows: int
    group_columns: int


def choose_rule(dtype: str, group: Group, *, static: bool = False, zero_point: bool = False) -> str:
    if check_dtype("dtype", dtype, CODES) == INT8:
        return f"int8_{'static' if static else 'dynamic'}{'_zero_point' if zero_point else ''}"
    if static:
        return "fp8_static"
    return {groups.PER_TENSOR: "fp8_tensor", groups.PER_ROW: "fp8_row"}.get(group, "fp8_group")


def codes_shape(producer: str, transposed: bool, x: Spec, second: Spec | None) -> Shape:
    """The shape of what the producer makes from `x`."""
    check_matrix("x", x, FLOATS)
    if transposed:
        return *x.shape[:-2], x.shape[-1], x.shape[-2]
    if producer == "silu_mul" and second is None:
        if x.shape[-1] % 2:
            raise ValueError(
                f"the input x holds gate and up side by side, so its last axis must be even, "
                f"got {x.shape}"
            )
        return (*x.shape[:-1], x.shape[-1] // 2)
    check_shape("up" if producer == "silu_mul" else "residual", second, x.shape, [x.dtype])
    return x.shape


def _quantize_rule(options: QuantizeOptions, x: Spec, **others: Spec) -> Outputs:
    if options.producer not in PRODUCERS or options.rule not in SCALE_RULES:
        raise ValueError(f"unknown producer or rule: {options.producer}, {options.rule}")
    shape = codes_shape(options.producer, options.transposed, x, others.get("second"))
    group = options.group_rows, options.group_columns
    check_shape("weight", others.get("weight"), shape[-1:], FLOATS)
    codes = Spec(shape, SCALE_RULES[options.rule])
    total = x if options.producer == "add_rms_norm" else None
    if scale := others.get("scale"):
        groups.check_scale_shape("scale", scale.shape, shape, group)
        check_shape("zero_point", others.get("zero_point"), scale.shape, ["int32"])
        return Outputs((codes, None, None, total))

    scale_shape = groups.dynamic_scale_shape(shape, group, options.stack_axes)
    check_shape("amax_limit", others.get("amax_limit"), (), ["float32"])
    check_shape("low", others.get("low"), scale_shape, ["float32"])
    check_shape("high", others.get("high"), scale_shape, ["float32"])
    zero_point = Spec(scale_shape, "int32") if options.rule.endswith("zero_point") else None
    return Outputs((codes, Spec(scale_shape, "float32"), zero_point, total))


def _dequantize_rule(
    options: DequantizeOptions, values: Spec, scale: Spec, zero_point: Spec | None = None
) -> Outputs:
    check_matrix("values", values, CODES)
    group = options.group_rows, options.group_columns
    groups.check_scale_shape("scale", scale.shape, values.shape, group)
    check_shape("zero_point", zero_point, scale.shape, ["int32"])
    return Outputs((Spec(values.shape, options.dtype),))


# Gives the codes, a dynamic scale and zero point, and x + residual. `second` is SiLU's `up` or the
# residual. With `high`, each group's largest magnitude is taken as given and not measured; a zero
# point needs the smallest value in `low` and the largest in `high`.
QUANTIZE = Operation(
    "quantize",
    {
        **dict.fromkeys(("x", "second"), Input(Role.DATA, strided=True)),
        "weight": Input(Role.PARAMETER),
        **dict.fromkeys(("scale", "zero_point"), Input(Role.DATA_SCALE)),
        "amax_limit": Input(Role.PARAMETER),
        **dict.fromkeys(("low", "high"), Input(Role.DATA_SCALE)),
    },
    QuantizeOptions,
    _quantize_rule,
    results=("codes", "out_scale", "out_zero_point", "total"),
)

DEQUANTIZE = Operation(
    "dequantize",
    {"values": Input(Role.DATA, strided=True), **QUANTIZE.select("scale", "zero_point")},
    DequantizeOptions,
    _dequantize_rule,
)
