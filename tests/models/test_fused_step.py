"""The kernel for a decoding step's attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant.llama import _attention
from jaxquant.llama._config import Config
from jaxquant.llama._fused_step import fused_step

from support.checkpoints import log_softmax
from support.checks import relative_error

pytestmark = pytest.mark.only("jax")


def exact_step(heads, keys, values, angles, position, norms, window):
    batch, (groups, _, head_dim) = len(heads), keys.shape
    q, k, v = np.split(heads, [-2 * groups // batch, -groups // batch], axis=1)
    if norms:
        q, k = (
            x * w / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1)
            for x, w in zip((q, k), norms, strict=True)
        )
    turned = (
        (x[..., : head_dim // 2] + 1j * x[..., head_dim // 2 :]) * np.exp(1j * angles)
        for x in (q, k)
    )
    q, k = (np.concatenate([x.real, x.imag], -1).reshape(groups, -1, head_dim) for x in turned)
    seen = slice(max(position + 1 - (window or position + 1), 0), position)
    keys = np.concatenate([keys[:, seen], k], axis=1)
    values = np.concatenate([values[:, seen], v.reshape(k.shape)], axis=1)
    weights = np.exp(log_softmax(q @ keys.swapaxes(1, 2) / head_dim**0.5))
    return (weights @ values).reshape(batch, 1, -1), keys[:, -1], values[:, -1]


@pytest.mark.only("cuda")
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "head_dim", "capacity", "window", "normed", "dtype"),
    [
        (1, 32, 8, 128, 320, None, False, "bfloat16"),
        (35, 8, 8, 128, 500, None, True, "float16"),
        (2, 16, 2, 128, 4001, None, True, "bfloat16"),
        (3, 22, 2, 64, 2000, 1000, True, "bfloat16"),
        (2, 9, 3, 64, 19, 5, False, "float16"),
    ],
)
def test_the_kernel_matches_numpy(
    on, batch, heads, kv_heads, head_dim, capacity, window, normed, dtype
):
    random = np.random.default_rng(0)

    def floats(*shape):
        return random.normal(size=shape).astype(jnp.dtype(dtype)).astype("float32")

    def put(*arrays):
        return tuple(jnp.asarray(array, dtype) for array in arrays)

    qkv, angles = floats(batch, heads + 2 * kv_heads, head_dim), floats(head_dim // 2)
    norms = (floats(head_dim), floats(head_dim)) if normed else ()
    step = jax.jit(functools.partial(fused_step, window=window, eps=0.1))
    for position in (0, 1, 15, 16, capacity // 2, capacity - 1):
        past = floats(2, batch * kv_heads, capacity, head_dim)
        past[:, :, position:] = np.nan  # which must not be read
        operands = put(*past), (np.cos(angles), np.sin(angles)), position, put(*norms)
        out, present = step(*put(qkv.reshape(batch, 1, -1)), *operands)
        out, present = np.asarray(out, "float32"), np.asarray(present, "float32")
        expected = exact_step(qkv, *past, angles, position, norms, window)
        for found, exact in zip((out, *present[:, :, position]), expected, strict=True):
            assert relative_error(found, exact) < 2 * float(jnp.finfo(dtype).eps)
        past[:, :, position] = present[:, :, position]
        np.testing.assert_array_equal(present, past)


def test_a_step_is_one_kernel_and_has_xlas_gradient(monkeypatch):
    monkeypatch.setattr(_attention, "has_kernel", lambda head_dim: True)
    config = Config(8, 8, 8, 1, heads=4, kv_heads=2, head_dim=64, context=16)
    qkv, cached = jnp.ones((1, 1, 512), "bfloat16"), jnp.ones((2, 16, 64), "bfloat16")

    def step(qkv, position):
        rotation = _attention.rotation_at(config, position[None])
        return _attention.attend(config, True, qkv, rotation, (cached, cached), position)[0].sum()

    text = jax.jit(step).trace(qkv, 3).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jaxquant_decode_attention") == 1
    assert "dot_general" not in text
    assert jax.jit(jax.grad(step))(qkv, 3)[0, 0, 384:].all()
