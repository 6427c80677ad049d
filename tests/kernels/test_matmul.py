"""`scaled_matmul` against the oracle."""

import functools
import itertools

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_product, assert_same_bits, case, check_matmul, relative_error
from support.oracle import FP8, Codes

SCALE_GROUPS = (jq.PER_TENSOR, jq.PER_ROW)
# The groups of a and b, whether there is a bias, and the output dtype.
VARIANTS = list(itertools.product(SCALE_GROUPS, SCALE_GROUPS, (False, True), data.FLOATS[1:]))
SHAPES = list(itertools.product((1, 33, 64, 512), (256, 971, 20486), (128, 496, 1024)))
CHECKED_ROWS = 37


def unit_scaled(values, zero_point=None):
    zero_point = None if zero_point is None else np.int32([[zero_point]])
    return Codes(values, np.ones((1, 1), np.float32), zero_point, jq.PER_TENSOR)


@functools.lru_cache(maxsize=1)
def variant_case(dtype, m, n, k, variant):
    """The rows of `a` repeat, which spares the oracle."""
    a_group, b_group, has_bias, out_dtype = variant
    a = data.operand((min(m, CHECKED_ROWS), k), dtype, a_group)
    b = data.operand((n, k), dtype, b_group, seed=1)
    bias = data.floats((n,), out_dtype) if has_bias else None
    rows = np.arange(m) % CHECKED_ROWS
    scale = a.scale[rows] if a_group == jq.PER_ROW else a.scale
    whole = a._replace(values=a.values[rows], scale=scale)
    return (whole, b, bias), oracle.scaled_matmul(a, b, bias)


def check_variant(on, dtype, shape, variant):
    operands, expected = variant_case(dtype, *shape, variant)
    got = on.call(jq.scaled_matmul, *operands, out_dtype=variant[-1])
    with case(variant):
        assert_product(got[:CHECKED_ROWS], expected, variant[-1])
        assert_same_bits(got, got[np.arange(shape[0]) % CHECKED_ROWS], "repeated rows")


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(on, shape, dtype):
    """The variants take turns over the shapes."""
    turn = 5 * SHAPES.index(shape) + 7 * (dtype == "fp8")
    check_variant(on, dtype, shape, VARIANTS[turn % len(VARIANTS)])


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize("shape", [(1, 256, 128), (33, 971, 496), (512, 256, 1024)], ids=str)
def test_every_pairing_of_scales_bias_and_output(on, shape, dtype):
    for variant in VARIANTS:
        check_variant(on, dtype, shape, variant)


@pytest.mark.parametrize("maths", data.MATHS)
@pytest.mark.parametrize(
    "shape",
    [
        *((1, 1, 1), (3, 5, 7), (2, 1, 130), (17, 129, 15), (64, 1023, 491), (33, 971, 496)),
        *((5, 200, 576), (130, 200, 576), (257, 264, 272), (300, 131, 1), (8, 136, 8200)),
    ],
    ids=str,
)
def test_partial_tiles(on, shape, maths):
    check_matmul(on, maths, *shape, data.FLOATS)


@pytest.mark.parametrize("bias_dtype", data.FLOATS)
@pytest.mark.parametrize("out_dtype", data.FLOATS)
def test_any_bias_dtype_with_any_output(on, out_dtype, bias_dtype):
    a, b = data.operands("int8", 9, 70, 48)
    bias = data.floats((70,), bias_dtype)
    got = on.call(jq.scaled_matmul, a, b, bias, out_dtype=out_dtype)
    assert_product(got, oracle.scaled_matmul(a, b, bias), out_dtype)


@pytest.mark.parametrize("maths", data.MATHS)
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 5)], ids=str)
def test_leading_axes(on, leading, maths):
    a, b = data.operands(maths, 1, 40, 272)
    dtype, zero_point = maths.split("_")[0], a.zero_point is not None
    a = data.operand((*leading, 272), dtype, a.group, zero_point=zero_point)
    assert_product(on.call(jq.scaled_matmul, a, b), oracle.scaled_matmul(a, b), "bfloat16")


@pytest.mark.parametrize("scale_shape", [(1, 1, 1), (2, 1, 1), (1, 3, 1)], ids=str)
def test_scales_shared_over_some_axes(on, scale_shape):
    group = jq.PER_ROW if scale_shape[1] > 1 else jq.PER_TENSOR
    shared = data.operand(scale_shape, "int8", zero_point=True)
    a = shared._replace(values=data.operand((2, 3, 32), "int8").values, group=group)
    b = data.operand((24, 32), "int8")
    assert_product(on.call(jq.scaled_matmul, a, b), oracle.scaled_matmul(a, b), "bfloat16")


def test_groups_that_tile_alike_are_interchangeable(on):
    a, b = data.operands("fp8", 5, 24, 96)
    b = b._replace(scale=b.scale[:1], group=jq.PER_TENSOR)
    expected = oracle.scaled_matmul(a, b)
    for a_group, b_group in (((1, 96), (24, 96)), ((1, 128), (128, 128)), ((1, -1), (128, 128))):
        got = on.call(jq.scaled_matmul, a._replace(group=a_group), b._replace(group=b_group))
        assert_product(got, expected, "bfloat16")


@pytest.mark.parametrize("shape", [(1, 971, 4096), (33, 971, 496), (300, 264, 2048)], ids=str)
@pytest.mark.parametrize("zero_point", [None, -77])
def test_int8_equals_an_int64_product(on, shape, zero_point):
    a, b = (q.values for q in data.operands("int8", *shape))
    got = on.call(jq.scaled_matmul, unit_scaled(a, zero_point), unit_scaled(b), out_dtype="float32")
    exact = ((a.astype(np.float64) - (zero_point or 0)) @ b.astype(np.float64).T).astype(np.int64)
    assert np.array_equal(got, exact.astype(np.float32))


@pytest.mark.parametrize("m", [2, 130])
def test_int8_is_exact_at_the_largest_k(on, m):
    a, b = (unit_scaled(np.full((rows, 131_071), -128, np.int8)) for rows in (m, 8))
    got = on.call(jq.scaled_matmul, a, b, out_dtype="float32")
    assert_same_bits(got, np.full((m, 8), 128 * 128 * 131_071, np.float32))


@pytest.mark.parametrize("zero_point", [10**6, -(10**6), 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("m", [3, 200])
def test_zero_point_times_column_sum_passes_32_bits(on, m, zero_point):
    a = unit_scaled(data.operand((m, 1000), "int8").values, zero_point)
    b = unit_scaled(np.full((24, 1000), 100, np.int8))
    got = on.call(jq.scaled_matmul, a, b, out_dtype="float32")
    assert_same_bits(got, oracle.scaled_matmul(a, b).exact.astype(np.float32))


@pytest.mark.parametrize("m", [3, 200])
def test_zero_point_is_subtracted_in_integers(on, m):
    """Both terms pass 2**24 and nearly cancel, so float32 would lose the difference."""
    a, b = np.full((m, 4099), 127, np.int8), np.full((24, 4099), 127, np.int8)
    a[:, 0] = 126
    got = on.call(jq.scaled_matmul, unit_scaled(a, 127), unit_scaled(b), out_dtype="float32")
    assert_same_bits(got, np.full((m, 24), -127, np.float32))


def test_an_int8_row_does_not_depend_on_its_batch(on):
    a, b = data.operands("int8_zero_point", 600, 264, 1024)
    bias = data.floats((264,), "float32")
    whole = on.call(jq.scaled_matmul, a, b, bias, out_dtype="float32")
    for m in (1, 9, 33, 64, 130):
        part = Codes(*(array[:m] for array in a[:3]), a.group)
        with case(m):
            assert_same_bits(
                on.call(jq.scaled_matmul, part, b, bias, out_dtype="float32"), whole[:m]
            )


@pytest.mark.parametrize("m", [1, 64, 300])
def test_fp8_keeps_small_terms_beside_a_large_one(on, m):
    row = np.float32([256] + [1] * 4095).astype(FP8)
    a, b = (unit_scaled(np.tile(row, (rows, 1))) for rows in (m, 16))
    got = on.call(jq.scaled_matmul, a, b, out_dtype="float32")
    np.testing.assert_allclose(got, np.full((m, 16), 69_631), rtol=2e-3)


@functools.lru_cache(maxsize=1)
def realistic_fp8(m, k, block_scaled, positive):
    x, w = data.floats((m, k), "float32"), data.floats((136, k), "float32", seed=1)
    x, w = (np.abs(x), np.abs(w)) if positive else (x, w)
    a = oracle.quantize(x, "fp8", group=(1, 128) if block_scaled else jq.PER_ROW)
    b = oracle.quantize_weight(w, "fp8-block" if block_scaled else "fp8")
    return a, b, oracle.scaled_matmul(a, b).exact


@pytest.mark.parametrize("block_scaled", [False, True], ids=["rows", "blocks"])
@pytest.mark.parametrize(("k", "positive"), [(1024, False), (16384, True)])
@pytest.mark.parametrize("m", [4, 260])
def test_fp8_is_within_a_thousandth(on, m, k, positive, block_scaled):
    a, b, exact = realistic_fp8(m, k, block_scaled, positive)
    assert relative_error(on.call(jq.scaled_matmul, a, b, out_dtype="float32"), exact) < 1e-3


@pytest.mark.parametrize("maths", ["int8", "fp8", "fp8_fast", "fp8_block"])
@pytest.mark.parametrize("shape", [(4, 136, 8192), (130, 264, 2048)], ids=str)
def test_repeated_calls_give_the_same_bits(on, shape, maths):
    m, n, k = shape
    scheme = "fp8-block" if maths == "fp8_block" else maths.split("_")[0]
    b = jq.quantize_weight(on.put(data.floats((n, k), seed=1)), scheme, contract_axes=1)
    a = jq.quantize(on.put(data.floats((m, k))), b.dtype, group=(1, b.group[1]))
    options = {"out_dtype": "float32", "fast_accum": maths == "fp8_fast"}
    first, *others = on.get([jq.scaled_matmul(a, b, **options) for _ in range(6)])
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("m", [5, 200])
def test_nan_reaches_its_own_row_and_column_only(on, m):
    a, b = data.operands("fp8", m, 40, 144)
    a.values[1, 143], b.values[7, 0], a.scale[3] = np.nan, np.nan, np.nan
    expected = np.zeros((m, 40), bool)
    expected[[1, 3]] = expected[:, 7] = True
    assert np.array_equal(np.isnan(on.call(jq.scaled_matmul, a, b, out_dtype="float32")), expected)


def test_float16_output_overflows_to_infinity(on):
    a, b = (unit_scaled(np.int8(rows).repeat(16, 1)) for rows in ([[127]], [[127], [-127], [1]]))
    got = on.call(jq.scaled_matmul, a, b, out_dtype="float16")
    assert got.tolist() == [[np.inf, -np.inf, 2032]]


@pytest.mark.parametrize("maths", data.MATHS)
@pytest.mark.parametrize("shape", [(0, 8, 16), (4, 0, 16), (4, 8, 0), (200, 264, 0)], ids=str)
def test_empty_operands_give_nothing_or_the_bias(on, shape, maths):
    a, b = data.operands(maths, *shape)
    bias = data.floats(shape[1:2])
    assert_same_bits(on.call(jq.scaled_matmul, a, b, bias), np.broadcast_to(bias, shape[:2]))
    assert_same_bits(on.call(jq.scaled_matmul, a, b), np.zeros(shape[:2], "bfloat16"))
