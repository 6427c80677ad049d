"""Zeros, NaNs, infinities, ties and the ends of float32's range."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import (
    assert_same_bits,
    assert_same_codes,
    case,
    check_producer,
    check_quantize,
    producer_checker,
)
from support.oracle import F32, FP8

GROUPS = [(-1, -1), (1, -1), (-1, 1), (1, 128), (1, 24), (4, 256), (128, 128)]
SHAPES = [(133, 264), (5, 1027), (3, 16400)]


def test_fp8_row_of_zeros_gives_no_nan(on):
    q = on.call(jq.quantize, F32([[0, 0], [1, 2]]), "fp8")
    assert q.values.astype(F32).tolist() == [[0, 0], [224, 448]]
    assert_same_bits(q.scale, F32([[1], [2]]) / F32([[448 * 512], [448]]))


def test_fp8_saturates(on):
    q = on.call(jq.quantize, F32([465, -1000, np.inf]), "fp8", scale=1)
    assert q.values.astype(F32).tolist() == [448, -448, 448]


def test_fp8_row_floor_flattens_tiny_rows(on):
    q = on.call(jq.quantize, F32([[1e-9, -1e-9]]), "fp8")
    assert q.values.astype(F32).tolist() == [[0, 0]]


def test_static_int8_gives_nan_the_code_for_zero(on):
    x = F32([np.nan, 0, np.inf, -np.inf])
    assert on.call(jq.quantize, x, "int8", scale=2).values.tolist() == [0, 0, 127, -128]
    shifted = on.call(jq.quantize, x, "int8", scale=2, zero_point=-7)
    assert shifted.values.tolist() == [-7, -7, 127, -128]


def test_constant_rows_with_a_zero_point_come_back(on):
    x = np.tile(F32([[3], [-3], [0], [0.1], [-1e-20], [7e30], [1234.567]]), (1, 40))
    check_quantize(on, x, [data.RULES["int8_row_zero_point"]])
    back = on.get(jq.dequantize(jq.quantize(on.put(x), "int8", symmetric=False)))
    assert (np.abs(back - x) <= 2 * np.spacing(np.abs(x))).all()


def test_range_is_widened_where_the_zero_point_would_pass_2_to_the_24(on):
    spreads = 2.0 ** np.arange(-23, -10)[:, None] * np.linspace(0, 1, 16)
    x = np.vstack([1000 * (1 + spreads), -3 * (1 + spreads)]).astype(F32)
    assert np.abs(oracle.quantize(x, "int8", symmetric=False).zero_point).max() > 2**23
    check_quantize(on, x, [data.RULES["int8_row_zero_point"]])


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_special_values_stay_in_their_groups(on, group):
    for shape, dtype in zip(SHAPES, ("bfloat16", "float32", "float16"), strict=True):
        limited = [{"dtype": codes, "group": group, "amax_limit": 3.0} for codes in ("int8", "fp8")]
        check = producer_checker(on, "quantize", data.all_modes(shape, group) + limited)
        for value in (np.nan, -np.nan, np.inf, -np.inf):
            x = data.floats(shape, dtype)
            x[1, -2] = value
            with case(f"one {value}"):
                check({"x": x})
        for zero in (0.0, -0.0):
            x = data.floats(shape, dtype)
            x[:128, :256] = x[2] = x[:, 260] = zero
            with case(f"groups of {zero}"):
                check({"x": x})
        check({"x": np.full(shape, -0.0, dtype)})


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_nan_shows_in_its_own_row_of_a_layer(on, dtype):
    x, w = data.floats((6, 64)), data.operand((24, 64), dtype)
    clean = on.call(jq.linear, x, w)
    x[2, 9] = np.nan
    got = on.call(jq.linear, x, w)
    assert np.isnan(got[2].astype(F32)).all()
    assert_same_bits(np.delete(got, 2, 0), np.delete(clean, 2, 0))


@pytest.mark.parametrize("limit", [0.0, -1.0, np.nan])
@pytest.mark.parametrize("group", [(-1, -1), (1, -1), (128, 128)], ids=str)
def test_amax_limit_array_that_is_not_positive_gives_nan_scales(on, group, limit):
    x = data.floats((3, 136))
    for dtype in ("int8", "fp8"):
        mode = {"dtype": dtype, "group": group, "amax_limit": np.array(limit, F32)}
        got = on.call(jq.quantize, x, **mode)
        assert np.isnan(got.scale).all()
        assert_same_codes(got, oracle.quantize(x, **mode))


def test_tiny_and_huge_groups(on):
    """The multiplier overflows in the first row, while the inputs stay normal numbers."""
    steps = np.linspace(0.5, 1, 24) * (-1) ** np.arange(24)
    x = (steps * np.array([[1e-37], [1e-30], [1e-12], [1e-6], [1e30], [3.4e38]])).astype(F32)
    assert not on.call(jq.quantize, x[:1], "int8").values.any()
    check_quantize(on, x[1:], data.dynamic_modes(jq.PER_ROW) + data.dynamic_modes((1, 8)))
    check_quantize(on, x[:1], [data.RULES["fp8_row"], data.RULES["fp8_group128"]])


def near_ties(ties, scale):
    """For each scale, the inputs within two ulps of where the code changes."""
    with np.errstate(over="ignore"):
        centre = (ties * scale.astype(np.float64)).astype(F32)
    bits = centre.view(np.int32)[..., None] + np.arange(-2, 3, dtype=np.int32)
    x = bits.view(F32).reshape(len(scale), -1)
    subnormal = (bits.reshape(x.shape) & 0x7F800000) == 0
    return np.where(subnormal, F32(0), x)


def test_static_division_is_exact_over_the_whole_range(on):
    rng = np.random.default_rng(0)
    exponents = np.concatenate([np.arange(-126, 126), [-126, -125, 0, 124]])
    mantissas = np.concatenate([rng.uniform(1, 2, 252), [1, 2 - 2**-23, 2 - 2**-23, 2 - 2**-23]])
    scale = (np.ldexp(mantissas, exponents) * rng.choice([1, -1], 256)).astype(F32)[:, None]
    ends = np.tile(F32([np.inf, -np.inf, 3.4e38, -3.4e38, 2e-38, -2e-38, 0, -0.0]), (256, 1))
    x = np.hstack([near_ties(np.arange(-128, 128) + 0.5, scale), ends])
    modes = [
        {"dtype": "int8", "group": jq.PER_ROW, "scale": scale},
        {"dtype": "int8", "group": jq.PER_ROW, "scale": scale, "zero_point": 3},
        {"dtype": "fp8", "group": jq.PER_ROW, "scale": scale},
    ]
    check_quantize(on, x, modes)


@pytest.mark.parametrize("scale", [1.2e-38, 1e-30, 1e30, 8e37, 2e38, 3.4e38, np.inf])
def test_static_int8_divides_by_an_extreme_scale(on, scale):
    """Past 2**126 the scale's reciprocal is subnormal, though the quotients are not."""
    ties = near_ties(np.arange(-128, 128) + 0.5, F32([[min(scale, 3e38)]]))
    x = np.hstack([ties, F32([[np.inf, -np.inf, np.nan, 3.4e38, -3.4e38, 1, 0, -0.0]])])
    check_quantize(on, x, [{"dtype": "int8", "scale": sign * scale} for sign in (1, -1)])


def test_fp8_row_division_is_exact_over_the_whole_range(on):
    codes = np.arange(0x7F, dtype=np.uint8).view(FP8).astype(np.float64)
    ties = (codes[1:] + codes[:-1]) / 2
    amax = np.ldexp(np.random.default_rng(0).uniform(1, 2, 160), np.arange(-32, 128))
    amax = amax.astype(F32)[:, None]
    scale = oracle.quantize(amax, "fp8").scale
    x = np.clip(near_ties(np.concatenate([ties, -ties]), scale), -amax, amax)
    x = np.hstack([x, amax * F32([1, -1, 0, -0.0])])
    check_quantize(on, x, [data.RULES["fp8_row"], {"dtype": "fp8", "amax_limit": 1e-3}])


@pytest.mark.parametrize("scale", [0.0, -0.0, np.inf, np.nan])
def test_degenerate_static_scales(on, scale):
    x = np.tile(F32([1, -1, 0, -0.0, np.nan, np.inf, -np.inf, 1e30]), (2, 5))
    modes = [mode | {"scale": scale} for mode in data.RULES.values() if "scale" in mode]
    check_quantize(on, x, modes)


def test_static_zero_point_may_be_any_int32(on):
    zero_point = np.int32([[2**31 - 1], [-(2**31)], [2**24 + 1], [-(2**24) - 1], [10**6], [300]])
    offsets = np.concatenate([np.arange(-300, 300, 3), [1e10, -1e10, np.inf, -np.inf]])
    x = (offsets - zero_point).astype(F32)
    scales = {"scale": np.ones((6, 1), F32), "zero_point": zero_point}
    check_quantize(on, x, [{"dtype": "int8", "group": jq.PER_ROW, **scales}])


@pytest.mark.parametrize("shape", [(0, 16), (4, 0), (0, 0), (0,), (0, 3, 8), (2, 0, 8)], ids=str)
@pytest.mark.parametrize("producer", data.PRODUCERS)
def test_no_rows_or_no_columns(on, producer, shape):
    groups = ((-1, -1), (1, -1), (-1, 1), (1, 128), (128, 128))
    modes = [mode for group in groups for mode in data.dynamic_modes(group)]
    modes += [data.RULES["int8_static_zero_point"], data.RULES["fp8_static"]]
    check_producer(on, producer, data.producer_inputs(producer, shape), modes)


@pytest.mark.parametrize("shape", [(0, 16), (4, 0)], ids=str)
def test_dequantize_of_nothing(on, shape):
    assert_same_bits(on.call(jq.dequantize, data.operand(shape, "int8")), np.zeros(shape, F32))


def test_python_integers_past_float32_round_to_infinity(on):
    x = np.array([[1, -2]], F32)
    assert on.call(jq.quantize, x, "fp8", scale=-(10**400)).scale == -np.inf
    assert on.call(jq.quantize, x, "int8", amax_limit=10**400).scale == F32(2) / F32(127)
