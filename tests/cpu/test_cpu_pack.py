"""Weights that are packed for the CPU, among the frameworks' transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

from support import data
from support.checks import assert_same_bits

pytestmark = pytest.mark.only("cpu")
KINDS = (*data.SCHEMES, *data.FLOATS)


def weight(on, kind, n=136, k=200, stack=()):
    values = on.put(data.summable((*stack, n, k), kind if kind in data.FLOATS else "float32"))
    if kind in data.FLOATS:
        return values
    return jq.quantize(
        values, kind.removesuffix("-block"), group=(128, 128) if "block" in kind else None
    )


def trees(on):
    return jax.tree_util if on.framework == "jax" else pytest.importorskip("torch.utils._pytree")


@pytest.mark.parametrize("kind", ["int8", "fp8", "bfloat16"])
def test_packing_takes_little_more_memory(on, kind):
    values = on.put(np.zeros((4096, 4096), kind.replace("fp8", "float8_e4m3fn")))
    w = (
        values
        if kind in data.FLOATS
        else jq.Quantized(values, on.put(np.ones((4096, 1), "float32")))
    )
    plain, packed = (sum(leaf.nbytes for leaf in trees(on).tree_leaves(t)) for t in (w, jq.pack(w)))
    assert plain <= packed <= 1.1 * plain


@pytest.mark.only("torch")
def test_a_strided_weight_is_packed_as_its_copy_is(on):
    a, b = data.operands("int8_zero_point", 3, 70, 131)
    expected = on.call(jq.scaled_matmul, a, b)
    spaced = on.put(np.repeat(b.values, 2, axis=1))[:, ::2]
    cropped = on.put(np.pad(b.values, ((0, 0), (3, 5))))[:, 3:-5]
    for values in (on.put(b.values.T).T, spaced, cropped):
        packed = jq.pack(jq.Quantized(values, on.put(b.scale)))
        assert_same_bits(on.call(jq.scaled_matmul, a, packed), expected)


@pytest.mark.parametrize("kind", ["int8", "bfloat16"])
def test_a_packed_weight_that_was_cut_is_refused(on, kind):
    cut = trees(on).tree_map(
        lambda leaf: leaf[:2] if leaf.ndim == 3 else leaf, jq.pack(weight(on, kind))
    )
    with pytest.raises(ValueError, match="N = 136 and K = 200, and has been cut"):
        jq.linear(on.put(data.floats((2, 200))), cut)


@pytest.mark.only("torch")
@pytest.mark.parametrize("kind", ["int8", "bfloat16"])
def test_a_weight_that_left_the_cpu_is_refused(on, kind):
    moved = trees(on).tree_map(lambda leaf: leaf.to("meta"), jq.pack(weight(on, kind)))
    with pytest.raises(ValueError, match="packed for the CPU"):
        jq.linear(on.put(data.floats((2, 200))).to("meta"), moved)


@pytest.mark.parametrize("kind", ["int8", "bfloat16"])
def test_a_weight_that_went_to_a_gpu_is_refused(on, find_target, kind):
    gpu = find_target(f"{on.framework}-cuda")
    moved = trees(on).tree_map(lambda leaf: gpu.put(on.get(leaf)), jq.pack(weight(on, kind)))
    with pytest.raises(ValueError, match="packed for the CPU"):
        gpu.jit(jq.linear)(gpu.put(data.floats((2, 200))), moved)


@pytest.mark.only("jax")
def test_lowering_a_cpu_weight_for_a_gpu_is_refused(on):
    traced = jax.jit(jq.linear).trace(data.floats((2, 200)), jq.pack(weight(on, "int8")))
    with pytest.raises(ValueError, match="packed for the CPU"):
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_those_of_the_plain_weight(on, kind):
    stack = weight(on, kind, stack=(2,))
    x, bias = on.put((data.summable((3, 200), "float32"), data.summable((136,), "float32")))
    cotangent = on.put(data.summable((3, 136), "float32", seed=1))

    def gradients(w):
        def loss(x, bias):
            return (jq.linear(x, w, bias, index=1) * cotangent).sum()

        if on.framework == "jax":
            return on.get(jax.jit(jax.grad(loss, (0, 1)))(x, bias))
        leaves = [each.clone().requires_grad_() for each in (x, bias)]
        return on.get(pytest.importorskip("torch").autograd.grad(loss(*leaves), leaves))

    for got, expected in zip(gradients(jq.pack(stack)), gradients(stack), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max())


@pytest.mark.only("jax")
def test_a_float_weight_is_differentiable_through_pack(on):
    x, w = data.summable((3, 200), "float32"), weight(on, "float32")
    got = jax.jit(jax.grad(lambda w: jq.linear(x, jq.pack(w)).sum()))(w)
    assert np.array_equal(got, np.broadcast_to(x.sum(0), w.shape))


@pytest.mark.only("jax")
@pytest.mark.parametrize("kind", ["int8", "fp8-block", "bfloat16"])
def test_vmap_and_scan_over_a_packed_stack(on, kind):
    x, stack = data.summable((2, 3, 200)), weight(on, kind, stack=(2,))
    packed = jq.pack(stack)
    expected = np.stack([jq.linear(x[i], packed, index=i) for i in range(2)])
    assert_same_bits(on.get(jax.vmap(jq.linear)(x, packed)), expected)
    assert_same_bits(on.get(jax.lax.map(lambda own: jq.linear(*own), (x, packed))), expected)
    by_index = jax.vmap(lambda x, i: jq.linear(x, packed, index=i))(x, jnp.arange(2))
    assert_same_bits(on.get(by_index), expected)
    by_row = jax.vmap(lambda x: jq.linear(x, packed, index=1))(x[1])
    assert_same_bits(on.get(by_row), expected[1])


@pytest.mark.only("jax")
@pytest.mark.parametrize("kind", ["int8", "fp8", "bfloat16"])
def test_a_jitted_function_reads_its_packed_argument_in_place(on, kind):
    packed = jq.pack(weight(on, kind, 1024, 1024))
    compiled = jax.jit(jq.linear).lower(data.floats((2, 1024)), packed).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 1024
