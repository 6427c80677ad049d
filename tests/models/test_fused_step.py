"""The kernel for a decoding step's attention."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._cli.benchmark.decoder_suite import random_decoder
from jaxquant.decoder import _model
from jaxquant.decoder._config import Config, Routing
from jaxquant.decoder._fused_step import fused_step

from support import data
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
    weights = np.exp(q @ keys.swapaxes(1, 2) / head_dim**0.5, dtype="float64")
    weights /= weights.sum(-1, keepdims=True)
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


CONFIG = Config(64, 256, 384, 2, heads=4, kv_heads=2, head_dim=64, context=32)


def model_and_cache(scheme, config=CONFIG):
    model = dataclasses.replace(random_decoder.__wrapped__(config, scheme), _flash=True)
    past = tuple(jnp.asarray(data.floats((2, 6, 32, 64)) / 4, "bfloat16"))
    return model, [tuple(jnp.copy(each) for each in past) for _ in range(CONFIG.layers)]


def logits(model, past):
    return _model.decode.__wrapped__(model, jnp.arange(3), past, jnp.int32(20))[0]


@pytest.fixture
def as_on_hopper(monkeypatch):
    monkeypatch.setattr(_model, "has_kernel", lambda head_dim: True)
    yield
    _model._run_block.clear_cache()


@pytest.mark.only("cpu")
@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_a_block_is_one_call_on_hopper(on, as_on_hopper, monkeypatch, scheme):
    monkeypatch.setattr(jq, "pack", lambda weight: weight)
    model, past = model_and_cache(scheme)
    arguments = model._blocks[0], *jnp.ones((2, 3, 1, 256), "bfloat16")
    rotation = CONFIG.rotation_at(jnp.arange(1))
    traced = _model._run_block.trace(
        CONFIG, True, True, *arguments, rotation, past[0], jnp.int32(3)
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"custom_call @(\w+)", text) == ["jaxquant_sequence"]
    assert set(re.findall(r"stablehlo\.(\w+)", text)) <= {
        "custom_call",
        "reshape",
        "output_operand_alias",
    }


@pytest.mark.only("cpu")
@pytest.mark.parametrize(("scheme", "calls"), [("fp8", 2), ("bfloat16", 1)])
def test_only_the_router_comes_between_a_sparse_blocks_kernels(
    on, as_on_hopper, monkeypatch, scheme, calls
):
    monkeypatch.setattr(jq, "pack", lambda weight: weight)
    config = CONFIG._replace(model_type="qwen3_moe", routing=Routing(4, 2, 128, normalised=True))
    model, past = model_and_cache(scheme, config)
    text = jax.jit(logits).trace(model, past).lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"custom_call @(jaxquant\w+)", text) == ["jaxquant_sequence"] * calls


def test_transformations_of_a_step_go_through_xlas_attention(on, as_on_hopper):
    model, past = model_and_cache("int8")
    twice = jax.tree.map(lambda array: jnp.stack([array, array]), past)
    mapped = jax.jit(jax.vmap(logits, (None, 0)))(model, twice)
    assert relative_error(np.asarray(mapped[1]), np.asarray(jax.jit(logits)(model, past))) < 0.03

    model, past = model_and_cache("bfloat16")
    gradient = jax.jit(jax.grad(lambda past: logits(model, past).sum()))(past)
    values = np.asarray(gradient[0][1], "float32")
    assert values[:, :20].any(-1).all()
    assert not values[:, 20:].any()
