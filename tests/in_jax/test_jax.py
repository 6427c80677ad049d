"""The primitives under JAX's transformations."""

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import _core

from support import data, model, oracle
from support.checks import assert_same_bits, assert_same_codes

pytestmark = pytest.mark.only("jax")


def assert_all_same(got, expected):
    for array, wanted in zip(got, expected, strict=True):
        assert_same_bits(array, wanted)


def test_eager_jit_and_eval_shape_agree(on):
    inputs = on.put(model.inputs())
    eager = on.get(model.run(**inputs))
    assert_all_same(on.get(jax.jit(model.run)(**inputs)), eager)
    with jax.disable_jit():
        assert_all_same(on.get(model.run(**inputs)), eager)
    specs = jax.eval_shape(model.run, **inputs)
    assert [(s.shape, s.dtype) for s in specs] == [(x.shape, x.dtype) for x in eager]


@pytest.mark.only("cuda")
@pytest.mark.parametrize("rows", [5, 200])
def test_inside_command_buffers(on, rows):
    """The first call records the commands; later ones replay them on other data."""
    captured = jax.jit(model.run, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    for seed in range(4):
        inputs = model.inputs(seed, rows)
        assert_all_same(on.call(captured, **inputs), on.call(model.run, **inputs))


def test_numpy_arrays_count_as_jax_arrays(on):
    x, w = data.floats((4, 32)), data.operand((8, 32), "int8")
    assert_same_codes(on.get(jq.quantize(x, "fp8")), oracle.quantize(x, "fp8"))
    assert_same_codes(on.get(jq.Quantized(w.values, w.scale)), w)
    assert_same_bits(
        on.get(jq.linear(x, jq.Quantized(w.values, w.scale))), on.call(jq.linear, x, w)
    )


def test_quantized_crosses_jit_both_ways(on):
    x = data.floats((4, 256))
    q = jax.jit(lambda x: jq.quantize(x, "fp8", group=(1, 128)))(on.put(x))
    expected = oracle.dequantize(oracle.quantize(x, "fp8", group=(1, 128)))
    assert_same_bits(on.get(jax.jit(jq.dequantize)(q)), expected)


def test_operands_that_xla_would_lay_out_otherwise(on):
    x = data.floats((40, 24))
    got = on.call(jax.jit(lambda x: jq.quantize(x.T, "int8").values.T), x)
    assert_same_bits(got, oracle.quantize(x.T, "int8").values.T)


def test_64_bit_mode(on):
    x, stack = data.floats((4, 32)), data.operand((3, 8, 32), "int8")
    expected = on.call(jq.linear, x, data.layer_of(stack, 2), scale=0.05, zero_point=3)
    with jax.enable_x64(True):
        index = np.array(2**40, np.int64)
        got = on.call(jq.linear, x, stack, scale=0.05, zero_point=3, index=index)
    assert_same_bits(got, expected)


def test_gradient_is_an_error_and_not_zero(on):
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda x: jq.dequantize(jq.quantize(x, "int8")).sum())(on.put(data.floats((2, 8))))


@pytest.mark.only("cuda")
def test_result_stays_on_the_device_of_the_input(on, find_target):
    cpu = find_target("jax-cpu")  # while the GPU is the default
    x = data.floats((4, 32))
    for mode in (data.RULES["int8_row"], data.RULES["int8_static_zero_point"]):
        assert_same_codes(cpu.call(jq.quantize, x, **mode), oracle.quantize(x, **mode))


@pytest.mark.skipif(_core.cuda_version is not None, reason="this build has GPU kernels")
def test_build_without_gpu_kernels_says_how_to_get_them():
    traced = jax.jit(lambda x: jq.quantize(x, "int8")).trace(data.floats((2, 8)))
    with pytest.raises(ValueError, match="rebuild"):
        traced.lower(lowering_platforms=("cuda",))


def test_a_new_amax_limit_compiles_nothing(on, caplog):
    x = on.put(np.full((3, 29), 100, np.float32))
    with jax.log_compiles():
        jq.quantize(x, "int8", amax_limit=0.5)
        assert "Compiling" in caplog.text
        caplog.clear()
        for limit in (0.25, 3, 7.5):
            scale = on.get(jq.quantize(x, "int8", amax_limit=limit)).scale
            assert (scale == np.float32(limit) / np.float32(127)).all()
    assert "Compiling" not in caplog.text
