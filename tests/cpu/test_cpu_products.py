"""The CPU's products at the level in use. test_cpu_levels.py runs this file at the lower ones."""

import concurrent.futures

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_product, assert_same_bits, assert_same_floats, case
from support.oracle import F32, FP8, Codes

pytestmark = pytest.mark.only("cpu")

# Tests that go through many shapes use torch alone, which does not compile each.
# Every tail of a tile of rows, of a panel and of a run; two of oneDNN's slabs; two blocks of rows;
# streams of unequal lengths, in two slabs; and both sides of each end of the AMX kernel's range.
SHAPES = [
    (1, 65, 131),
    (2, 64, 64),
    (3, 1, 1),
    (5, 70, 258),
    (8, 17, 200),
    (35, 17, 2243),
    (263, 130, 129),
    (2, 130, 4096 + 1350),
    (4, 70, 130),
    (17, 130, 1100),
    (150, 65, 700),
    (256, 17, 70),
    (257, 17, 2243),
]


def whole(values):
    return Codes(values, np.ones((1, 1), F32), None, jq.PER_TENSOR)


def both_layouts(on, a, b, bias=None):
    """The float32 product, which the plain and the packed weight must give alike."""

    @on.jit
    def run(a, weights, bias):
        return [jq.scaled_matmul(a, w, bias, out_dtype="float32") for w in weights]

    plain, packed = on.call(run, a, [b, jq.pack(on.put(b))], bias)
    assert_same_floats(packed, plain)
    return packed


@pytest.mark.only("torch")
@pytest.mark.parametrize("maths", ["int8", "int8_zero_point", "fp8", "fp8_block"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_edge_with_scales_of_either_sign(on, shape, maths):
    a, b = data.operands(maths, *shape)
    for q in (a, b):
        q.scale.flat[::2] *= -1
    bias = data.floats(shape[1:2], "float32")
    assert_product(both_layouts(on, a, b, bias), oracle.scaled_matmul(a, b, bias), "float32")


@pytest.mark.only("torch")
@pytest.mark.parametrize("maths", ["fp8", "fp8_block", *data.FLOATS])
@pytest.mark.parametrize("k", [576, 4096 + 1350])
def test_a_row_or_two_sum_in_the_order_of_more_rows(on, k, maths):
    x, w = data.floats((3, k), "float32"), data.floats((130, k), "float32", seed=1)
    if maths in data.FLOATS:
        weight = on.put(w.astype(maths))
    else:
        weight = jq.quantize_weight(on.put(w), maths.replace("_", "-"), contract_axes=1)
    one, two, three = (on.call(jq.linear, x[:m], jq.pack(weight)) for m in (1, 2, 3))
    assert_same_bits(one, three[:1])
    assert_same_bits(two, three[:2])


@pytest.mark.only("torch")
@pytest.mark.parametrize("m", [1, 2, 3, 18, 257])
def test_a_nan_anywhere_along_k_spoils_its_own_column(on, m):
    k, n = 4096 + 1350, 130
    codes = np.zeros((n, k), FP8)
    spoiled = np.arange(0, n, 3)
    codes[spoiled, spoiled * (k - 1) // (n - 1)] = np.nan
    for column in spoiled[::4]:  # alone too, since one NaN has its whole slab searched
        got = both_layouts(on, whole(np.ones((m, k), FP8)), whole(codes[column : column + 1]))
        assert np.isnan(got).all()
    got = both_layouts(on, whole(np.ones((m, k), FP8)), whole(codes))
    np.testing.assert_array_equal(np.isnan(got), np.broadcast_to(np.arange(n) % 3 == 0, (m, n)))


@pytest.mark.parametrize("m", [1, 4, 33, 257])
def test_all_127_at_depth_32_gives_516128(on, m):
    a, b = (whole(np.full((rows, 32), 127, np.int8)) for rows in (m, 64))
    assert (both_layouts(on, a, b) == 516_128).all()


@pytest.mark.parametrize("m", [2, 18, 34, 257])
def test_the_last_unit_of_the_largest_sums_is_right(on, m):
    """The zero point takes all but a few units away, so a sum that went through a float shows."""
    k = 131_071
    a = np.repeat(np.resize(np.array([-128, 127], np.int8), (m, 1)), k, axis=1)
    b = np.repeat(np.array([[-128], [127], [-127]], np.int8), k, axis=1)
    zero_point = a[:, :1].astype(np.int32)
    a[:, -1] -= np.sign(a[:, -1])
    shifted = Codes(a, np.ones((m, 1), F32), zero_point, jq.PER_ROW)
    expected = (a[:, -1:] - zero_point) * b[:, -1]
    assert_same_bits(both_layouts(on, shifted, whole(b)), expected.astype(F32))


@pytest.mark.parametrize("zero_point", [77, -(2**21), 2**31 - 1])
def test_int8_epilogue_has_the_bits_of_one_fused_multiply_add(on, zero_point):
    a, b = data.operands("int8_zero_point", 39, 70, 300)
    a.zero_point[:] = zero_point
    bias = data.floats((70,), "float32")
    bracket = (a.values.astype(np.int64) - zero_point) @ b.values.T.astype(np.int64)
    scaled = (bracket.astype(F32) * a.scale).astype(np.longdouble)
    assert_same_bits(both_layouts(on, a, b, bias), (scaled * b.scale.T + bias).astype(F32))


@pytest.mark.only("torch")
@pytest.mark.parametrize("swap", [False, True], ids=["weight", "activation"])
@pytest.mark.parametrize("rows", [2, 4, 7, 18, 257])
def test_every_fp8_code_is_read_exactly(on, rows, swap):
    """Subnormals too; and a NaN spoils its own row alone."""
    codes = np.zeros((256, 131), np.uint8)
    codes[np.arange(256), np.arange(256) % 131] = np.arange(256)
    operands = whole(np.ones((rows, 131), FP8)), whole(codes.view(FP8))
    got = both_layouts(on, *operands[::-1]).T if swap else both_layouts(on, *operands)
    values = np.arange(256, dtype=np.uint8).view(FP8).astype(F32)
    np.testing.assert_array_equal(got, np.broadcast_to(values, got.shape))


@pytest.mark.only("torch")
@pytest.mark.parametrize("w_dtype", data.FLOATS)
@pytest.mark.parametrize("x_dtype", data.FLOATS)
def test_packed_float_weight(on, x_dtype, w_dtype):
    for m, n, k in (SHAPES if x_dtype == w_dtype else SHAPES[5:6]) + [(3, 5, 0), (0, 5, 3)]:
        x, w, bias = (
            data.summable((m, k), x_dtype),
            data.summable((n, k), w_dtype),
            data.summable((n,)),
        )
        exact = x.astype(float) @ w.astype(float).T + bias.astype(float)
        with case((m, n, k)):
            got = on.call(jq.linear, x, jq.pack(on.put(w)), bias, out_dtype="float32")
            np.testing.assert_array_equal(got, exact.astype(F32), strict=True)


@pytest.mark.parametrize("m", [1, 20, 257])
def test_bfloat16_sums_in_float32_and_adds_the_bias_before_it_rounds(on, m):
    """4,099 ones: bfloat16 would stop counting at 256, or round the sum to 4,096."""
    x, w = np.ones((m, 4099), "bfloat16"), np.ones((3, 4099), "bfloat16")
    got = on.call(jq.linear, x, jq.pack(on.put(w)), np.full(3, -4096, "bfloat16"))
    assert_same_bits(got, np.full((m, 3), 3, "bfloat16"))


def test_float32_weight_keeps_all_its_bits(on):
    w = data.floats((70, 40), "float32")
    assert_same_bits(on.call(jq.linear, np.eye(40, dtype=F32), jq.pack(on.put(w))), w.T.copy())


@pytest.mark.only("torch")
def test_more_activations_than_are_prepared_at_once(on):
    a, b = data.operands("fp8", 2100, 3, 8200)
    assert_product(both_layouts(on, a, b), oracle.scaled_matmul(a, b), "float32")


def test_one_packed_weight_serves_several_threads_at_once(on):
    b = data.operand((700, 1100), "int8", seed=1)
    packed, multiply = jq.pack(on.put(b)), on.jit(jq.scaled_matmul)

    def work(m):
        a = data.operand((m, 1100), "int8", zero_point=m % 2)
        bias = data.floats((700,), seed=m) if m % 3 else None
        expected = oracle.scaled_matmul(a, b, bias)
        for _ in range(4):
            assert_product(on.call(multiply, a, packed, bias), expected, "bfloat16")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [40, 1, 17, 96, 300] * 2))


@pytest.mark.parametrize("maths", ["int8_zero_point", "fp8", "fp8_block"])
@pytest.mark.parametrize(("m", "h"), [(1, 1024), (40, 640), (420, 384)])
def test_a_gated_product_ends_each_task_with_its_activation(on, m, h, maths):
    a, w = data.operands(maths, m, 2 * h, 300)
    bias = data.floats((2 * h,))
    for weight in (on.put(w), jq.pack(on.put(w))):
        for dtype, activation in (("bfloat16", "silu"), ("float32", "gelu_tanh")):
            got = on.call(jq.gated_linear, a, weight, bias, activation=activation, out_dtype=dtype)
            gate_up = on.call(jq.linear, a, weight, bias, out_dtype=dtype)
            expected = oracle.gated(gate_up, activation=activation).astype("float32")
            np.testing.assert_allclose(got.astype("float32"), expected, rtol=5e-5, atol=1e-30)
