"""The `Quantized` container, and the forms that scales and dtypes may take."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_same_bits, assert_same_codes
from support.oracle import F32, FP8


def codes(*shape):
    return data.operand(shape, "int8").values


def test_group_constants():
    assert (jq.PER_TENSOR, jq.PER_ROW, jq.PER_COLUMN) == ((-1, -1), (1, -1), (-1, 1))


def test_shape_dtype_and_repr(on):
    q = on.put(data.operand((2, 3, 8), "int8", zero_point=True))
    assert (q.shape, q.dtype) == ((2, 3, 8), on.dtype("int8"))
    assert repr(q) == "Quantized(int8[2, 3, 8], group=(1, -1), with zero point)"


def test_is_immutable(on):
    q = on.put(data.operand((3, 8), "int8"))
    with pytest.raises(AttributeError, match="immutable"):
        q.group = jq.PER_TENSOR
    with pytest.raises(AttributeError, match="immutable"):
        del q.scale


@pytest.mark.only("cpu")
def test_can_be_copied_and_pickled(on):
    expected = data.operand((3, 8), "int8", zero_point=True)
    for q in (copy.deepcopy(on.put(expected)), pickle.loads(pickle.dumps(on.put(expected)))):
        assert_same_codes(on.get(q), expected)


@pytest.mark.parametrize("zero_point", [False, True])
def test_is_a_pytree_that_unflattens_anything(on, zero_point):
    trees = jax.tree_util if on.framework == "jax" else pytest.importorskip("torch.utils._pytree")
    expected = data.operand((3, 8), "int8", (1, 4), zero_point=zero_point)
    q = on.put(expected)
    assert len(trees.tree_leaves(q)) == 2 + zero_point
    assert_same_codes(on.get(trees.tree_map(lambda leaf: leaf, q)), expected)

    names = trees.tree_map(lambda leaf: "leaf", q)
    assert (names.values, names.scale, names.group) == ("leaf", "leaf", (1, 4))
    assert "'leaf'" in repr(names)
    with pytest.raises(TypeError, match=r"q\.scale"):
        jq.dequantize(names)


def test_packed_is_a_pytree(on):
    trees = jax.tree_util if on.framework == "jax" else pytest.importorskip("torch.utils._pytree")
    a, b = data.operands("int8_zero_point", 3, 8, 21)
    rebuilt = trees.tree_map(lambda leaf: leaf, jq.pack(on.put(b)))
    assert_same_bits(on.call(jq.scaled_matmul, a, rebuilt), on.call(jq.scaled_matmul, a, b))


@pytest.mark.parametrize(
    ("shape", "scale_shape", "group", "stored_shape", "stored_group"),
    [
        ((4, 6), (), None, (1, 1), (-1, -1)),
        ((4, 6), (1,), None, (1, 1), (-1, -1)),
        ((4, 6), (1, 1, 1), None, (1, 1), (-1, -1)),
        ((4, 6), (4, 1), None, (4, 1), (1, -1)),
        ((4, 6), (1, 6), None, (1, 6), (-1, 1)),
        ((4, 6), (4, 6), None, (4, 6), (1, 1)),
        ((4, 4), (4,), (1, -1), (4, 1), (1, -1)),
        ((4, 4), (4,), (-1, 1), (1, 4), (-1, 1)),
        ((4, 6), (2,), (-1, 4), (1, 2), (-1, 4)),
        ((4, 6), (1,), (3, 4), (2, 2), (3, 4)),
        ((2, 4, 6), (2, 4, 1), None, (2, 4, 1), (1, -1)),
        ((2, 4, 6), (2, 1, 1), None, (2, 1, 1), (-1, -1)),
        ((2, 4, 6), (6,), (-1, 1), (1, 1, 6), (-1, 1)),
        ((6,), (), None, (1,), (1, -1)),
        ((6,), (6,), None, (6,), (1, 1)),
        ((6,), (2,), (128, 4), (2,), (1, 4)),
    ],
    ids=str,
)
def test_scale_shapes(on, shape, scale_shape, group, stored_shape, stored_group):
    scale = np.arange(1, 1 + np.prod(scale_shape), dtype=F32).reshape(scale_shape)
    stored = np.resize(scale, stored_shape)
    q = on.call(jq.Quantized, codes(*shape), scale, group=group)
    assert_same_codes(q, oracle.Codes(codes(*shape), stored, None, stored_group))

    x = data.floats(shape)
    expected = oracle.quantize(x, "int8", scale=stored, group=stored_group)
    assert_same_codes(on.call(jq.quantize, x, "int8", scale=scale, group=group), expected)


@pytest.mark.parametrize(
    "scale", [2, 2.0, np.float32(2), np.array(2, "float16"), np.array([2], "bfloat16")], ids=repr
)
@pytest.mark.parametrize("zero_point", [3, np.array([3], np.int32)], ids=repr)
def test_one_number_serves_every_group(on, scale, zero_point):
    q = on.call(jq.Quantized, codes(4, 6), scale, zero_point=zero_point, group=jq.PER_ROW)
    assert_same_bits(q.scale, np.full((4, 1), 2, F32))
    assert_same_bits(q.zero_point, np.full((4, 1), 3, np.int32))


def test_every_spelling_of_a_dtype(on):
    x = data.floats((3, 8))
    name = "float8_e4m3fn"
    for dtype in ("fp8", name, FP8, jnp.float8_e4m3fn, on.dtype(name)):
        assert on.call(jq.quantize, x, dtype).values.dtype == FP8
    for dtype in ("int8", np.int8, np.dtype("int8"), jnp.int8, on.dtype("int8")):
        assert on.call(jq.quantize, x, dtype).values.dtype == np.int8
    for dtype in ("bfloat16", jnp.bfloat16, on.dtype("bfloat16")):
        assert on.call(jq.dequantize, data.operand((3, 8), "int8"), dtype).dtype == x.dtype


def test_the_group_as_written_picks_the_fp8_rule(on):
    x = np.full((1, 8), 1e-8, F32)
    scales = [on.call(jq.quantize, x, "fp8", group=g).scale.item() for g in ((1, -1), (1, 8))]
    assert scales == [F32(1) / F32(448 * 512), F32(1e-8) / F32(448)]
