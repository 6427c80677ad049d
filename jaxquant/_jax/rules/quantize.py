"""The rules of quantisation and its inverse. The plain jax.numpy forms follow csrc/core."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._basics.groups import Group, dynamic_scale_shape
from jaxquant._basics.types import FP8, INT8, Array, Shape
from jaxquant._jax import axes
from jaxquant._jax.call import Call, Inputs, Results, Runner
from jaxquant._jax.rules.common import RULES, Rules, loop, with_batch_axis
from jaxquant._ops.operation import OF_DATA, Role, Spec
from jaxquant._ops.quantize import DEQUANTIZE, QUANTIZE, SCALE_RULES, QuantizeOptions

_F32 = np.float32
_FP8_MAX = _F32(448)
_FP8_NAN = np.uint8(0x7F)
_MAGNITUDE = np.int32(2**31 - 1)


def _divide(numerator: Array, denominator: Array) -> Array:
    """XLA would multiply by a reciprocal, or merge two divisions, if it could see the operands."""
    numerator = jnp.asarray(numerator, _F32)
    # A denominator for each element, also under `vmap`: XLA would invert a broadcast one first.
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
        values: np.ndarray = gates / (1 + np.exp(-gates.astype(np.float64)).astype(_F32))
        return values.astype(dtype)


def silu(gate: Array) -> Array:
    if gate.dtype == _F32:
        return _divide(gate, 1 + jnp.exp(-gate))
    bits = lax.bitcast_convert_type(gate, "uint16").astype("int32")
    return jnp.asarray(_silu_table(gate.dtype))[bits].astype(_F32)


def _produce(
    options: QuantizeOptions, x: Array, second: Array = None, weight: Array = None
) -> tuple[Array, Array | None]:
    """The values to quantise, in the dtype of `x`; and x + residual if the producer makes it."""
    x, second = lax.optimization_barrier((x, second))  # as in `_rounded`
    total = None
    if options.producer == "plain":
        return x.mT if options.transposed else x, None
    if options.producer == "silu_mul":
        gate, up = jnp.split(x, 2, axis=-1) if second is None else (x, second)
        values = silu(gate) * up.astype(_F32)
    elif options.producer in ("rms_norm", "add_rms_norm"):
        values = x.astype(_F32)
        if options.producer == "add_rms_norm":
            values = _rounded(values + second.astype(_F32), x.dtype)
            total = values.astype(x.dtype)
        mean = _divide((values * values).sum(-1, keepdims=True), x.shape[-1])
        normed = _rounded(values * _divide(1, jnp.sqrt(mean + _F32(options.eps))), x.dtype)
        values = normed * lax.broadcast_to_rank(weight.astype(_F32), x.ndim)
    else:
        raise NotImplementedError(f"the producer {options.producer} has no jax.numpy form")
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


def _measure(options: QuantizeOptions, values: Array, over: axes.MeshAxes = ()) -> Any:
    """Each group's `low` and `high`, as `QUANTIZE` takes them, also over these mesh axes."""
    group = options.group_rows, options.group_columns
    scale_shape = dynamic_scale_shape(values.shape, group, options.stack_axes)
    if 0 in values.shape:
        values = jnp.zeros(scale_shape, _F32)
    values = values.astype(_F32)
    two_sided = options.rule.endswith("zero_point")

    # Compared as integers, since not every reduction of floats propagates NaN.
    def maxima(side: Array) -> Array:
        keys = _flip_negatives(lax.bitcast_convert_type(side, "int32"))
        return _group_maxima(jnp.where(jnp.isnan(side), _MAGNITUDE, keys), group, scale_shape)

    keys = jnp.stack([maxima(values), maxima(-values)] if two_sided else [maxima(jnp.abs(values))])
    keys = lax.pmax(keys, over) if over else keys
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
    elif options.rule in ("fp8_row", "fp8_tensor"):
        floor = 1 / (_FP8_MAX * 512) if options.rule == "fp8_row" else _F32(0)
        scale = jnp.maximum(_divide(amax, _FP8_MAX), floor)
    else:
        raise NotImplementedError(f"the rule {options.rule} computes no scale")
    if options.power_of_two:
        bits = (lax.bitcast_convert_type(scale, "uint32") + 0x007FFFFF) & 0x7F800000
        scale = jnp.where(jnp.isnan(scale), scale, lax.bitcast_convert_type(bits, _F32))
    multiplier = _divide(127, amax) if options.rule == "int8_dynamic" else _divide(1, scale)
    return jnp.where(jnp.isnan(scale), _F32(np.nan), scale), multiplier, zero_point


def spread(per_group: Array, shape: Shape, group: Group) -> Array:
    """Makes one value for each group broadcast against the elements."""
    for axis in range(max(len(shape) - 2, 0), len(shape)):
        if per_group.shape[axis] not in (1, shape[axis]):
            repeated = jnp.repeat(per_group, group[axis - len(shape)], axis)
            per_group = lax.slice_in_dim(repeated, 0, shape[axis], axis=axis)
    return per_group


def _to_int8(scaled: Array, zero_point: Array = None) -> Array:
    steps = jnp.rint(jnp.where(jnp.isnan(scaled), 0, scaled))
    if zero_point is not None:  # in two parts that float32 holds exactly
        steps = lax.optimization_barrier(steps + (zero_point & ~0xFF).astype(_F32))
        steps += (zero_point & 0xFF).astype(_F32)
    return jnp.clip(steps, -128, 127).astype(INT8)


def _to_fp8_bits(scaled: Array) -> Array:
    bits = lax.bitcast_convert_type(jnp.clip(scaled, -_FP8_MAX, _FP8_MAX).astype(FP8), "uint8")
    return jnp.where(jnp.isnan(scaled), _FP8_NAN, bits)


def quantize(
    options: QuantizeOptions,
    x: Array,
    second: Array = None,
    weight: Array = None,
    scale: Array = None,
    zero_point: Array = None,
    amax_limit: Array = None,
    low: Array = None,
    high: Array = None,
) -> Results:
    values, total = _produce(options, x, second, weight)
    computed: tuple[Array | None, ...] = None, None
    if scale is None:
        low, high = _measure(options, values) if high is None else (low, high)
        scale, multiplier, zero_point = _dynamic_scaler(options, low, high, amax_limit)
        computed = scale, zero_point
    else:
        multiplier = _divide(1, scale)

    def each(per_group: Array) -> Array:
        return spread(per_group, values.shape, (options.group_rows, options.group_columns))

    values = values.astype(_F32)
    divides = options.rule in ("int8_static", "fp8_row")
    scaled = _divide(values, each(scale)) if divides else values * each(multiplier)
    dtype = SCALE_RULES[options.rule]
    encode = {INT8: _to_int8, FP8: _to_fp8_bits}[dtype]
    bits = encode(scaled) if zero_point is None else _to_int8(scaled, each(zero_point))
    bits = jnp.where(each(jnp.isinf(multiplier)), 0, bits)
    return lax.bitcast_convert_type(bits, dtype), *computed, total


def _dequantize(options: Any, values: Array, scale: Array, zero_point: Array = None) -> Results:
    group = options.group_rows, options.group_columns
    if zero_point is None:
        steps = values.astype(_F32)
    else:  # the difference may pass an int32, but its magnitude fits 32 bits
        codes, zero = values.astype("int32"), spread(zero_point, values.shape, group)
        distance = jnp.maximum(codes, zero) - jnp.minimum(codes, zero)
        steps = lax.bitcast_convert_type(distance, "uint32").astype(_F32)
        steps = jnp.where(codes < zero, -steps, steps)
    return ((steps * spread(scale, values.shape, group)).astype(options.dtype),)


def _tiles(options: Any, labels: axes.Labels, scale: Spec) -> dict[str | None, int]:
    group = options.group_columns, options.group_rows
    sides = zip(labels[::-1], scale.shape[::-1], group, strict=False)
    return {label: tile for label, count, tile in sides if count != 1}


def _quantize_axes(call: Call, inputs: axes.Specs, results: list[Spec]) -> axes.LogicalAxes:
    labels = axes.numbered(len(results[0].shape))
    # Rows stay whole for a norm, which must sum in one device's order, and for gate and up that
    # lie side by side, which would land on different devices.
    if "weight" in inputs or (call.options.producer == "silu_mul" and "second" not in inputs):
        labels = (*labels[:-1], None)
    by_role = {Role.DATA: labels, Role.DATA_SCALE: labels, Role.PARAMETER: (None,)}
    own = axes.label_by_role(call.operation, inputs, by_role)
    own["x"] = (*labels[:-2], *labels[:-3:-1]) if call.options.transposed else labels
    tiles = _tiles(call.options, labels, inputs.get("scale") or results[1])
    return axes.LogicalAxes(
        own, [axes.broadcast_labels(labels, result) for result in results], tiles
    )


def _dequantize_axes(call: Call, inputs: axes.Specs, results: list[Spec]) -> axes.LogicalAxes:
    labels = axes.numbered(len(results[0].shape))
    own = axes.label_by_role(call.operation, inputs, {Role.DATA: labels, Role.DATA_SCALE: labels})
    return axes.LogicalAxes(own, [labels], _tiles(call.options, labels, inputs["scale"]))


def _batch(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    """Each example becomes one or more matrices of a stack, with scales of their own."""
    by_row = op.operation.having(*OF_DATA)
    if any(name not in by_row for name in mapped):
        return loop(op, mapped, shared)
    inputs = with_batch_axis(mapped, {name: a for name, a in shared.items() if name in by_row})
    if op.operation is QUANTIZE:
        op = op.with_options(stack_axes=op.options.stack_axes + 1)
    single_rows = inputs[op.operation.having(Role.DATA)[0]].ndim == 2
    if single_rows:
        inputs = {name: array[:, None] for name, array in inputs.items()}
    results = op(**shared | inputs)
    return tuple(r[:, 0] if single_rows and r is not None else r for r in results)


def quantize_shard(op: Runner, inputs: Inputs, over: axes.MeshAxes) -> Results:
    """The devices agree on each group's range, and each then encodes its own part."""
    values, total = _produce(op.options, *map(inputs.get, ("x", "second", "weight")))
    low, high = _measure(op.options, values, over)
    plain = op.with_options(producer="plain", transposed=False)
    limit = inputs.get("amax_limit")
    return *plain(x=values, amax_limit=limit, low=low, high=high)[:3], total


RULES[QUANTIZE] = Rules(_quantize_axes, _batch, quantize, reduce=quantize_shard)
RULES[DEQUANTIZE] = Rules(_dequantize_axes, _batch, _dequantize)
