"""The products of a weight's gradient: scales in runs on both sides, and a K for each expert."""

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._api.frameworks import framework_of
from jaxquant._ops.training import SEGMENTED_MATMUL, SegmentedOptions

from support import data, oracle
from support.checks import assert_product, case, matmul_with_plan
from support.targets import Portable

RUNS = (1, 128)
PLANS = [
    "portable",
    "portable widen=1",
    "hopper m=128 n=128",
    "hopper m=128 n=192 share_b=2",
    "hopper m=128 n=256",
    "hopper m=128 n=256 share_a=2",
]


def check_runs(on, m, n, k, out_dtype="float32", plan=""):
    """With the last layer of a stack, and a bias."""
    a, stack = data.operand((m, k), "fp8", RUNS), data.operand((2, n, k), "fp8", RUNS, seed=1)
    bias = data.floats((n,))

    def run(a, b, bias, index):
        return matmul_with_plan(a, b, bias, index=index, out_dtype=out_dtype, plan=plan)

    with case(f"M, N, K = {m}, {n}, {k}"):
        got = on.call(on.jit(run), a, stack, bias, np.array(1, np.int32))
        assert_product(got, oracle.scaled_matmul(a, data.layer_of(stack, 1), bias), out_dtype)


def check_segments(on, scheme, m, n, segments, out_dtype="float32", plan=""):
    """A segment is a first run and a number of runs, which are clamped to lie within K."""
    starts, lengths = np.array(segments, np.int32).T.copy()
    dtype, blocks, runs = scheme.removesuffix("-block"), scheme == "fp8-block", 11
    a, b = (data.operand((rows, 128 * runs), dtype, RUNS, seed=rows) for rows in (m, n))
    a_scale, b_scale = (
        q.scale if blocks else data.operand((len(starts), len(q.values), 1), dtype).scale
        for q in (a, b)
    )

    def run(inputs):
        options = SegmentedOptions(out_dtype, blocks, plan)
        return framework_of("a", inputs["a"]).run(SEGMENTED_MATMUL, options, **inputs)[0]

    inputs = {"a": a.values, "a_scale": a_scale, "b": b.values, "b_scale": b_scale}
    got = on.call(on.jit(run), inputs | {"starts": starts, "lengths": lengths})
    for expert, (start, length) in enumerate(segments):
        start = min(max(start, 0), runs - 1)
        end = min(start + max(length, 1), runs)
        own = [
            oracle.Codes(
                q.values[:, 128 * start : 128 * end],
                scale[:, start:end] if blocks else scale[expert],
                group=RUNS if blocks else (1, -1),
            )
            for q, scale in ((a, a_scale), (b, b_scale))
        ]
        with case(f"M, N = {m}, {n}, expert {expert}"):
            assert_product(got[expert], oracle.scaled_matmul(*own), out_dtype)


SEGMENTS = [(0, 1), (1, 6), (7, 1), (8, 3)]


@pytest.mark.parametrize(
    "shape", [(1, 70, 4300), (2, 2, 129), (150, 200, 700), (0, 9, 300)], ids=str
)
def test_scaled_matmul_takes_runs_on_both_sides(on, shape):
    check_runs(on, *shape)


def test_layers_refuse_a_weight_in_runs(on):
    a, b = on.put([data.operand((rows, 256), "fp8", RUNS) for rows in (3, 8)])
    for layer in (jq.linear, jq.gated_linear):
        with pytest.raises(ValueError, match=r"w has group \(1, 128\)"):
            layer(a, b)


@pytest.mark.only("jax")
def test_vmap_over_weights_in_runs(on):
    a, b = (data.operand((2, rows, 300), "fp8", RUNS) for rows in (5, 140))
    got = on.call(jax.vmap(jq.scaled_matmul), a, b)
    for i in range(2):
        expected = oracle.scaled_matmul(data.layer_of(a, i), data.layer_of(b, i))
        assert_product(got[i], expected, "bfloat16")


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_each_expert_sums_over_its_segment(on, scheme):
    check_segments(on, scheme, 400, 70, SEGMENTS)
    check_segments(on, scheme, 1, 3, [(-5, 2), (10, 9), (2**31 - 1, 2**31 - 1), (3, -1)], "float16")


def test_the_jax_numpy_forms():
    tpu = Portable("cpu")
    with tpu.as_default():
        check_runs(tpu, 5, 140, 300)
        for scheme in data.SCHEMES:
            check_segments(tpu, scheme, 9, 20, SEGMENTS)


@pytest.mark.sanitize
@pytest.mark.only("torch", "cuda")
@pytest.mark.parametrize("plan", PLANS)
def test_plan_on_small_shapes(on, plan):
    check_runs(on, 150, 35, 131, plan=plan)
    for scheme in data.SCHEMES:
        check_segments(on, scheme, 150, 264, SEGMENTS, "bfloat16", plan)


@pytest.mark.only("torch", "cuda")
@pytest.mark.parametrize("plan", PLANS)
def test_plan_with_many_tiles_for_each_block(on, plan):
    check_runs(on, 3100, 2120, 1200, "bfloat16", plan)
    for scheme in data.SCHEMES:
        check_segments(on, scheme, 520, 1096, SEGMENTS * 5, "bfloat16", plan)
