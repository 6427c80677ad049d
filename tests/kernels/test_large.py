"""Arrays past 32-bit indices and the sides of a grid.

Their rows repeat, so that they are made and checked on the device. The period is prime: an index
that wraps at a power of two lands on a different row.
"""

import numpy as np
import pytest

import jaxquant as jq

from support import data, experts, oracle
from support.checks import assert_product, assert_same_bits, check_producer, check_quantize

pytestmark = [pytest.mark.large, pytest.mark.only("cuda")]

PERIOD = 127


def rows_past_2_to_the_31(columns):
    return 2**31 // columns + 1000


def assert_repeats(on, got, expected):
    assert on.repeats_rows(got.values, expected.values)
    assert on.repeats_rows(got.scale, expected.scale)


@pytest.mark.parametrize(
    ("rows", "columns", "rules"),
    [
        (1_024_000, 1152, ["int8_row", "fp8_group128"]),
        (rows_past_2_to_the_31(4104), 4104, ["fp8_row", "int8_static", "fp8_tensor"]),
        (2**21, 17, ["int8_row_zero_point", "fp8_row", "fp8_static"]),
    ],
    ids=["1024000x1152", "past_2_to_the_31", "short_rows"],
)
def test_quantize(on, rows, columns, rules):
    pattern = data.floats((PERIOD, columns))
    x = on.repeat_rows(pattern, rows)
    for mode in (data.RULES[rule] for rule in rules):
        assert_repeats(on, jq.quantize(x, **mode), oracle.quantize(pattern, **mode))


@pytest.mark.only("torch")
def test_odd_rows_blocks_and_dequantize_past_2_to_the_31(on):
    pattern = data.floats((3 * 128, 1027))
    x = on.repeat_rows(pattern, rows_past_2_to_the_31(1027) // 128 * 128)
    for mode in (data.RULES["int8_row"], {"dtype": "fp8", "group": (128, 128)}):
        q, expected = jq.quantize(x, **mode), oracle.quantize(pattern, **mode)
        assert_repeats(on, q, expected)
    del x
    assert on.repeats_rows(jq.dequantize(q, "bfloat16"), oracle.dequantize(expected, "bfloat16"))


@pytest.mark.only("torch")
def test_transposing_a_weight_past_2_to_the_31(on):
    pattern = data.floats((PERIOD, 4104))
    kernel = on.repeat_rows(pattern, rows_past_2_to_the_31(4104))
    q, expected = (
        jq.quantize_weight(kernel, "int8", contract_axes=0),
        oracle.quantize(pattern.T, "int8"),
    )
    assert_same_bits(on.get(q.scale), expected.scale)
    assert on.repeats_rows(q.values.T, expected.values.T)


def test_one_row_of_2_to_the_24(on):
    x = data.floats((1, 2**24))
    x[0, -1] = -100
    check_quantize(on, x, [data.RULES["int8_row"], data.RULES["fp8_group128"]])


@pytest.mark.only("torch")
def test_rms_norm_of_one_row_of_2_to_the_24(on):
    x = np.sign(data.summable((1, 2**24)))  # so that the squares still add up exactly
    inputs = {"x": x, "weight": np.resize(data.floats((PERIOD,)), 2**24)}
    check_producer(on, "rms_norm_quantize", inputs, [data.RULES["int8_row"]])


def repeated(on, q, rows):
    return jq.Quantized(on.repeat_rows(q.values, rows), on.repeat_rows(q.scale, rows))


@pytest.mark.parametrize(
    ("maths", "n", "k"),
    [("int8", 4104, 32), ("fp8", 4099, 32), ("int8", 8, 4112)],
    ids=["output", "odd_output", "operand"],
)
def test_product_past_2_to_the_31(on, maths, n, k):
    a, b = data.operands(maths, PERIOD, n, k)
    out = jq.scaled_matmul(repeated(on, a, rows_past_2_to_the_31(max(n, k))), on.put(b))
    first = on.get(out[:PERIOD])
    assert_product(first, oracle.scaled_matmul(a, b), "bfloat16")
    assert on.repeats_rows(out, first)


@pytest.mark.only("torch")
@pytest.mark.parametrize("m", [2, 200])
def test_stack_past_2_to_the_31(on, m):
    a, pattern = data.operands("int8_zero_point", m, PERIOD, 4096)
    rows = repeated(on, pattern, 2100 * 256)
    stack = jq.Quantized(rows.values.view(2100, 256, 4096), rows.scale.view(2100, 256, 1))
    last = data.layer_of(pattern, np.arange(2099 * 256, 2100 * 256) % PERIOD)
    got = on.call(jq.scaled_matmul, a, stack, index=2099)
    assert_product(got, oracle.scaled_matmul(a, last), "bfloat16")


def test_the_last_expert_of_a_stack_past_2_to_the_31(on):
    count, d, h = 2**31 // (1024 * 1024) + 3, 1024, 1024
    pattern = data.operand((PERIOD, d), "int8").values
    codes = on.repeat_rows(pattern, count * h).reshape(count, h, d)
    w = jq.Quantized(codes, 2.0**-12)
    last = pattern[np.arange((count - 1) * h, count * h) % PERIOD][None]
    own = oracle.Codes(last, np.full((1, 1, 1), 2.0**-12, np.float32), None, jq.PER_TENSOR)

    x, sizes = data.floats((5, d)), np.bincount([count - 1] * 5).astype(np.int32)
    got = on.call(jq.ragged_linear, x, w, sizes)
    assert_product(got, experts.ragged_linear(x, own, [5]), "bfloat16")
    ids, weights = np.zeros((5, 1), np.int32), np.ones((5, 1), np.float32)
    got = on.call(jq.moe, x, (w, w), w, ids + count - 1, weights)
    experts.assert_moe(got, experts.moe(x, (own, own), own, ids, weights), "int8")
