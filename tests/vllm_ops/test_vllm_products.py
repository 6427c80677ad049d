"""The products of `jaxquant.vllm_ops`, whose weights are [K, N]."""

import itertools

import numpy as np
import pytest

import jaxquant as jq
from jaxquant import vllm_ops as ops

from support import data, oracle
from support.checks import assert_product, assert_same_bits, case
from support.oracle import F32

GROUPS = (jq.PER_TENSOR, jq.PER_ROW)
ORDERS = ("row_major", "column_major", "packed")


def weight_in(on, order, b):
    if order == "packed":
        return jq.pack(on.put(b))
    return on.put(np.ascontiguousarray(b.values.T)) if order == "row_major" else on.put(b.values).T


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize("shape", [(1, 256, 128), (33, 971, 496), (64, 131, 131)], ids=str)
def test_every_pairing_of_scales(on, shape, dtype, order):
    m, n, k = shape
    for a_group, b_group in itertools.product(GROUPS, repeat=2):
        a, b = data.operand((m, k), dtype, a_group), data.operand((n, k), dtype, b_group, seed=1)
        weight, bias = weight_in(on, order, b), data.floats((n,), "float16")
        with case((a_group, b_group)):
            got = on.call(ops.triton_scaled_mm, a.values, weight, a.scale, b.scale, "bfloat16")
            assert_product(got, oracle.scaled_matmul(a, b), "bfloat16")
            out_dtype = on.dtype("float16")
            got = on.call(
                ops.cutlass_scaled_mm, a.values, weight, a.scale, b.scale.T, out_dtype, bias
            )
            assert_product(got, oracle.scaled_matmul(a, b, bias), "float16")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "shape", [(5, 256, 256), (33, 200, 576), (4, 256, 128), (1, 3, 384)], ids=str
)
def test_block_scales_are_transposed(on, shape, order):
    a, b = data.operands("fp8_block", *shape)
    weight = weight_in(on, order, b)
    got = on.call(ops.cutlass_scaled_mm, a.values, weight, a.scale, b.scale.T, "float32")
    assert_product(got, oracle.scaled_matmul(a, b), "float32")


def test_leading_axes_and_flat_scales_under_jit(on):
    a, b = data.operands("int8", 6, 24, 32)
    run = on.jit(lambda *arrays: ops.cutlass_scaled_mm(*arrays, "float32"))
    for scale_a in (a.scale, a.scale.ravel(), a.scale.reshape(2, 3, 1)):
        got = on.call(run, a.values.reshape(2, 3, 32), b.values.T, scale_a, b.scale.ravel())
        assert got.shape == (2, 3, 24)
        assert_product(got.reshape(6, 24), oracle.scaled_matmul(a, b), "float32")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scale_group", GROUPS, ids=str)
@pytest.mark.parametrize("azp", ["per_token", "per_tensor", "folded"])
def test_zero_points(on, azp, scale_group, order):
    a, b = data.operands("int8_zero_point", 33, 131, 200)
    scale = a.scale if scale_group == jq.PER_ROW else a.scale[:1]
    zero_point = a.zero_point if azp == "per_token" else a.zero_point[:1]
    bias, sums = data.floats((1, 131)), b.values.sum(1, np.int32)[None]
    adjustment = (sums * zero_point, None) if azp == "folded" else (sums, zero_point)
    operands = a.values, weight_in(on, order, b), scale, b.scale.T
    got = on.call(ops.cutlass_scaled_mm_azp, *operands, "bfloat16", *adjustment, bias)
    a = a._replace(scale=scale, zero_point=zero_point)
    assert_product(got, oracle.scaled_matmul(a, b, bias[0]), "bfloat16")
    keywords = dict(zip(("azp_adj", "azp"), adjustment, strict=True))
    assert_same_bits(on.call(ops.triton_scaled_mm, *operands, "bfloat16", bias, **keywords), got)


def test_tuning_the_triton_kernel_changes_nothing(on):
    a, b = data.operands("int8", 6, 24, 32)
    operands = a.values, b.values.T, a.scale, b.scale, "float32"
    got = on.call(ops.triton_scaled_mm, *operands, None, 64, 128, 256, False, True, None, None)
    assert_product(got, oracle.scaled_matmul(a, b), "float32")
    with pytest.raises(ValueError, match="block_size_n must be an integer"):
        on.call(ops.triton_scaled_mm, *operands, block_size_n=0)
    with pytest.raises(ValueError, match="azp needs azp_adj"):
        on.call(ops.triton_scaled_mm, *operands, azp=np.ones(6, np.int32))


def test_quantisers_feed_the_products(on):
    x, b = data.floats((2, 4, 256)), data.operand((24, 256), "int8")
    codes, scale, azp = ops.scaled_int8_quant(on.put(x), symmetric=False)
    sums = b.values.sum(1, np.int32)
    got = on.call(
        ops.cutlass_scaled_mm_azp, codes, b.values.T, scale, b.scale, "float32", sums, azp
    )
    expected = oracle.scaled_matmul(oracle.quantize(x, "int8", symmetric=False), b)
    assert_product(got, expected, "float32")


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    ("spoilt", "error", "message"),
    [
        ({"a": np.ones((4, 32), F32)}, TypeError, "a must be int8"),
        ({"b": np.ones((8, 32), np.int8)}, ValueError, r"b must be \[K, N\] with K = 32"),
        ({"b": np.ones((32, 8), oracle.FP8)}, TypeError, "both must be int8, or both fp8"),
        ({"scale_a": np.ones((1, 32), F32)}, ValueError, r"scale_a .* \(4, 1\)"),
        ({"scale_a": None}, TypeError, "scale_a must be"),
        ({"scale_b": np.ones((32, 1), F32)}, ValueError, r"scale_b .* \(1, 8\)"),
        ({"scale_b": np.ones(1, np.int32)}, TypeError, "scale_b must be .* got int32"),
        ({"azp_adj": np.ones(7, np.int32)}, ValueError, r"azp_adj must have shape \(8,\)"),
        ({"azp_adj": np.ones(8, F32)}, TypeError, "azp_adj must be int32"),
        ({"azp": np.ones(3, np.int32)}, ValueError, r"azp .* \(4, 1\)"),
        ({"bias": np.ones(4, F32)}, ValueError, r"bias must have shape \(8,\)"),
    ],
)
def test_bad_argument(on, spoilt, error, message):
    arguments = {"a": np.ones((4, 32), np.int8), "b": np.ones((32, 8), np.int8)}
    arguments |= {"scale_a": 1.0, "scale_b": 1.0, "azp_adj": np.ones(8, np.int32)}
    with pytest.raises(error, match=message):
        on.call(ops.cutlass_scaled_mm_azp, out_dtype="float32", **arguments | spoilt)
