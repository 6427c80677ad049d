"""Seeded inputs, and the lists that several tests run through."""

import math

import numpy as np

from support import oracle
from support.oracle import F32, FP8, Codes

FLOATS = ("float32", "float16", "bfloat16")
SCHEMES = ("int8", "fp8", "fp8-block")

# Keywords of `quantize`, one set for each rule.
RULES = {
    "int8_static": {"dtype": "int8", "scale": 0.06},
    "int8_static_zero_point": {"dtype": "int8", "scale": 0.06, "zero_point": -7},
    "int8_row": {"dtype": "int8"},
    "int8_row_zero_point": {"dtype": "int8", "symmetric": False},
    "fp8_static": {"dtype": "fp8", "scale": 0.06},
    "fp8_tensor": {"dtype": "fp8", "group": (-1, -1)},
    "fp8_row": {"dtype": "fp8"},
    "fp8_group128": {"dtype": "fp8", "group": (1, 128)},
}


def dynamic_modes(group):
    return [
        {"dtype": "int8", "group": group},
        {"dtype": "int8", "group": group, "symmetric": False},
        {"dtype": "fp8", "group": group},
    ]


def static_modes(shape, group):
    """Each group has a scale and a zero point of its own. Some scales are negative."""
    rng = np.random.default_rng(1)
    counts = oracle.reduce_groups(np.maximum, np.zeros(shape, F32), group).shape
    scale = (rng.uniform(0.01, 0.2, counts) * rng.choice([1, 1, -1], counts)).astype(F32)
    zero_point = rng.integers(-100, 100, counts, np.int32)
    return [
        {"dtype": "int8", "group": group, "scale": scale},
        {"dtype": "int8", "group": group, "scale": scale, "zero_point": zero_point},
        {"dtype": "fp8", "group": group, "scale": scale},
    ]


def all_modes(shape, group):
    return dynamic_modes(group) + static_modes(shape, group)


def floats(shape, dtype="bfloat16", seed=0):
    """Rows and columns differ in size, so that a misplaced scale shows."""
    rng = np.random.default_rng([seed, *shape])
    x = rng.standard_normal(shape, F32)
    x *= rng.uniform(0.2, 3, (*shape[:-1], 1)).astype(F32)
    x *= rng.uniform(0.5, 2, shape[-1]).astype(F32)
    return x.astype(dtype)


def summable(shape, dtype="bfloat16", seed=0):
    """Rows of up to 2**18 whose squares add up exactly in any order, and so do sums of two."""
    steps = np.random.default_rng([seed, *shape]).integers(-4, 5, shape)
    rows = np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
    return (steps * 2.0 ** (rows % 5 - 3)).astype(F32).astype(dtype)


def every_value(dtype):
    """All 65,536 values of a 16-bit dtype."""
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def producer_inputs(producer, shape, dtype="bfloat16"):
    """Array arguments with which `jaxquant.<producer>` gives exactly known codes of `shape`."""
    weight = floats(shape[-1:], dtype, seed=2)
    if producer == "quantize":
        return {"x": floats(shape, dtype)}
    if producer == "silu_mul_quantize":
        x = floats((*shape[:-1], 2 * shape[-1]), dtype)
        if dtype == "float32":  # where exp may be two ulps off: 1 + exp(-g) is 1 for these gates
            x[..., : shape[-1]] = np.abs(x[..., : shape[-1]]) + 20
            x[..., shape[-1] :] /= 20
        return {"x": x}
    if producer == "rms_norm_quantize":
        return {"x": summable(shape, dtype), "weight": weight}
    return {"x": summable(shape, dtype), "residual": summable(shape, dtype, 1), "weight": weight}


PRODUCERS = ("quantize", "silu_mul_quantize", "rms_norm_quantize", "add_rms_norm_quantize")
FUSED = PRODUCERS[1:]

# The kinds of product. "fp8_fast" is fp8 with fast_accum.
MATHS = ("int8", "int8_zero_point", "fp8", "fp8_fast", "fp8_block")

_SMALL_FP8 = np.arange(-3, 4).astype(F32).astype(FP8)


def operand(shape, dtype, group=(1, -1), *, zero_point=False, seed=0):
    """Random codes. fp8 ones are small integers, which even a narrow accumulator sums exactly."""
    rng = np.random.default_rng([seed, *shape])
    if dtype == "int8":
        values, size = rng.integers(-128, 128, shape, np.int8), 2e-3
    else:
        values, size = _SMALL_FP8[rng.integers(0, len(_SMALL_FP8), shape, np.int8)], 0.1
    sides = zip(shape[-2:], group[-len(shape) :], strict=True)
    counts = shape[:-2] + tuple(1 if tile == -1 else -(-side // tile) for side, tile in sides)
    scale = rng.uniform(size / 2, size * 2, counts).astype(F32)
    zero_points = rng.integers(-128, 128, counts, np.int32) if zero_point else None
    return Codes(values, scale, zero_points, group)


def operands(maths, m, n, k, stack=()):
    """`a` and `b` for one of `MATHS`, with scales per row or per block."""
    dtype = maths.split("_")[0]
    a_group, b_group = ((1, 128), (128, 128)) if maths == "fp8_block" else ((1, -1), (1, -1))
    a = operand((m, k), dtype, a_group, zero_point=maths == "int8_zero_point")
    return a, operand((*stack, n, k), dtype, b_group, seed=1)


def layer_of(stack, index):
    return stack._replace(values=stack.values[index], scale=stack.scale[index])
