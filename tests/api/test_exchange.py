"""`to_jax` and `to_torch`."""

import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_same_bits, assert_same_codes
from support.layouts import LAYOUTS, view_of

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.only("torch")


@pytest.fixture
def on_jax(on, find_target):
    return find_target(f"jax-{on.platform}")


@pytest.mark.parametrize("rule", ["int8_row_zero_point", "fp8_tensor", "fp8_group128"])
@pytest.mark.parametrize("shape", [(3, 300), (1, 300), (300,), (0, 8)], ids=str)
def test_both_ways_without_a_copy(on, on_jax, rule, shape):
    x = data.floats(shape)
    expected = oracle.quantize(x, **data.RULES[rule])
    from_torch, from_jax = (jq.quantize(each.put(x), **data.RULES[rule]) for each in (on, on_jax))
    assert jq.to_torch(from_torch) is from_torch
    assert jq.to_jax(from_jax) is from_jax
    for tensors, arrays in ((from_torch, jq.to_jax(from_torch)), (jq.to_torch(from_jax), from_jax)):
        assert_same_codes(on.get(tensors), expected)
        assert_same_codes(on_jax.get(arrays), expected)
        assert_same_bits(on_jax.get(jq.dequantize(arrays)), oracle.dequantize(expected))
        for tensor, array in zip(jax.tree.leaves(tensors), jax.tree.leaves(arrays), strict=True):
            assert not x.size or tensor.data_ptr() == array.unsafe_buffer_pointer()


@pytest.mark.only("cuda")
def test_jax_waits_for_a_busy_torch_stream(on, on_jax):
    old, x = data.floats((64, 512)), data.floats((64, 512), seed=1)
    tensors = on.put([old, x])
    with torch.cuda.stream(torch.cuda.Stream()):
        jq.dequantize(jq.to_jax(jq.quantize(tensors[0], "int8"))).block_until_ready()
        torch.cuda._sleep(200_000_000)
        got = jq.dequantize(jq.to_jax(jq.quantize(tensors[1], "int8")))
    assert_same_bits(on_jax.get(got), oracle.dequantize(oracle.quantize(x, "int8")))


@pytest.mark.only("cuda")
def test_torch_waits_for_a_busy_jax_stream(on, on_jax):
    @jax.jit
    def slowly(x, zeros):
        zeros = jax.lax.fori_loop(0, 50, lambda _, z: z @ z, zeros)
        return jq.quantize(x + zeros[0, 0].astype(x.dtype), "int8")

    zeros = jnp.zeros((4096, 4096), device=on_jax.device)
    for seed in range(2):
        x = data.floats((64, 512), seed=seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            q = jq.to_torch(slowly(on_jax.put(x), zeros))
            got = on.get(jq.dequantize(q))
        assert_same_bits(got, oracle.dequantize(oracle.quantize(x, "int8")))


def test_what_cannot_be_shared_is_refused(on, on_jax):
    codes = data.operand((8, 32), "int8")
    q = on.put(codes)
    with pytest.raises(TypeError, match="no gradient"):
        jq.to_jax(jq.Quantized(q.values, q.scale.clone().requires_grad_()))
    with pytest.raises(TypeError, match="traced"):
        jax.jit(jq.to_torch)(on_jax.put(codes))
    with pytest.raises(TypeError, match="must be a Quantized"):
        jq.to_jax(q.values)
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    with pytest.raises(ValueError, match="2 devices"):
        jq.to_torch(jax.device_put(on_jax.put(codes), jax.NamedSharding(mesh, jax.P("rows"))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views(on, on_jax, layout):
    codes = data.operand((8, 32), "int8")
    q = jq.Quantized(view_of(on, layout, codes.values), view_of(on, layout, codes.scale))
    assert_same_bits(on_jax.get(jq.dequantize(jq.to_jax(q))), oracle.dequantize(codes))
