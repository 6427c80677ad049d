"""Grouped-query attention, with rotary positions and a KV cache."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._basics.types import Array
from jaxquant.llama._config import Config

# Each is [B * kv_heads, positions, head_dim]. Given a batch axis of 1, XLA copies it on a CPU.
KeysAndValues: TypeAlias = tuple[Array, Array]

_CHUNK = 128  # positions


def _frequencies(config: Config) -> Array:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if config.rope_scaling is None:
        return frequencies
    factor, low, high, trained_context = config.rope_scaling
    turns = trained_context * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def rotation_at(config: Config, positions: Array) -> tuple[Array, Array]:
    """Cosines and sines, each `[1, T, 1, head_dim / 2]`."""
    angles = jnp.outer(positions.astype("float32"), _frequencies(config).astype("float32"))
    angles = angles[None, :, None, :]
    # XLA would otherwise work them out again for every head of every layer.
    rotation: tuple[Array, Array] = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    return rotation


def _rotate(x: Array, rotation: tuple[Array, Array]) -> Array:
    cos, sin = rotation
    first, second = jnp.split(x.astype("float32"), 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


def has_flash_attention(config: Config, like: Array) -> bool:
    """Whether cuDNN takes this model, in the dtype and on the device of `like`."""
    device = next(iter(like.devices()))
    return bool(
        "cuda" in device.client.platform_version.lower()
        and float(device.compute_capability) >= 8
        and like.dtype.itemsize == 2
        and config.head_dim % 8 == 0
        and config.head_dim <= 128
    )


def attention_dtype(flash: bool, dtype: Any) -> Any:
    """Also the cache's. A CPU would widen the whole of a 16-bit cache at every step."""
    return dtype if flash else jnp.float32


def _scores(q: Array, k: Array, seen: Array) -> Array:
    scores = jnp.einsum("ghd,gsd->ghs", q, k, preferred_element_type="float32")
    return jnp.where(seen.reshape(1, 1, -1), scores * q.shape[-1] ** -0.5, -jnp.inf)


def _attend_at_once(q: Array, k: Array, v: Array, first: Array, last: Array) -> Array:
    positions = jnp.arange(k.shape[1])
    weights = jax.nn.softmax(_scores(q, k, (first <= positions) & (positions <= last)))
    return jnp.einsum("ghs,gsd->ghd", weights.astype(v.dtype), v)


@jax.custom_jvp
def _attend_in_chunks(q: Array, k: Array, v: Array, first: Array, last: Array) -> Array:
    """An online softmax, which reads only the chunks of the cache that are in use."""

    def add_chunk(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_max, total, out = sums
        start = jnp.minimum(index * _CHUNK, k.shape[1] - _CHUNK)  # the last chunk may overlap
        keys, values = (jax.lax.dynamic_slice_in_dim(a, start, _CHUNK, axis=1) for a in (k, v))
        positions = start + jnp.arange(_CHUNK)
        seen = (jnp.maximum(first, index * _CHUNK) <= positions) & (positions <= last)
        scores = _scores(q, keys, seen)
        new_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_max), jnp.exp(old_max - new_max)
        total = total * decay + weights.sum(-1, keepdims=True)
        return new_max, total, out * decay + jnp.einsum("ghs,gsd->ghd", weights, values)

    zeros = jnp.zeros_like(q[..., :1], "float32")
    empty = zeros - jnp.inf, zeros, jnp.zeros_like(q, "float32")
    _, total, out = jax.lax.fori_loop(first // _CHUNK, last // _CHUNK + 1, add_chunk, empty)
    return (out / total).astype(v.dtype)


# A loop of unknown length has no gradient of its own.
_attend_in_chunks.defjvp(functools.partial(jax.jvp, _attend_at_once))


def _attend_from_one(q: Array, k: Array, v: Array, position: Array, window: int | None) -> Array:
    groups, capacity, head_dim = k.shape
    last = jnp.asarray(position, "int32")
    first = jnp.maximum(last + 1 - window, 0) if window and window < capacity else jnp.int32(0)
    operands = q.reshape(groups, -1, head_dim), k, v, first, last
    if capacity <= 4 * _CHUNK:
        return _attend_at_once(*operands)
    # On a GPU, each turn of such a loop would wait for the host.
    return jax.lax.platform_dependent(*operands, cpu=_attend_in_chunks, default=_attend_at_once)


def attend(
    config: Config,
    flash: bool,
    qkv: Array,
    rotation: tuple[Array, Array],
    past: KeysAndValues | None,
    position: Array,
) -> tuple[Array, KeysAndValues]:
    """Attends over a whole sequence; or, given `past`, from one token at `position`."""
    batch, length, _ = qkv.shape
    heads = qkv.reshape(batch, length, -1, config.head_dim)
    q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=2)
    dtype = attention_dtype(flash, qkv.dtype)
    q, k, v = (each.astype(dtype) for each in (_rotate(q, rotation), _rotate(k, rotation), v))
    cached = -1, length, config.head_dim
    present = k.swapaxes(1, 2).reshape(cached), v.swapaxes(1, 2).reshape(cached)
    if past is None:
        kernel: Any = "cudnn" if flash else "xla"
        out = jax.nn.dot_product_attention(q, k, v, is_causal=config.causal, implementation=kernel)
    else:
        present = (
            jax.lax.dynamic_update_slice_in_dim(past[0], present[0], position, axis=1),
            jax.lax.dynamic_update_slice_in_dim(past[1], present[1], position, axis=1),
        )
        out = _attend_from_one(q, *present, position, config.window)
    return out.reshape(batch, length, -1).astype(qkv.dtype), present
