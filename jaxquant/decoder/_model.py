"""The decoder."""

import functools
import operator
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._basics.types import INTEGERS, Array, check_dtype
from jaxquant._jax.sequence import in_sequence
from jaxquant._jax.shortcut import with_shortcut
from jaxquant.decoder._attention import KeysAndValues
from jaxquant.decoder._block import Block, run_block
from jaxquant.decoder._config import Config
from jaxquant.decoder._fused_step import has_kernel
from jaxquant.decoder._linear import Linear, add_rms_norm


# Unrolled, so that blocks may differ in scheme; jitted, so that those alike are traced once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_block(config: Config, flash: bool, decoding: bool, *arguments: Any) -> Any:
    usual = functools.partial(run_block, config, flash)
    if not (decoding and flash and has_kernel(config.head_dim)):
        return usual(*arguments)
    fused = in_sequence(functools.partial(usual, fused=True), "cuda")
    return with_shortcut(usual, fused, *arguments)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Cache:
    """The keys and values of the first `length` tokens. `Decoder.prefill` makes one."""

    _blocks: list[KeysAndValues]
    length: int

    @property
    def capacity(self) -> int:
        return int(self._blocks[0][0].shape[1])

    def __repr__(self) -> str:
        return f"Cache({self.length} of {self.capacity} tokens)"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Decoder:
    """What `load` returns. It is a pytree: pass it to a jitted function as an argument."""

    _embedding: Array
    _blocks: tuple[Block, ...]
    _norm: Array
    _head: Linear
    _config: Config = field(metadata={"static": True})
    _flash: bool = field(metadata={"static": True})

    def __call__(self, token_ids: Any) -> Array:
        """Float32 logits `[B, T, V]` for token ids `[B, T]`."""
        return _all_logits(self, self._check_tokens(token_ids, "B", "T"))

    def prefill(self, token_ids: Any, capacity: int) -> tuple[Array, Cache]:
        """Reads a prompt `[B, T]`. Returns the logits `[B, V]` that follow it, and a cache with
        room for `capacity` tokens, the prompt's included.
        """
        tokens = self._check_tokens(token_ids, "B", "T")
        length, capacity = tokens.shape[1], operator.index(capacity)
        if not length <= capacity <= self._config.context:
            raise ValueError(
                f"capacity must be from the prompt's {length} tokens to the context's "
                f"{self._config.context}, got {capacity}"
            )
        logits, blocks = prefill(self, tokens, capacity)
        return logits, Cache(blocks, length)

    def decode(self, token_ids: Any, cache: Cache) -> tuple[Array, Cache]:
        """Reads one more token `[B]`. Returns the logits `[B, V]` that follow it, and the new
        cache, which takes over the memory of the old one.
        """
        tokens = self._check_tokens(token_ids, "B")
        self._check_cache(cache)
        if len(tokens) != (batch := len(cache._blocks[0][0]) // self._config.kv_heads):
            raise ValueError(f"token_ids must have the cache's batch of {batch}, got {len(tokens)}")
        if not isinstance(cache.length, jax.core.Tracer) and cache.length >= cache.capacity:
            raise ValueError(f"cache is full, at {cache.capacity} tokens: raise prefill's capacity")
        logits, blocks = decode(self, tokens, cache._blocks, cache.length)
        return logits, Cache(blocks, cache.length + 1)

    def __repr__(self) -> str:
        config = self._config
        return f"{config.architecture.name}({config.layers} layers of width {config.width})"

    def _check_cache(self, cache: Cache) -> None:
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must be what prefill returned, got {type(cache).__name__}")
        keys = cache._blocks[0][0]
        if (
            not isinstance(keys, jax.core.Tracer)
            and isinstance(keys, jax.Array)
            and keys.is_deleted()
        ):
            raise ValueError(
                "cache is spent: decode has reused its memory, so pass the cache that it returned. "
                "To keep an earlier one, copy it first with copy.deepcopy"
            )
        config, (groups, _, head_dim) = self._config, keys.shape
        same_heads = head_dim == config.head_dim and groups % config.kv_heads == 0
        if len(cache._blocks) != config.layers or not same_heads:
            raise ValueError("cache comes from a model of another shape")

    def _check_tokens(self, token_ids: Any, *axes: str) -> Array:
        # Ids on the device are not waited for. A bad one there gives NaN.
        on_host = not isinstance(token_ids, jax.Array)
        tokens = _as_array(token_ids) if on_host else token_ids
        if tokens.ndim != len(axes) or 0 in tokens.shape:
            wanted = ", ".join(axes)
            raise ValueError(f"token_ids must be [{wanted}] and not empty, got {tokens.shape}")
        check_dtype("token_ids", tokens.dtype, INTEGERS)
        vocabulary, context = self._config.vocabulary, self._config.context
        if "T" in axes and tokens.shape[1] > context:
            raise ValueError(
                f"token_ids has {tokens.shape[1]} tokens, but the context is {context}"
            )
        if on_host and not 0 <= tokens.min() <= tokens.max() < vocabulary:
            raise ValueError(
                f"token_ids must be from 0 to {vocabulary - 1}, "
                f"got {tokens.min()} to {tokens.max()}"
            )
        return tokens.astype("int32") if on_host else tokens


Llama = Decoder  # its name in pickles


def _as_array(token_ids: Any) -> Array:
    try:
        return np.asarray(token_ids)
    except ValueError as error:
        lengths = sorted({len(row) if isinstance(row, Sized) else 1 for row in token_ids})
        if len(lengths) < 2:
            raise ValueError(f"token_ids is not an array of integers ({error})") from error
        raise ValueError(
            f"token_ids has prompts of different lengths, from {lengths[0]} to {lengths[-1]} "
            "tokens. Padding is not masked, so run each length as a batch of its own"
        ) from None


class Pass(NamedTuple):
    hidden: Array  # what the head reads, [B, T, width]
    present: list[KeysAndValues]
    expert_ids: list[Array]  # of each sparse block, [B, T, top_k]


def run_blocks(
    model: Decoder, tokens: Array, past: list[KeysAndValues] | None = None, position: Array = 0
) -> Pass:
    config = model._config
    x = model._embedding.at[tokens].get(mode="fill", wrap_negative_indices=False)
    residual = jnp.zeros_like(x)
    rotation = config.rotation_at(position + jnp.arange(tokens.shape[1]))
    present, expert_ids = [], []
    for index, block in enumerate(model._blocks):
        arguments = block, x, residual, rotation, past and past[index], position
        x, residual, keys_and_values, ids = _run_block(config, model._flash, bool(past), *arguments)
        present.append(keys_and_values)
        if ids is not None:
            expert_ids.append(ids)
    return Pass(add_rms_norm(x, residual, model._norm, config.eps)[0], present, expert_ids)


@jax.jit
def _all_logits(model: Decoder, tokens: Array) -> Array:
    return model._head(run_blocks(model, tokens).hidden, "float32")


def with_capacity(past: list[KeysAndValues], capacity: int) -> list[KeysAndValues]:
    room = [(0, 0), (0, capacity - past[0][0].shape[1]), (0, 0)]
    return [(jnp.pad(keys, room), jnp.pad(values, room)) for keys, values in past]


@functools.partial(jax.jit, static_argnames="capacity")
def prefill(model: Decoder, tokens: Array, capacity: int) -> tuple[Array, list[KeysAndValues]]:
    hidden, present, _ = run_blocks(model, tokens)
    return model._head(hidden[:, -1], "float32"), with_capacity(present, capacity)


@functools.partial(jax.jit, donate_argnames="past")
def decode(
    model: Decoder, tokens: Array, past: list[KeysAndValues], position: Array
) -> tuple[Array, list[KeysAndValues]]:
    hidden, present, _ = run_blocks(model, tokens[:, None], past, position)
    # Under the caller's own jit, a full cache cannot raise an error.
    hidden = jnp.where(position < past[0][0].shape[1], hidden, jnp.nan)
    return model._head(hidden[:, 0], "float32"), present
