"""`linear`: quantisation and the product in one call."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_product, assert_same_bits, case, relative_error

ACTIVATION_GROUP = {"int8": jq.PER_ROW, "fp8": jq.PER_ROW, "fp8-block": (1, 128)}
SHAPES = [(1, 264, 4096), (16, 971, 496), (33, 131, 491), (64, 256, 1024), (300, 264, 576)]


def layer(scheme, n, k):
    return oracle.quantize_weight(data.floats((n, k), seed=1), scheme)


def assert_is_layer(got, a, w, bias=None):
    """`got` is float32. Only int8 sums are exact."""
    expected = oracle.scaled_matmul(a, w, bias)
    if a.values.dtype == np.int8:
        assert_product(got, expected, "float32")
    else:
        assert got.shape == expected.exact.shape
        assert relative_error(got, expected.exact) < 1e-3


@pytest.mark.parametrize("scheme", data.SCHEMES)
@pytest.mark.parametrize("shape", [*SHAPES, (3, 24, 20000), (5, 9, 1)], ids=str)
def test_linear_is_quantize_then_scaled_matmul(on, shape, scheme):
    m, n, k = shape
    w, bias = layer(scheme, n, k), data.floats((n,))
    mode = {"dtype": scheme.removesuffix("-block"), "group": ACTIVATION_GROUP[scheme]}

    def run(x, w, bias):
        apart = jq.scaled_matmul(jq.quantize(x, **mode), w, bias, out_dtype="float32")
        return jq.linear(x, w, bias, out_dtype="float32"), apart

    for dtype in data.FLOATS:
        x = data.floats((m, k), dtype)
        with case(dtype):
            together, apart = on.call(on.jit(run), x, w, bias)
            assert_is_layer(together, oracle.quantize(x, **mode), w, bias)
            assert_same_bits(together, apart)


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_a_quantised_kernel_stays_close_to_the_float_layer(on, scheme):
    x, kernel = data.floats((2, 16, 512)), data.floats((512, 264), seed=1)
    w = jq.quantize_weight(on.put(kernel), scheme, contract_axes=0)
    got = on.get(on.jit(jq.linear)(on.put(x), w))
    assert (got.shape, got.dtype) == ((2, 16, 264), x.dtype)
    # Rounding to 3 bits of mantissa costs each operand 2.7 %, and int8 about a third of that.
    limit = 0.02 if scheme == "int8" else 0.04
    assert relative_error(got, x.astype(np.float64) @ kernel.astype(np.float64)) < limit


@pytest.mark.parametrize("scheme", data.SCHEMES)
@pytest.mark.parametrize("m", [2, 200])
def test_a_chain_of_layers_waits_for_each_result(on, m, scheme):
    """A kernel that starts before the last has ended must not read, or overwrite, too early."""
    w = oracle.quantize_weight(data.floats((512, 512), "float32") / 45, scheme)
    x = expected = data.floats((m, 512))
    for _ in range(8):
        expected = on.call(jq.linear, expected, w)

    def chain(x, w):
        for _ in range(8):
            x = jq.linear(x, w)
        return x

    assert_same_bits(on.call(on.jit(chain), x, w), expected)


@pytest.mark.parametrize("dtype", data.FLOATS)
def test_result_has_the_dtype_of_x(on, dtype):
    x, w = data.floats((40,), dtype), layer("int8", 24, 40)
    expected = oracle.scaled_matmul(oracle.quantize(x, "int8"), w)
    assert_product(on.call(jq.linear, x, w), expected, dtype)


def test_quantized_x_is_used_as_it_is_and_gives_bfloat16(on):
    a, w = data.operands("int8_zero_point", 5, 24, 40)
    assert_product(on.call(jq.linear, a, w), oracle.scaled_matmul(a, w), "bfloat16")


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("int8", {"symmetric": False}),
        ("int8", {"scale": 0.05}),
        ("int8", {"scale": 0.05, "zero_point": 9}),
        ("int8", {"group": jq.PER_TENSOR, "symmetric": False}),
        ("fp8", {"group": jq.PER_TENSOR}),
        ("fp8", {"amax_limit": 2.0}),
        ("fp8", {"group": None}),
        ("fp8-block", {"amax_limit": 2.0}),
        ("fp8-block", {"scale": 0.05}),
        ("fp8-block", {"power_of_two": True}),
        ("fp8", {"power_of_two": True}),
    ],
    ids=str,
)
def test_options_of_quantize(on, scheme, options):
    x, w = data.floats((2, 9, 272)), layer(scheme, 136, 272)
    group = {"group": (1, 128)} if scheme == "fp8-block" else {}
    a = oracle.quantize(x, scheme.removesuffix("-block"), **group | options)
    assert_is_layer(on.call(jq.linear, x, w, out_dtype="float32", **options), a, w)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block"])
def test_fast_accum(on, scheme):
    x, w = data.floats((130, 256)), layer(scheme, 136, 256)
    a = jq.quantize(on.put(x), "fp8", group=ACTIVATION_GROUP[scheme])
    expected = on.get(jq.scaled_matmul(a, on.put(w), fast_accum=True))
    assert_same_bits(on.call(jq.linear, x, w, fast_accum=True), expected)


@pytest.mark.parametrize("scheme", data.SCHEMES)
@pytest.mark.parametrize("shape", [(0, 8, 16), (4, 0, 16), (4, 8, 0)], ids=str)
def test_empty_operands_give_nothing_or_the_bias(on, shape, scheme):
    m, n, k = shape
    bias = data.floats((n,))
    got = on.call(jq.linear, data.floats((m, k)), layer(scheme, n, k), bias)
    assert_same_bits(got, np.broadcast_to(bias, (m, n)))


@pytest.mark.parametrize("w_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("out_dtype", [None, "float32"])
def test_float_weight_gives_a_float_product(on, out_dtype, w_dtype):
    x, w = data.summable((2, 3, 40)), data.summable((2, 24, 40), w_dtype)
    bias = data.summable((24,))
    exact = x.astype(np.float64) @ w[1].astype(np.float64).T + bias.astype(np.float64)
    expected = exact.astype(out_dtype or "bfloat16")
    assert np.array_equal(on.call(jq.linear, x, w[1], bias, out_dtype=out_dtype), expected)
    stack = jq.pack(on.put(w))
    got = on.call(jq.linear, x, stack, bias, out_dtype=out_dtype, index=np.array(7, np.int32))
    assert got.dtype == expected.dtype
    assert np.array_equal(got, expected)


def test_quantisation_options_at_their_defaults_go_with_a_float_weight(on):
    x, w = np.ones((2, 3), np.float32), np.ones((4, 3), np.float32)
    assert (on.call(jq.linear, x, w, scale=None, symmetric=True) == 3).all()
