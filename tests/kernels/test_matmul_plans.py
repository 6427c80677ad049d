"""Each form of the CUDA kernels for the product, forced by its plan."""

import functools
import itertools

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import (
    assert_product,
    assert_same_bits,
    assert_same_floats,
    case,
    check_matmul,
    gated_with_plan,
    matmul_with_plan,
    relative_error,
)
from support.oracle import FP8, Codes

PLANS = [
    "portable",
    "portable widen=1",
    "portable m=32 n=32",
    "hopper m=16 n=64 swap=1 split=8",
    "hopper m=16 n=128 swap=1 split=2 share_a=2",  # the sums of the split lie over the stages
    "hopper m=48 n=64 swap=1 split=3 share_b=2",
    "hopper m=80 n=64 swap=1",
    "hopper m=160 n=128 swap=1 split=4",
    "hopper m=128 n=128 swap=1 share_a=2",
    "hopper m=64 n=48 share_b=2",
    "hopper m=128 n=80",
]

# M, N, K. Tiles are partial on every side, and the last two Ks are long enough to wrap any
# pipeline.
SHAPES = [
    (1, 8, 16),
    (7, 131, 491),
    (130, 264, 576),
    (300, 523, 128),
    (33, 136, 4240),
    (131, 72, 3072),
]

pytestmark = pytest.mark.only("cuda")


def plans_with(kinds):
    pairs = list(itertools.product(PLANS, kinds))
    return pytest.mark.parametrize(("plan", "maths"), pairs)


@plans_with(data.MATHS)
def test_plan_on_partial_tiles(on, plan, maths):
    for shape in SHAPES:
        check_matmul(on, maths, *shape, data.FLOATS, plan=plan)
    check_matmul(on, maths, 19, 200, 272, ["bfloat16"], plan=plan, index=1)


@pytest.mark.only("torch")
@plans_with(data.MATHS)
def test_plan_with_more_tiles_than_multiprocessors(on, plan, maths):
    pattern, b = data.operands(maths, 37, 2056, 272)
    a = Codes(*(x if x is None else x[np.arange(2500) % 37] for x in pattern[:3]), pattern.group)
    out = matmul_with_plan(on.put(a), on.put(b), plan=plan, fast_accum=maths == "fp8_fast")
    first = on.get(out[:37])
    assert_product(first, oracle.scaled_matmul(pattern, b), "bfloat16")
    assert on.repeats_rows(out, first)


@pytest.mark.only("torch")
@plans_with(["int8_zero_point", "fp8"])
def test_plan_with_one_scale_and_no_bias(on, plan, maths):
    dtype = maths.split("_")[0]
    a = data.operand((35, 272), dtype, jq.PER_TENSOR, zero_point=dtype == "int8")
    b = data.operand((200, 272), dtype, jq.PER_TENSOR)
    got = on.call(matmul_with_plan, a, b, plan=plan)
    assert_product(got, oracle.scaled_matmul(a, b), "bfloat16")


@pytest.mark.only("torch")
@plans_with(["fp8"])
def test_plan_reads_every_pair_of_fp8_codes(on, plan, maths):
    values = np.zeros((256, 32), np.uint8)
    values[:, 5] = np.arange(256)
    q = Codes(values.view(FP8), np.ones((1, 1), np.float32), None, jq.PER_TENSOR)
    got = on.call(matmul_with_plan, q, q, plan=plan, out_dtype="float32")
    np.testing.assert_array_equal(got, oracle.scaled_matmul(q, q).exact)


@functools.cache
def all_positive(maths):
    scheme, group = ("fp8-block", (1, 128)) if maths == "fp8_block" else ("fp8", jq.PER_ROW)
    a = oracle.quantize(np.abs(data.floats((16, 16384))), "fp8", group=group)
    b = oracle.quantize_weight(np.abs(data.floats((64, 16384))), scheme)
    return a, b, oracle.scaled_matmul(a, b).exact


@pytest.mark.only("torch")
@plans_with(["fp8", "fp8_block"])
def test_plan_accumulates_fp8_in_float32_and_repeatably(on, plan, maths):
    a, b, exact = all_positive(maths)
    got, again = (on.call(matmul_with_plan, a, b, plan=plan, out_dtype="float32") for _ in range(2))
    assert relative_error(got, exact) < 1e-3
    assert_same_bits(again, got)


@pytest.mark.only("torch")
def test_every_plan_gives_int8_the_same_bits(on):
    """This is what keeps a row independent of the size of its batch."""
    operands = (*data.operands("int8_zero_point", 70, 264, 2048), data.floats((264,), "float32"))
    expected = on.call(jq.scaled_matmul, *operands, out_dtype="float32")
    for plan in PLANS:
        with case(plan):
            got = on.call(matmul_with_plan, *operands, plan=plan, out_dtype="float32")
            assert_same_bits(got, expected)


@pytest.mark.sanitize
@pytest.mark.only("torch")
@plans_with(data.MATHS)
def test_plan_on_small_shapes(on, plan, maths):
    check_matmul(on, maths, 19, 136, 1168, ["bfloat16"], plan=plan, index=2)
    check_matmul(on, maths, 167, 136, 528, ["bfloat16"], plan=plan)
    check_matmul(on, maths, 67, 35, 131, ["float32"], plan=plan)


def check_gated(on, maths, m, h, k, dtype, plan):
    """The oracle gives the activation of the two products, which the tests above vouch for."""
    a, gate = data.operands(maths, m, h, k)
    up = data.operand((h, k), maths.split("_")[0], gate.group, seed=2)
    biases = [data.floats((h,), dtype), None]
    options = {"out_dtype": dtype, "fast_accum": maths == "fp8_fast", "plan": plan}
    with case(f"{maths}, M, H, K = {m}, {h}, {k}, {dtype}, plan {plan!r}"):
        got = on.call(gated_with_plan, a, [gate, up], biases, **options)
        halves = [
            on.call(matmul_with_plan, a, w, bias, **options)
            for w, bias in zip([gate, up], biases, strict=True)
        ]
        expected = oracle.gated(np.concatenate(halves, axis=-1))
        if dtype == "float32":
            np.testing.assert_allclose(got, expected, rtol=2e-6, atol=1e-35)
        else:
            assert_same_floats(got, expected)


@pytest.mark.sanitize
@pytest.mark.only("torch")
@plans_with(data.MATHS)
def test_plan_on_gated_products(on, plan, maths):
    check_gated(on, maths, 19, 136, 1168, "bfloat16", plan)
    check_gated(on, maths, 167, 35, 131, "float32", plan)
    check_gated(on, maths, 300, 258, 256, "float16", plan)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "plan",
    [
        "no such kernel",
        "hopper m=17 n=64 swap=1",
        "hopper m=128 n=128 split=2",
        "hopper m=128 n=128 share_a=2 share_b=2",
        "hopper m=128 n=128 share_b=0",
    ],
)
def test_an_impossible_plan_is_refused(on, plan):
    with pytest.raises(ValueError, match="plan"):
        on.call(matmul_with_plan, *data.operands("int8", 4, 8, 16), plan=plan)
