"""Grouped-query attention, with rotary positions and a KV cache."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types import Array
from jaxquant.llama._config import Config

KeysAndValues: TypeAlias = tuple[Array, Array]  # each [B, positions, kv_heads, head_dim]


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


def _attention(flash: bool, q: Array, k: Array, v: Array, **options: Any) -> Array:
    if flash:
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)
    wide = [each.astype("float32") for each in (q, k, v)]  # a CPU has no float16 product
    return jax.nn.dot_product_attention(wide[0], wide[1], wide[2], **options).astype(q.dtype)


def _attend_from_one(flash: bool, q: Array, k: Array, v: Array, lengths: Array) -> Array:
    # The heads of a group pose as a sequence, so that their keys and values are read once.
    batch, _, kv_heads, head_dim = k.shape
    q = q.reshape(batch, kv_heads, -1, head_dim).swapaxes(1, 2)
    return _attention(flash, q, k, v, key_value_seq_lengths=lengths).swapaxes(1, 2)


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
    q, k = _rotate(q, rotation), _rotate(k, rotation)
    if past is None:
        return _attention(flash, q, k, v, is_causal=True).reshape(batch, length, -1), (k, v)

    k = jax.lax.dynamic_update_slice_in_dim(past[0], k, position, axis=1)
    v = jax.lax.dynamic_update_slice_in_dim(past[1], v, position, axis=1)
    out = _attend_from_one(flash, q, k, v, jnp.full(batch, position + 1, "int32"))
    return out.reshape(batch, 1, -1), (k, v)
