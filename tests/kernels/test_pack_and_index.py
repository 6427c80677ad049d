"""Packed weights, and stacks of weights that are read in place."""

import jax
import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_product, assert_same_bits, check_matmul


@pytest.mark.parametrize("maths", data.MATHS)
@pytest.mark.parametrize("shape", [(3, 131, 491), (130, 136, 576), (40, 24, 121)], ids=str)
def test_packed_weight_gives_the_same_bits(on, shape, maths):
    m, n, k = shape
    a, b = on.put(data.operands(maths, m, n, k))
    x, bias = on.put((data.floats((m, k)), data.floats((n,))))
    options = {"out_dtype": "float32", "fast_accum": maths == "fp8_fast"}

    @on.jit
    def products(a, x, w, bias):
        return [jq.scaled_matmul(a, w, bias, **options), jq.linear(x, w, bias, **options)]

    packed, plain = (on.get(products(a, x, w, bias)) for w in (jq.pack(b), b))
    for got, expected in zip(packed, plain, strict=True):
        assert_same_bits(got, expected)


def test_packed_describes_the_weight(on):
    packed = jq.pack(on.put(data.operand((24, 41), "int8")))
    assert (packed.shape, packed.dtype) == ((24, 41), on.dtype("int8"))
    assert repr(packed) == "Packed(int8[24, 41])"
    assert jq.pack(packed) is packed


@pytest.mark.parametrize("maths", data.MATHS)
@pytest.mark.parametrize("shape", [(2, 200, 272), (5, 131, 491), (130, 136, 576)], ids=str)
def test_index_picks_a_matrix(on, shape, maths):
    check_matmul(on, maths, *shape, index=1)


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("k", [48, 41])
def test_index_is_clamped(on, k, packed):
    a, stack = data.operands("int8_zero_point", 4, 24, k, stack=(3,))
    b = jq.pack(on.put(stack)) if packed else stack
    typed = [(-1, "int32"), (3, "int32"), (2**31 - 1, "int32"), (1, "int8"), (2**32 - 1, "uint32")]
    if on.framework == "torch":
        typed += [(1, "int64"), (2**40, "int64"), (-(2**40), "int64")]
    for index in (0, 2, -5, 2**40, *(np.array(value, dtype) for value, dtype in typed)):
        expected = oracle.scaled_matmul(a, data.layer_of(stack, min(max(int(index), 0), 2)))
        assert_product(on.call(jq.scaled_matmul, a, b, index=index), expected, "bfloat16")


@pytest.mark.only("jax")
def test_numpy_int64_index_is_clamped_before_jax_narrows_it(on):
    a, stack = data.operands("int8", 4, 24, 48, stack=(3,))
    got = jq.scaled_matmul(on.put(a), on.put(stack), index=np.array(2**32, np.int64))
    assert_product(on.get(got), oracle.scaled_matmul(a, data.layer_of(stack, 2)), "bfloat16")


@pytest.mark.parametrize("scale_shape", [(1, 1, 1), (3, 1, 1), (1, 24, 1)], ids=str)
def test_stack_may_share_scales(on, scale_shape):
    a, stack = data.operands("fp8", 4, 24, 48, stack=(3,))
    scale = data.operand(scale_shape, "fp8").scale
    stack = stack._replace(scale=scale, group=jq.PER_ROW if scale_shape[1] > 1 else jq.PER_TENSOR)
    layer = stack._replace(values=stack.values[2], scale=scale[-1])
    got = on.call(jq.scaled_matmul, a, stack, index=2)
    assert_product(got, oracle.scaled_matmul(a, layer), "bfloat16")


@pytest.mark.parametrize("maths", ["int8", "fp8", "fp8_block"])
def test_linear_with_index(on, maths):
    x, (_, stack) = data.floats((5, 272)), data.operands(maths, 1, 136, 272, stack=(3,))
    got = on.call(jq.linear, x, stack, index=np.array(2, np.int32))
    assert_same_bits(got, on.call(jq.linear, x, data.layer_of(stack, 2)))


@pytest.mark.only("jax")
def test_scan_over_a_stack_copies_no_matrix(on):
    x, stack = data.floats((2, 1024)), data.operand((3, 1024, 1024), "int8")

    def layers(x, stack):
        return jax.lax.fori_loop(0, 3, lambda i, x: jq.linear(x, stack, index=i), x)

    compiled = jax.jit(layers).lower(*on.put((x, stack))).compile()
    expected = x
    for index in range(3):
        expected = on.call(jq.linear, expected, data.layer_of(stack, index))
    assert_same_bits(on.call(compiled, x, stack), expected)
    assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 1024


@pytest.mark.parametrize("maths", ["int8_zero_point", "fp8", "fp8_block"])
@pytest.mark.parametrize("shape", [(3, 16, 16), (3, 130, 256), (3, 24, 41)], ids=str)
def test_a_packed_weight_outlives_its_source(on, shape, maths):
    a, b = on.put(data.operands(maths, *shape))
    expected = on.call(jq.scaled_matmul, a, b)
    packed = [jq.pack(b)]
    if isinstance(b.values, jax.Array):
        packed.append(jax.jit(jq.pack)(b))
        jax.jit(lambda b: jax.tree.map(lambda leaf: leaf * 0, b), donate_argnums=0)(b)
        assert b.values.is_deleted()
    else:
        b.values.zero_()
        b.scale.zero_()
    for each in packed:
        assert_same_bits(on.call(jq.scaled_matmul, a, each), expected)
