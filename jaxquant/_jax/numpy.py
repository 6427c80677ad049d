"""The operations in plain jax.numpy, for platforms with no kernels. The rules are csrc/core's."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._basics.groups import BLOCK, WEIGHT_BLOCK, Group, dynamic_scale_shape
from jaxquant._basics.types import FP8, INT8, Array, Shape, ceil_div
from jaxquant._ops import (
    DEQUANTIZE,
    LINEAR,
    PANEL_MATMUL,
    QUANTIZE,
    SCALED_MATMUL,
    SUM_ROWS,
    TRANSPOSE,
)
from jaxquant._ops.matmul import MatmulOptions, activation_options
from jaxquant._ops.operation import NoOptions, Operation
from jaxquant._ops.panels import PanelOptions
from jaxquant._ops.quantize import DequantizeOptions, QuantizeOptions
from jaxquant._panels import from_panels

_F32 = np.float32
_FP8_MAX = _F32(448)
_FP8_NAN = np.uint8(0x7F)
_MAGNITUDE = np.int32(2**31 - 1)


def _divide(numerator: Array, denominator: Array) -> Array:
    """XLA would multiply by a reciprocal, or merge two divisions, if it could see the operands."""
    numerator = jnp.asarray(numerator, _F32)
    # One for each element, under `vmap` too: a broadcast one would be inverted first.
    denominator = jnp.where(jnp.isnan(numerator), numerator, jnp.asarray(denominator, _F32))
    return lax.optimization_barrier(jnp.divide(*lax.optimization_barrier((numerator, denominator))))


def _rounded(values: Array, dtype: Any) -> Array:
    """XLA drops a round trip through a narrower float if it can see both ends."""
    return lax.optimization_barrier(values.astype(dtype)).astype(_F32)


@functools.cache
def _silu_table(dtype: Any) -> np.ndarray:
    """SiLU of every 16-bit gate: a platform's own `exp` is not correctly rounded."""
    with np.errstate(all="ignore"):
        gates = np.arange(2**16, dtype=np.uint16).view(dtype).astype(_F32)
        silu: np.ndarray = gates / (1 + np.exp(-gates.astype(np.float64)).astype(_F32))
        return silu.astype(dtype)


def _silu(gate: Array) -> Array:
    if gate.dtype == _F32:
        return _divide(gate, 1 + jnp.exp(-gate))
    bits = lax.bitcast_convert_type(gate, "uint16").astype("int32")
    return jnp.asarray(_silu_table(gate.dtype))[bits].astype(_F32)


def produce(
    options: QuantizeOptions, x: Array, second: Array = None, weight: Array = None
) -> tuple[Array, Array | None]:
    """The values to quantise, in the dtype of `x`; and x + residual if the producer makes it."""
    x, second = lax.optimization_barrier((x, second))  # as in `_rounded`
    total = None
    if options.producer == "plain":
        return x.T if options.transposed else x, None
    if options.producer == "silu_mul":
        gate, up = jnp.split(x, 2, axis=-1) if second is None else (x, second)
        values = _silu(gate) * up.astype(_F32)
    else:
        values = x.astype(_F32)
        if options.producer == "add_rms_norm":
            values = _rounded(values + second.astype(_F32), x.dtype)
            total = values.astype(x.dtype)
        mean = _divide((values * values).sum(-1, keepdims=True), x.shape[-1])
        normed = _rounded(values * _divide(1, jnp.sqrt(mean + _F32(options.eps))), x.dtype)
        values = normed * lax.broadcast_to_rank(weight.astype(_F32), x.ndim)
    return lax.optimization_barrier(values.astype(x.dtype)), total


def _flip_negatives(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ _MAGNITUDE, bits)


def _group_maxima(keys: Array, group: Group, scale_shape: Shape) -> Array:
    lowest = np.int32(-(2**31))
    for axis, count in enumerate(scale_shape):
        size = keys.shape[axis]
        if count == 1:
            keys = keys.max(axis, keepdims=True, initial=lowest)
        elif count != size:
            tile = group[axis - keys.ndim]
            padding = [(0, count * tile - size if i == axis else 0, 0) for i in range(keys.ndim)]
            tiled = (*keys.shape[:axis], count, tile, *keys.shape[axis + 1 :])
            keys = lax.pad(keys, lowest, padding).reshape(tiled).max(axis + 1)
    return keys


def measure(options: QuantizeOptions, values: Array, across: tuple[Any, ...] = ()) -> Any:
    """Each group's `low` and `high`, as `QUANTIZE` takes them, over the mesh axes `across` too."""
    group = options.group_rows, options.group_columns
    scale_shape = dynamic_scale_shape(values.shape, group, options.stack_axes)
    if 0 in values.shape:
        values = jnp.zeros(scale_shape, _F32)
    values = values.astype(_F32)
    two_sided = options.rule.endswith("zero_point")

    # As integers, since not every reduction of floats carries a NaN along.
    def maxima(side: Array) -> Array:
        keys = _flip_negatives(lax.bitcast_convert_type(side, "int32"))
        return _group_maxima(jnp.where(jnp.isnan(side), _MAGNITUDE, keys), group, scale_shape)

    keys = jnp.stack([maxima(values), maxima(-values)] if two_sided else [maxima(jnp.abs(values))])
    keys = lax.pmax(keys, across) if across else keys
    found = lax.bitcast_convert_type(_flip_negatives(keys), _F32)
    return -found[1] if two_sided else None, found[0]


def _scale_and_zero_point(low: Array, high: Array) -> tuple[Array, Array]:
    def solve(low: Array, high: Array) -> tuple[Array, Array]:
        scale = _divide(jnp.abs(high - low), 255)
        return scale, jnp.rint(-128 - _divide(low, scale))

    fits = (high > low) & (jnp.abs(solve(low, high)[1]) <= 2**24)
    scale, zero_point = solve(
        jnp.where(fits, low, jnp.minimum(low, 0)), jnp.where(fits, high, jnp.maximum(high, 0))
    )
    unusable = jnp.isinf(_divide(1, scale)) | jnp.isnan(zero_point)
    return scale, jnp.where(unusable, 0, zero_point).astype("int32")


def _dynamic_scaler(
    options: QuantizeOptions, low: Array, high: Array, amax_limit: Array
) -> tuple[Array, Array, Array | None]:
    """The scale, the multiplier and the zero point."""
    limit = jnp.asarray(options.amax_cap, _F32) if amax_limit is None else amax_limit
    amax = jnp.where(limit > 0, jnp.minimum(high, limit), _F32(np.nan))
    zero_point = None
    if options.rule == "int8_dynamic_zero_point":
        scale, zero_point = _scale_and_zero_point(low, high)
    elif options.rule == "int8_dynamic":
        scale = _divide(amax, 127)
    elif options.rule == "fp8_group":
        scale = _divide(jnp.maximum(amax, _F32(options.amax_floor)), _FP8_MAX)
    else:
        floor = 1 / (_FP8_MAX * 512) if options.rule == "fp8_row" else _F32(0)
        scale = jnp.maximum(_divide(amax, _FP8_MAX), floor)
    multiplier = _divide(127, amax) if options.rule == "int8_dynamic" else _divide(1, scale)
    return jnp.where(jnp.isnan(scale), _F32(np.nan), scale), multiplier, zero_point


def _spread(per_group: Array, shape: Shape, group: Group) -> Array:
    """Makes one value for each group broadcast against the elements."""
    for axis in range(max(len(shape) - 2, 0), len(shape)):
        if per_group.shape[axis] not in (1, shape[axis]):
            repeated = jnp.repeat(per_group, group[axis - len(shape)], axis)
            per_group = lax.slice_in_dim(repeated, 0, shape[axis], axis=axis)
    return per_group


def _to_int8(scaled: Array, zero_point: Array | None) -> Array:
    steps = jnp.rint(jnp.where(jnp.isnan(scaled), 0, scaled))
    if zero_point is not None:  # in two parts that float32 holds exactly
        steps = lax.optimization_barrier(steps + (zero_point & ~0xFF).astype(_F32))
        steps += (zero_point & 0xFF).astype(_F32)
    return jnp.clip(steps, -128, 127).astype(INT8)


def _to_fp8_bits(scaled: Array) -> Array:
    bits = lax.bitcast_convert_type(jnp.clip(scaled, -_FP8_MAX, _FP8_MAX).astype(FP8), "uint8")
    return jnp.where(jnp.isnan(scaled), _FP8_NAN, bits)


def _quantize(
    options: QuantizeOptions,
    x: Array,
    second: Array = None,
    weight: Array = None,
    scale: Array = None,
    zero_point: Array = None,
    amax_limit: Array = None,
    low: Array = None,
    high: Array = None,
) -> tuple[Array | None, ...]:
    values, total = produce(options, x, second, weight)
    computed: tuple[Array | None, ...] = None, None
    if scale is None:
        low, high = measure(options, values) if high is None else (low, high)
        scale, multiplier, zero_point = _dynamic_scaler(options, low, high, amax_limit)
        computed = scale, zero_point
    else:
        multiplier = _divide(1, scale)

    def each(per_group: Array) -> Array:
        return _spread(per_group, values.shape, (options.group_rows, options.group_columns))

    values = values.astype(_F32)
    divides = options.rule in ("int8_static", "fp8_row")
    scaled = _divide(values, each(scale)) if divides else values * each(multiplier)
    fp8 = options.rule.startswith("fp8")
    if fp8:
        bits = _to_fp8_bits(scaled)
    else:
        bits = _to_int8(scaled, None if zero_point is None else each(zero_point))
    bits = jnp.where(each(jnp.isinf(multiplier)), 0, bits)
    return lax.bitcast_convert_type(bits, FP8 if fp8 else INT8), *computed, total


def _dequantize(
    options: DequantizeOptions, values: Array, scale: Array, zero_point: Array = None
) -> tuple[Array]:
    group = options.group_rows, options.group_columns
    if zero_point is None:
        steps = values.astype(_F32)
    else:  # the difference may pass an int32, but its magnitude fits 32 bits
        codes, zero = values.astype("int32"), _spread(zero_point, values.shape, group)
        distance = jnp.maximum(codes, zero) - jnp.minimum(codes, zero)
        steps = lax.bitcast_convert_type(distance, "uint32").astype(_F32)
        steps = jnp.where(codes < zero, -steps, steps)
    return ((steps * _spread(scale, values.shape, group)).astype(options.dtype),)


def pick(table: Array | None, index: Array | None) -> Array:
    """The matrix that `index` names, of a stack or of a table that goes with one."""
    if table is None or index is None or table.ndim == 2:
        return table
    position = jnp.clip(index, 0, len(table) - 1).astype("int32")
    return lax.dynamic_index_in_dim(table, position, keepdims=False)


def _minus_product(sums: Array, zero_point: Array, b_sums: Array) -> Array:
    """`sums - zero_point * b_sums` with no int64: int32 has its low bits, and float32 the rest."""
    low = (sums - zero_point * b_sums).astype(_F32)
    estimate = sums.astype(_F32) - zero_point.astype(_F32) * b_sums.astype(_F32)
    return jnp.rint((estimate - low) * 2.0**-32) * 2.0**32 + low


def _dot(a: Array, b: Array) -> Array:
    if a.dtype == INT8:
        return jnp.inner(a, b, preferred_element_type="int32")
    # bfloat16 holds every fp8 value, and every platform sums its products in float32.
    return jnp.inner(a.astype("bfloat16"), b.astype("bfloat16"), preferred_element_type=_F32)


def _block_product(a: Array, a_scale: Array, b: Array, b_scale: Array) -> Array:
    blocks = ceil_div(a.shape[-1], BLOCK)
    total = jnp.zeros((*a.shape[:-1], len(b)), _F32)
    if not blocks:
        return total
    b_scale = _spread(b_scale, (len(b), blocks), WEIGHT_BLOCK)
    a, b = (
        jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, blocks * BLOCK - codes.shape[-1])])
        for codes in (a, b)
    )

    def add_block(block: Array, total: Array) -> Array:
        codes = (lax.dynamic_slice_in_dim(x, block * BLOCK, BLOCK, -1) for x in (a, b))
        rows, columns = (lax.dynamic_slice_in_dim(x, block, 1, -1) for x in (a_scale, b_scale))
        return total + _dot(*codes) * (rows * lax.broadcast_to_rank(columns[:, 0], a.ndim))

    return lax.fori_loop(0, blocks, add_block, total)


def add_bias(out: Array, bias: Array | None, dtype: str) -> Array:
    """Ends a product whose scaled sums are in float32."""
    if bias is not None:
        out += lax.broadcast_to_rank(bias.astype(_F32), out.ndim)
    return out.astype(dtype)


def _scaled_matmul(
    options: MatmulOptions,
    a: Array,
    a_scale: Array,
    b: Array,
    b_scale: Array,
    a_zero_point: Array = None,
    b_sums: Array = None,
    bias: Array = None,
    index: Array = None,
) -> tuple[Array]:
    b, b_scale, b_sums = (pick(table, index) for table in (b, b_scale, b_sums))
    b = b[:, : a.shape[-1]]

    def along_n(table: Array) -> Array:
        return lax.broadcast_to_rank(table[:, 0], a.ndim)

    if options.block_scaled:
        out = _block_product(a, a_scale, b, b_scale)
    else:
        out = _dot(a, b)
        if a_zero_point is not None:
            out = _minus_product(out, a_zero_point, along_n(b_sums))
        out = out.astype(_F32) * a_scale * along_n(b_scale)
    return (add_bias(out, bias, options.out_dtype),)


def _linear(options: MatmulOptions, x: Array, b: Array, **others: Array) -> tuple[Array]:
    a, a_scale, _, _ = _quantize(activation_options(b.dtype.name, options.block_scaled), x)
    return _scaled_matmul(options, a, a_scale, b, **others)


def _panel_matmul(options: PanelOptions, a: Array, panels: Array, **others: Array) -> tuple[Array]:
    """For a weight that was packed while tracing, in a program that is then lowered elsewhere."""
    b = from_panels(panels, (options.n, a.shape[-1]))
    if "b_scale" not in others:
        out = jnp.inner(a.astype(_F32), pick(b, others.get("index")).astype(_F32))
        return (add_bias(out, others.get("bias"), options.out_dtype),)
    plain = MatmulOptions(options.out_dtype, options.block_scaled, fast_accum=False)
    if "a_scale" in others:
        return _scaled_matmul(plain, a, b=b, **others)
    return _linear(plain, a, b, **others)


def _sum_rows(options: NoOptions, values: Array, index: Array = None) -> tuple[Array]:
    return (pick(values, index).sum(-1, "int32", keepdims=True),)


IMPLEMENTATIONS: dict[Operation, Callable[..., tuple[Array | None, ...]]] = {
    QUANTIZE: _quantize,
    DEQUANTIZE: _dequantize,
    SCALED_MATMUL: _scaled_matmul,
    LINEAR: _linear,
    PANEL_MATMUL: _panel_matmul,
    SUM_ROWS: _sum_rows,
    TRANSPOSE: lambda options, values: (values.T,),
}
