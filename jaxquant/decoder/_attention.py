"""Grouped-query attention, with rotary positions and a KV cache."""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxquant._basics.types import Array
from jaxquant.decoder._config import Config
from jaxquant.decoder._fused_step import fused_step
from jaxquant.decoder._linear import rms_norm
from jaxquant.decoder._rope import Rotation, rotate

# Each is [B * kv_heads, positions, head_dim]. Given a batch axis of 1, XLA copies it on a CPU.
KeysAndValues: TypeAlias = tuple[Array, Array]

_CHUNK = 128  # positions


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


def _as_cached(heads: Array) -> Array:
    return heads.swapaxes(1, 2).reshape(-1, heads.shape[1], heads.shape[3])


class Attention(NamedTuple):
    """A block's attention. Each method takes `qkv` `[B, T, all heads * head_dim]`."""

    config: Config
    flash: bool
    window: int | None  # how many tokens each one sees, its own included
    head_norms: tuple[Array, Array] | None
    rotation: Rotation

    def whole(self, qkv: Array) -> tuple[Array, KeysAndValues]:
        """Attends over a whole sequence."""
        q, k, v = self._heads(qkv)
        window = self.window if self.window and self.window < qkv.shape[1] else None
        out = jax.nn.dot_product_attention(
            q,
            k,
            v,
            is_causal=self.config.causal,
            local_window_size=(window - 1, 0) if window else None,
            implementation="cudnn" if self.flash else "xla",
        )
        return out.reshape(*qkv.shape[:2], -1).astype(qkv.dtype), (_as_cached(k), _as_cached(v))

    def step(self, qkv: Array, past: KeysAndValues, position: Array) -> tuple[Array, KeysAndValues]:
        """Attends from one token at `position`, which it adds to the cache."""
        q, k, v = self._heads(qkv)
        present = (
            jax.lax.dynamic_update_slice_in_dim(past[0], _as_cached(k), position, axis=1),
            jax.lax.dynamic_update_slice_in_dim(past[1], _as_cached(v), position, axis=1),
        )
        out = _attend_from_one(q, *present, position, self._step_window)
        return out.reshape(len(qkv), 1, -1).astype(qkv.dtype), present

    def fused_step(
        self, qkv: Array, past: KeysAndValues, position: Array
    ) -> tuple[Array, KeysAndValues]:
        """The same as one kernel, on Hopper."""
        operands = qkv, past, self.rotation, position, self.head_norms
        return fused_step(*operands, window=self._step_window, eps=self.config.eps)

    @property
    def _step_window(self) -> int | None:
        return self.window or self.config.cache_window

    def _heads(self, qkv: Array) -> list[Array]:
        config = self.config
        heads = qkv.reshape(*qkv.shape[:2], -1, config.head_dim)
        q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=2)
        if self.head_norms:
            q_norm, k_norm = self.head_norms
            q, k = rms_norm(q, q_norm, config.eps), rms_norm(k, k_norm, config.eps)
        dtype = attention_dtype(self.flash, qkv.dtype)
        return [a.astype(dtype) for a in (rotate(q, self.rotation), rotate(k, self.rotation), v)]
