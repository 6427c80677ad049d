"""The arithmetic of the fused producers. Their shapes are in test_quantize_kernels.py."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_same_bits, check_producer, produce
from support.oracle import F32

RULES = list(data.RULES.values())
NEGATIVE_SCALES = [{"dtype": "fp8", "scale": -0.3}, {"dtype": "int8", "scale": -0.3}]
NORMS = data.FUSED[1:]


def steps_apart(a, b):
    """How many codes lie between each pair."""
    if a.dtype == np.int8:
        return np.abs(a.astype(int) - b)
    a, b = (np.where(c < 128, c, 128 - c) for c in (x.view(np.uint8).astype(int) for x in (a, b)))
    return np.abs(a - b)


def assert_close_codes(got, produced, mode):
    """What is free in a producer may move a rare code by a step, and a scale by its last places."""
    expected = oracle.quantize(produced, **mode)
    last_place = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
    np.testing.assert_allclose(got.scale, expected.scale, 4 * last_place[produced.dtype.name])
    steps = steps_apart(got.values, expected.values)
    assert steps.max() <= 1
    assert np.mean(steps != 0) < 0.005


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("half", [16, 48, 128, 1562, 4096])
def test_silu_halves(on, half, dtype):
    for rows in (1, 7, 83):
        inputs = data.producer_inputs("silu_mul_quantize", (rows, half), dtype)
        check_producer(on, "silu_mul_quantize", inputs, RULES + NEGATIVE_SCALES)


@pytest.mark.parametrize("half", [16, 48, 128, 1562, 4096])
def test_silu_of_4096_rows(on, half):
    pattern = data.floats((13, 2 * half))
    mode = NEGATIVE_SCALES[0] if half in (48, 1562) else data.RULES["int8_row"]
    got = jq.silu_mul_quantize(on.repeat_rows(pattern, 4096), **mode)
    assert on.repeats_rows(got.values, oracle.quantize(oracle.silu_mul(pattern), **mode).values)


@pytest.mark.parametrize("shape", [(7, 128), (3, 1563), (2, 3, 40), (9,)], ids=str)
def test_silu_with_a_separate_up(on, shape):
    inputs = {"x": data.floats(shape), "up": data.floats(shape, seed=1)}
    check_producer(on, "silu_mul_quantize", inputs, RULES)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_gate_through_each_code_format(on, dtype):
    gate = data.every_value(dtype).reshape(64, 1024)
    inputs = {"x": gate, "up": data.floats(gate.shape, dtype)}
    modes = [{"dtype": d, "scale": s} for d in ("int8", "fp8") for s in (1e-4, 0.02, -1.0, 100.0)]
    check_producer(on, "silu_mul_quantize", inputs, modes)


@pytest.mark.parametrize("group", [(1, -1), (1, 8), (2, 8)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_gate_to_the_last_bit(on, dtype, group):
    """Each gate fills a group, so that the scale shows what 8-bit codes would round away."""
    gate = data.every_value(dtype)
    silu = oracle.silu_mul(gate, np.ones_like(gate)).astype(F32)
    gate = gate[(silu == 0) | ~(np.abs(silu) < 2.0**-118)]  # a subnormal scale may be flushed
    gate = np.tile(gate.repeat(group[0])[:, None], (1, 8))
    inputs = {"x": gate, "up": np.ones_like(gate)}
    check_producer(on, "silu_mul_quantize", inputs, [{"dtype": "int8", "group": group}])


def test_float32_silu_allows_exp_two_ulps(on):
    gate = np.linspace(-80, 80, 20_000, dtype=F32)[:, None].repeat(8, 1)
    got = on.call(jq.silu_mul_quantize, gate, "int8", up=np.ones_like(gate))
    expected = oracle.quantize(oracle.silu_mul(gate, np.ones_like(gate)), "int8")
    # Two ulps of exp, and one for each of the three roundings that follow it.
    np.testing.assert_allclose(got.scale, expected.scale, rtol=5 * 2.0**-23)


@pytest.mark.parametrize("rule", ["int8_static", "int8_row", "fp8_row", "fp8_group128"])
def test_float32_silu_of_any_gates(on, rule):
    x = data.floats((83, 2 * 1562), "float32")
    got = on.call(jq.silu_mul_quantize, x, **data.RULES[rule])
    assert_close_codes(got, oracle.silu_mul(x), data.RULES[rule])


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("shape", [(83, 768), (33, 5137), (7, 40000)], ids=str)
@pytest.mark.parametrize("producer", NORMS)
def test_rms_norm_of_any_values(on, producer, shape, dtype):
    inputs = {"x": data.floats(shape, dtype), "weight": data.floats(shape[1:], dtype)}
    if producer == "add_rms_norm_quantize":
        inputs["residual"] = data.floats(shape, dtype, seed=1)
    modes = [data.RULES[rule] for rule in ("int8_static", "int8_row", "fp8_row", "fp8_group128")]
    run = on.jit(lambda inputs: [getattr(jq, producer)(**inputs, **mode) for mode in modes])
    produced = produce(producer, **inputs)
    for mode, got in zip(modes, on.call(run, inputs), strict=True):
        if "residual" in inputs:
            got, total = got
            assert_same_bits(total, oracle.add(inputs["x"], inputs["residual"]))
        assert_close_codes(got, produced, mode)


@pytest.mark.parametrize("dtype", ["float16", "float32"])  # bfloat16 would hide most last bits
@pytest.mark.parametrize("width", [1000, 1152, 2304, 4096, 5138, 8192, 18432])
@pytest.mark.parametrize("producer", NORMS)
def test_a_normed_row_has_the_same_bits_in_any_batch(on, producer, width, dtype):
    """On a GPU the batch chooses the layout; on the CPU, only which thread takes a row."""
    on_gpu = on.platform == "cuda"
    rows, batches = (384, (1, 16, 384, 900, 4096, 36_000)) if on_gpu else (90, (1,))
    pattern = data.floats((rows, width), dtype)
    weight = on.put(data.floats((width,), dtype, seed=1))

    def quantize(x, group):
        if producer == "rms_norm_quantize":
            return jq.rms_norm_quantize(x, weight, "int8", group=group)
        return jq.add_rms_norm_quantize(x, x, weight, "int8", group=group)[0]

    for group in ((1, -1), (1, 128)):
        whole = on.get(quantize(on.put(pattern), group))
        for size in batches:
            if size < rows:
                starts = range(0, rows, size)
                parts = [on.get(quantize(on.put(pattern[i : i + size]), group)) for i in starts]
                assert_same_bits(np.concatenate([q.scale for q in parts]), whole.scale)
                assert_same_bits(np.concatenate([q.values for q in parts]), whole.values)
            elif size * width < 2**27:
                q = quantize(on.repeat_rows(pattern, size), group)
                assert on.repeats_rows(q.scale, whole.scale), (group, size)
                assert on.repeats_rows(q.values, whole.values), (group, size)


@pytest.mark.parametrize("weight_dtype", data.FLOATS)
@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("producer", NORMS)
def test_rms_weight_of_any_dtype(on, producer, dtype, weight_dtype):
    for width in (264, 1027):
        inputs = data.producer_inputs(producer, (5, width), dtype)
        check_producer(
            on, producer, inputs | {"weight": data.floats((width,), weight_dtype)}, RULES
        )


@pytest.mark.parametrize("eps", [0, 1e-5, 0.5])
@pytest.mark.parametrize("producer", NORMS)
def test_rms_eps(on, producer, eps):
    check_producer(on, producer, data.producer_inputs(producer, (2, 3, 72)), RULES, eps=eps)


@pytest.mark.parametrize("producer", data.FUSED)
def test_amax_limit(on, producer):
    modes = [
        {"dtype": "int8", "amax_limit": 0.5},
        {"dtype": "fp8", "amax_limit": np.array([0.5], F32)},
        {"dtype": "fp8", "group": jq.PER_TENSOR, "amax_limit": 0.5},
    ]
    check_producer(on, producer, data.producer_inputs(producer, (9, 136)), modes)


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("producer", data.FUSED)
def test_special_values_stay_in_their_rows(on, producer, dtype):
    inputs = data.producer_inputs(producer, (7, 136), dtype)
    inputs["x"][1, 3], inputs["x"][2, -1], inputs["x"][3, 5] = np.nan, np.inf, -np.inf
    for name in inputs.keys() - {"weight"}:
        inputs[name][4], inputs[name][5] = 0.0, -0.0
    check_producer(on, producer, inputs, RULES)


def test_float16_products_and_sums_overflow_as_they_would_unfused(on):
    x = np.full((2, 16), 60_000, "float16")
    x[1] = 4
    check_producer(on, "silu_mul_quantize", {"x": x}, RULES)
    inputs = {"x": x, "residual": x, "weight": np.ones(16, "float16")}
    check_producer(on, "add_rms_norm_quantize", inputs, RULES)


@pytest.mark.parametrize("width", [24, 37, 1032])
def test_an_infinite_inverse_rms_meets_the_amax_limit(on, width):
    """The squares underflow, so every value becomes infinite; none becomes a NaN."""
    x, weight = np.full((2, width), 1e-30, "bfloat16"), np.ones(width, "bfloat16")
    got = on.call(jq.rms_norm_quantize, x, weight, "fp8", eps=0, amax_limit=3.0)
    assert (got.scale == F32(3) / F32(448)).all()
    assert (got.values.astype(F32) == 448).all()
