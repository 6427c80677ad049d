"""The lowering for platforms with no kernels: lowered for a TPU, and then run on the CPU."""

import jax
import numpy as np
import pytest

import jaxquant as jq

from support import data, model, oracle
from support.checks import (
    assert_product,
    assert_same_bits,
    assert_same_codes,
    check_matmul,
    check_producer,
    check_quantize,
    relative_error,
)
from support.targets import Portable


@pytest.fixture
def tpu():
    target = Portable("cpu")
    with target.as_default():
        yield target


@pytest.mark.parametrize(
    ("shape", "group", "dtype"),
    [
        ((64, 1000), jq.PER_ROW, "float32"),
        ((2, 9, 300), jq.PER_TENSOR, "bfloat16"),
        ((2, 9, 300), (4, 128), "float16"),
        ((9, 30), jq.PER_COLUMN, "float32"),
        ((300,), (1, 128), "bfloat16"),
        ((3, 0), jq.PER_ROW, "float32"),
        ((0, 8), (1, 4), "float32"),
    ],
    ids=str,
)
def test_every_rule(tpu, shape, group, dtype):
    check_quantize(tpu, data.floats(shape, dtype), data.all_modes(shape, group))


def test_every_float16_with_scales_known_while_tracing(tpu):
    far = {"dtype": "int8", "scale": 1e-5, "zero_point": 2**31 - 77}
    static = [mode for mode in data.RULES.values() if "scale" in mode]
    check_quantize(tpu, data.every_value("float16"), [*static, far, {"dtype": "fp8", "scale": 0}])


def test_every_rule_under_vmap(tpu):
    x = data.floats((40, 3, 100), "float32")
    modes = list(data.RULES.values())
    qs = tpu.call(tpu.jit(jax.vmap(lambda x: [jq.quantize(x, **mode) for mode in modes])), x)
    for mode, q in zip(modes, qs, strict=True):
        examples = [oracle.quantize(example, **mode) for example in x]
        assert_same_bits(q.scale, np.stack([each.scale for each in examples]))
        assert_same_bits(q.values, np.stack([each.values for each in examples]))


def test_special_groups(tpu):
    x = data.floats((9, 16), "float32")
    x[0], x[1], x[2], x[3] = 0, 3, -3, 1e-7
    x[4, 3], x[5, 0], x[6, 1] = np.nan, np.inf, -np.inf
    x[7] = 1e6 + np.arange(16) / 16
    limits = [{"dtype": "fp8", "amax_limit": v} for v in (2, np.array(2.0, "f"), np.array(0, "f"))]
    limits += [{"dtype": "fp8", "group": g, "power_of_two": True} for g in ((1, -1), (1, 8))]
    check_quantize(tpu, x, data.dynamic_modes(jq.PER_ROW) + data.dynamic_modes((1, 8)) + limits)


@pytest.mark.parametrize("producer", data.FUSED)
@pytest.mark.parametrize("dtype", data.FLOATS)
def test_fused_producers(tpu, producer, dtype):
    inputs = data.producer_inputs(producer, (7, 200), dtype)
    check_producer(tpu, producer, inputs, [data.RULES["int8_row"], data.RULES["fp8_row"]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_gate(tpu, dtype):
    gates = data.every_value(dtype)
    with np.errstate(invalid="ignore"):  # float32 subnormals may be flushed
        wide = gates.astype("float32")
        gates = gates[(abs(wide) > 1e-30) & (wide > -70) & (wide < 1e30)].reshape(-1, 1)
    inputs = {"x": gates, "up": np.ones_like(gates)}
    check_producer(tpu, "silu_mul_quantize", inputs, [data.RULES["int8_row"]])


def test_dequantize(tpu):
    q = data.operand((2, 9, 300), "int8", (4, 128), zero_point=True)
    q.zero_point.flat[:3] = -(2**31), 2**31 - 1, 2**24 + 1
    for codes, dtype in ((q, "float32"), (data.operand((5, 40), "fp8"), "bfloat16")):
        got = tpu.call(tpu.jit(lambda q, dtype=dtype: jq.dequantize(q, dtype)), codes)
        assert_same_bits(got, oracle.dequantize(codes, dtype))


@pytest.mark.parametrize("maths", data.MATHS)
@pytest.mark.parametrize("index", [None, 7])
def test_products(tpu, maths, index):
    check_matmul(tpu, maths, 5, 130, 300, data.FLOATS, index=index)


def test_zero_point_whose_product_passes_32_bits(tpu):
    a, b = data.operands("int8_zero_point", 4, 8, 300)
    a.zero_point[:, 0] = 2**31 - 1, -(2**31), 2**24 + 1, 127
    got = tpu.call(tpu.jit(lambda a, b: jq.scaled_matmul(a, jq.pack(b), out_dtype="float32")), a, b)
    assert_product(got, oracle.scaled_matmul(a, b), "float32")


@pytest.mark.parametrize("scheme", data.SCHEMES)
def test_quantize_weight_and_linear(tpu, scheme):
    x, kernel = data.floats((2, 3, 300)), data.floats((300, 130))

    def run(x, kernel):
        w = jq.quantize_weight(kernel, scheme, contract_axes=0)
        return w, jq.linear(x, jq.pack(w), out_dtype="float32")

    w, out = tpu.call(tpu.jit(run), x, kernel)
    assert_same_codes(w, oracle.quantize_weight(kernel.T, scheme))
    group = (1, 128) if scheme == "fp8-block" else (1, -1)
    a = oracle.quantize(x, scheme.removesuffix("-block"), group=group)
    assert relative_error(out, oracle.scaled_matmul(a, w).exact) < 1e-6


def test_vmap_and_gradients_agree_with_the_kernels(tpu):
    def run(inputs):
        w = jq.quantize_weight(inputs["kernel"], "fp8-block", contract_axes=0)
        gradient = jax.grad(lambda x: jq.linear(x, w).astype("float32").sum())(inputs["x"])
        return [gradient, *model.run(**inputs)]

    batch = jax.tree.map(lambda *x: np.stack(x), *tpu.put([model.inputs(0), model.inputs(1)]))
    pairs = zip(tpu.jit(jax.vmap(run))(batch), jax.jit(jax.vmap(run))(batch), strict=True)
    for got, expected in pairs:
        assert relative_error(np.asarray(got), np.asarray(expected, np.float64)) < 1e-3


def test_rocm_gets_it_too(tpu):
    traced = jax.jit(model.run).trace(**tpu.put(model.inputs()))
    assert "custom_call" not in traced.lower(lowering_platforms=("rocm",)).as_text()
