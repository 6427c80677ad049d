"""Each CUDA kernel for the product, forced by its plan; and the rule that chooses among them."""

import functools
import itertools

import numpy as np
import pytest

import jaxquant as jq
from jaxquant import _core

from support import data, oracle
from support.checks import (
    assert_product,
    assert_same_bits,
    case,
    check_matmul,
    matmul_with_plan,
    relative_error,
)
from support.oracle import FP8, Codes

PLANS = [
    "portable",
    "portable widen=1",
    "portable m=32 n=32",
    "streaming m=16 n=64 cluster=8 stages=4",
    "streaming m=16 n=64 cluster=2 stages=8",
    "streaming m=32 n=64 cluster=4 stages=3",
    "streaming m=64 n=64 stages=8",
    "streaming m=64 n=64 cluster=8 stages=2",
    "streaming m=128 n=64 cluster=2 stages=8",
    "persistent m=128 n=64",
    "persistent m=128 n=128 cluster=2",
    "persistent m=128 n=192",
    "persistent m=128 n=256 cluster=2",
]

# M, N, K. Tiles are partial on every side, and the last two Ks are long enough to wrap any
# pipeline. With the last, block scales can be fetched four at a time.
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
    check_matmul(on, maths, 67, 35, 131, ["float32"], plan=plan)


def changes_between(plan_of, low, high):
    """Yields, by bisection, sizes whose plan differs from that of the next size."""
    if plan_of(low) == plan_of(high):
        return
    if high == low + 1:
        yield low
        return
    yield from changes_between(plan_of, low, (low + high) // 2)
    yield from changes_between(plan_of, (low + high) // 2, high)


@functools.cache
def boundaries(maths):
    """The cheapest pair of neighbouring shapes for each pair of plans that meet."""
    flags = (maths != "int8", maths == "fp8_block", maths == "fp8_fast")
    sizes = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
    found = {}
    for axis, others in itertools.product(range(3), itertools.product(sizes, repeat=2)):

        def shape_at(size, axis=axis, others=others):
            return (*others[:axis], size, *others[axis:])

        @functools.cache
        def plan_of(size, shape_at=shape_at):
            return _core.cuda_matmul_plan(0, *shape_at(size), *flags)

        for low, high in itertools.pairwise(sizes):
            for size in changes_between(plan_of, low, high):
                m, n, k = shape_at(size)
                pairs = found.setdefault(frozenset((plan_of(size), plan_of(size + 1))), [])
                pairs.append((m * n + (m + n) * k, shape_at(size), shape_at(size + 1)))
    return sorted(min(pairs)[1:] for pairs in found.values())


def check_periodic_product(on, maths, m, n, k):
    """Both operands repeat their rows, so that the oracle's work is the same for any M and N."""
    a, b = data.operands(maths, min(m, 13), min(n, 384), k)
    b_scale_rows = -(-n // b.group[0])
    whole_a = jq.Quantized(on.repeat_rows(a.values, m), on.repeat_rows(a.scale, m), group=a.group)
    whole_b = jq.Quantized(
        on.repeat_rows(b.values, n), on.repeat_rows(b.scale, b_scale_rows), group=b.group
    )
    out = jq.scaled_matmul(whole_a, whole_b, fast_accum=maths == "fp8_fast")
    columns = np.arange(n) % 384
    expected = oracle.Product(*(array[:, columns] for array in oracle.scaled_matmul(a, b)))
    first = on.get(out[:13])
    assert_product(first, expected, "bfloat16")
    assert on.repeats_rows(out, first)


@pytest.mark.only("torch")
@pytest.mark.parametrize("maths", ["int8", "fp8", "fp8_fast", "fp8_block"])
def test_both_sides_of_every_boundary_in_the_rule(on, maths):
    shapes = sorted({shape for pair in boundaries(maths) for shape in pair})
    if not shapes:
        pytest.skip("this GPU has one plan for every shape")
    for shape in shapes:
        with case(f"M, N, K = {shape}"):
            check_periodic_product(on, maths, *shape)


@pytest.mark.only("torch")
def test_unknown_plan_is_refused(on):
    with pytest.raises(ValueError, match="plan"):
        on.call(matmul_with_plan, *data.operands("int8", 4, 8, 16), plan="no such kernel")
