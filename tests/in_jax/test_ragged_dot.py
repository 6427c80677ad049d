"""`ragged_dot`, beside `lax.ragged_dot` of the rounded operands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq

from support import data, experts, oracle
from support.checks import assert_same_bits, relative_error

pytestmark = pytest.mark.only("jax")

M, E, K, N = 40, 4, 140, 130
SIZES = np.array([21, 0, 3, 9], np.int32)


def operands(dtype="float32"):
    return data.floats((M, K), dtype), data.floats((E, K, N), dtype)


@functools.partial(jax.jit, static_argnums=0)
def value_and_gradients(function, lhs, rhs, sizes, g):
    with jax.default_matmul_precision("highest"):
        out, pull_back = jax.vjp(lambda lhs, rhs: function(lhs, rhs, sizes), lhs, rhs)
        return out, *pull_back(g)


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_value_and_gradients_are_those_of_the_rounded_operands(on, scheme):
    (lhs, rhs), g = operands(), data.floats((M, N), "float32")
    w = oracle.quantize_weight(rhs.swapaxes(1, 2), scheme)
    rounded = oracle.dequantize(experts.quantize_for(lhs, w)), oracle.dequantize(w).swapaxes(1, 2)
    expected = on.call(value_and_gradients, lax.ragged_dot, *rounded, SIZES, g)
    lhs[SIZES.sum() :], g[SIZES.sum() :] = np.nan, np.nan
    ours = functools.partial(jq.ragged_dot, scheme=scheme)
    got = on.call(value_and_gradients, ours, lhs, rhs, SIZES, g)
    narrow_sums = on.platform != "cpu" and scheme != "int8"
    for array, wanted, error in zip(got, expected, (1e-3 * narrow_sums, 0, 0), strict=True):
        assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype)
        assert relative_error(array, wanted) < 1e-5 + error
        assert not array[wanted == 0].any()


def test_is_ragged_linear_with_the_weights_of_its_scheme(on):
    lhs, rhs, sizes = on.put((*operands("bfloat16"), SIZES))
    w = jq.quantize_weight(rhs, "fp8", contract_axes=1, batch_axes=0)
    got = jq.ragged_dot(lhs, rhs, sizes, "highest", jnp.float32, group_offset=None)
    assert_same_bits(*on.get((got, jq.ragged_linear(lhs, w, sizes, out_dtype="float32"))))


def test_the_gradient_of_weights_that_a_batch_shares_is_a_sum(on):
    lhs, rhs = data.floats((2, 9, 16), "float32"), data.floats((3, 16, 8), "float32")
    sizes = np.array([[4, 0, 4], [1, 8, 0]], np.int32)
    mapped = jax.vmap(functools.partial(jq.ragged_dot, scheme="int8"), (0, None, 0))
    got = on.call(value_and_gradients, mapped, lhs, rhs, sizes, np.ones((2, 9, 8), np.float32))[2]
    x = oracle.dequantize(oracle.quantize(lhs, "int8"))
    sums = [x[0, :4].sum(0) + x[1, 0], x[1, 1:].sum(0), x[0, 4:8].sum(0)]
    assert relative_error(got, np.broadcast_to(np.array(sums)[..., None], rhs.shape)) < 1e-5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lhs", np.zeros((2, M, K), np.float32)),
        ("rhs", np.zeros((E, N, K), np.float32)),
        ("rhs", np.zeros((E, K, N), np.int8)),
        ("group_sizes", SIZES[1:]),
        ("group_sizes", SIZES.astype(np.float32)),
        ("group_offset", SIZES[:1]),
        ("scheme", "int4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named(on, name, value):
    arguments = dict(zip(("lhs", "rhs", "group_sizes"), (*operands(), SIZES), strict=True))
    with pytest.raises((TypeError, ValueError), match=name):
        on.call(jq.ragged_dot, **arguments | {name: value})
