"""The rules of docs/numerics.md in NumPy. Functions take the arguments of their namesakes."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

F32 = np.float32
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
NAN_SCALE = np.uint32(0x7FC00000).view(F32)
NAN_CODE = 0x7F

quiet = np.errstate(all="ignore")


class Codes(NamedTuple):
    """What a `Quantized` holds."""

    values: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray | None = None
    group: tuple[int, int] | None = None


def _reduce_axis(ufunc, x, axis, tile):
    if tile == -1:
        if x.shape[axis] == 0:
            return np.add.reduce(x, axis, keepdims=True)
        return ufunc.reduce(x, axis, keepdims=True)
    if tile == 1 or x.shape[axis] == 0:
        return x
    return ufunc.reduceat(x, np.arange(0, x.shape[axis], tile), axis)


def reduce_groups(ufunc, x, group):
    """One value for each group of `x`, in the shape of a dynamic scale. An empty group gives 0."""
    x = _reduce_axis(ufunc, x, -1, group[1])
    if x.ndim > 1:
        x = _reduce_axis(ufunc, x, -2, group[0])
    if group[0] == -1:
        for axis in range(x.ndim - 2):
            x = _reduce_axis(ufunc, x, axis, -1)
    return x


def spread(per_group, shape, group):
    """Makes one value for each group broadcast against the elements."""
    for axis in (-1, -2)[: len(shape)]:
        if per_group.shape[axis] != 1 and group[axis] != -1:
            per_group = per_group.take(np.arange(shape[axis]) // group[axis], axis)
    return per_group


def _scale_and_zero_point(low, high):
    def solve(low, high):
        scale = (high - low) / F32(255)
        return scale, np.rint(F32(-128) - low / scale)

    widen = (low == high) | (np.abs(solve(low, high)[1]) > 2**24)
    scale, zero_point = solve(
        np.where(widen & (low >= 0), F32(0), low), np.where(widen & (high <= 0), F32(0), high)
    )
    unusable = np.isinf(F32(1) / scale) | np.isnan(zero_point)
    return scale, np.where(unusable, 0, zero_point).astype(np.int32)


def _symmetric_scale(amax, dtype, group, amax_floor):
    if dtype == "int8":
        return amax / F32(127)
    if group == (-1, -1):
        return amax / F32(448)
    if group == (1, -1):
        return np.maximum(amax / F32(448), F32(1) / F32(448 * 512))
    return np.maximum(amax, F32(amax_floor)) / F32(448)


def _next_power_of_two(scale):
    rounded = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(F32)
    return np.where(scale > 0, np.maximum(rounded, F32(2.0**-126)), scale)


def _round(scaled, dtype, zero_point):
    if dtype == "int8":
        steps = np.rint(np.where(np.isnan(scaled), F32(0), scaled))
        if zero_point is not None:
            steps = steps.astype(np.float64) + zero_point
        return np.clip(steps, -128, 127).astype(np.int8)
    codes = np.clip(scaled, -448, 448).astype(FP8)
    codes.view(np.uint8)[np.isnan(scaled)] = NAN_CODE
    return codes


@quiet
def quantize(
    x,
    dtype,
    *,
    group=None,
    scale=None,
    zero_point=None,
    symmetric=True,
    amax_limit=None,
    power_of_two=False,
    amax_floor=1e-10,
    given_range=None,
):
    """A static `scale` is a number, or an array in its stored shape together with `group`."""
    x = x.astype(F32)
    if scale is not None:
        group = group or (-1, -1)
        counts = reduce_groups(np.maximum, x, group).shape[-2:]
        shape = np.shape(scale) or (1,) * (x.ndim - 2) + counts
        scale = np.full(shape, scale, F32)
        zero_point = None if zero_point is None else np.full(shape, zero_point, np.int32)
        multiplier = F32(1) / scale
        divides = dtype == "int8" and zero_point is None
    else:
        group = group or (1, -1)
        low, high = given_range or (reduce_groups(f, x, group) for f in (np.minimum, np.maximum))
        if symmetric:
            limit = F32(math.inf if amax_limit is None else np.reshape(amax_limit, ()))
            amax = np.maximum(np.abs(low), np.abs(high))
            amax = np.minimum(amax, limit if limit > 0 else NAN_SCALE)
            scale = _symmetric_scale(amax, dtype, group, amax_floor)
            scale = _next_power_of_two(scale) if power_of_two else scale
        else:
            scale, zero_point = _scale_and_zero_point(low, high)
        scale = np.where(np.isnan(scale), NAN_SCALE, scale)
        multiplier = F32(127) / amax if dtype == "int8" and symmetric else F32(1) / scale
        divides = dtype == "fp8" and group == (1, -1)

    def each(per_group):
        return None if per_group is None else spread(per_group, x.shape, group)

    codes = _round(x / each(scale) if divides else x * each(multiplier), dtype, each(zero_point))
    if np.isinf(multiplier).any():
        codes.view(np.uint8)[np.broadcast_to(each(np.isinf(multiplier)), x.shape)] = 0
    return Codes(codes, scale, zero_point, (1, group[1]) if x.ndim == 1 else group)


@quiet
def dequantize(q, dtype="float32"):
    values = q.values.astype(F32)
    if q.zero_point is not None:
        zero_point = spread(q.zero_point, values.shape, q.group)
        values = (q.values.astype(np.int64) - zero_point).astype(F32)
    return (values * spread(q.scale, values.shape, q.group)).astype(dtype)


def quantize_weight(matrix, scheme):
    """`matrix` is [N, K]."""
    group = (128, 128) if scheme == "fp8-block" else (1, -1)
    return quantize(matrix, scheme.removesuffix("-block"), group=group)


def _times(a, b):
    return (a.astype(F32) * b.astype(F32)).astype(a.dtype)


@quiet
def activate(gate, activation):
    wide = gate.astype(np.float64)
    if activation == "silu":
        return (gate.astype(F32) / (F32(1) + np.exp(-wide).astype(F32))).astype(gate.dtype)
    # (1 + tanh(z)) / 2 is 1 / (1 + exp(-2z)), which does not cancel.
    z = np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)
    return (wide / (1 + np.exp(-2 * z))).astype(F32).astype(gate.dtype)


@quiet
def gated(x, up=None, activation="silu"):
    gate, up = np.split(x, 2, axis=-1) if up is None else (x, up)
    return _times(activate(gate, activation), up)


def silu_mul(x, up=None):
    return gated(x, up)


@quiet
def rms_norm(x, weight, eps=1e-6):
    wide = x.astype(F32)
    squares = (wide * wide).sum(-1, np.float64, keepdims=True).astype(F32)
    return _times(_times(x, F32(1) / np.sqrt(squares / F32(x.shape[-1]) + F32(eps))), weight)


@quiet
def add(x, residual):
    return (x.astype(F32) + residual.astype(F32)).astype(x.dtype)


class Product(NamedTuple):
    """A product in float64, and how far float32 arithmetic in any order may stray from it."""

    exact: np.ndarray
    slack: np.ndarray


@quiet
def scaled_matmul(a, b, bias=None):
    """Sums of codes stay under 2**53, so float64 holds them exactly."""
    k = a.values.shape[-1]
    a_values, b_values = a.values.astype(np.float64), b.values.astype(np.float64)
    if a.zero_point is not None:
        a_values -= spread(a.zero_point, a_values.shape, a.group)
    a_scale, b_scale = (
        spread(q.scale.astype(np.float64), (*q.values.shape[:-1], 0), (q.group[0], -1))
        for q in (a, b)
    )
    blocks = a_scale.shape[-1]
    step = 128 if blocks > 1 else k

    exact = np.zeros((*a_values.shape[:-1], len(b_values)))
    if bias is not None:
        exact += bias.astype(np.float64)
    magnitude = np.abs(exact)
    for block in range(blocks):
        depth = slice(block * step, (block + 1) * step)
        term = a_values[..., depth] @ b_values[:, depth].T
        term *= a_scale[..., block, None]
        term *= b_scale[:, block]
        exact += term
        magnitude += np.abs(term)
    # One rounding each for the conversion, two scales and the bias, and one for each block's sum.
    return Product(exact, (4 + blocks) * 2.0**-24 * magnitude)
