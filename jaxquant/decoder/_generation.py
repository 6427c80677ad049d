"""Greedy or sampled decoding, several steps to a call."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._basics.types import Array, ceil_div
from jaxquant.decoder._attention import KeysAndValues
from jaxquant.decoder._model import Decoder, decode, prefill, with_capacity

# The cache starts with room for this many new tokens, a whole number of calls. The room doubles
# whenever it is full, which costs a compilation.
_FIRST_ROOM = 2048


class Sampling(NamedTuple):
    key: Array
    temperature: float
    top_p: float | None = None


class Choices(NamedTuple):
    """The next token, and then the likeliest ones, best first. The logprobs are the model's own."""

    tokens: Any
    logprobs: Any


class Burst(list[Choices]):
    """The steps of one call."""

    def __init__(self, steps: Iterable[Choices], *, waited_for_compiler: bool) -> None:
        super().__init__(steps)
        self.waited_for_compiler = waited_for_compiler


class State(NamedTuple):
    token: Array  # [B], not yet read
    past: list[KeysAndValues]
    position: Array


def steps_per_call(model: Decoder) -> int:
    """A GPU finishes one step sooner than the host can launch the next."""
    return 1 if next(iter(model._embedding.devices())).platform == "cpu" else 16


def _sample(logits: Array, sampling: Sampling, position: Array) -> Array:
    # The best score is exactly 0 at any temperature, so a tiny one cannot give NaN.
    shifted = logits - logits.max(-1, keepdims=True)
    scores = jnp.where(shifted == 0, 0, shifted / sampling.temperature)
    if sampling.top_p is not None:
        ordered = jnp.sort(scores, descending=True)
        chances = jax.nn.softmax(ordered)
        is_needed = chances.cumsum(-1) - chances < sampling.top_p
        lowest = ordered.min(-1, keepdims=True, where=is_needed, initial=0)
        scores = jnp.where(scores < lowest, -jnp.inf, scores)
    return jax.random.categorical(jax.random.fold_in(sampling.key, position), scores)


@functools.partial(jax.jit, static_argnames="k")
def choose(logits: Array, k: int, sampling: Sampling | None, position: Array) -> Choices:
    """The token for `position`, and the `k` likeliest."""
    token = logits.argmax(-1) if sampling is None else _sample(logits, sampling, position)
    tokens = token[:, None].astype("int32")
    if k:
        tokens = jnp.concatenate([tokens, jax.lax.top_k(logits, k)[1]], axis=-1)
    total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return Choices(tokens, jnp.take_along_axis(logits, tokens, axis=-1) - total)


@functools.partial(jax.jit, static_argnames=("steps", "k"), donate_argnames="state")
def advance(
    model: Decoder, state: State, steps: int, k: int = 0, sampling: Sampling | None = None
) -> tuple[State, Choices]:
    """The choices are `[steps, B, 1 + k]`."""

    def step(state: State, _: None) -> tuple[State, Choices]:
        logits, past = decode(model, *state)
        choices = choose(logits, k, sampling, state.position + 1)
        return State(choices.tokens[:, 0], past, state.position + 1), choices

    return jax.lax.scan(step, state, length=steps)


def generate(
    model: Decoder, prompt: list[int], count: int, k: int = 0, sampling: Sampling | None = None
) -> Iterator[Burst]:
    """Yields the choices of `count` steps, as lists, in bursts as the device makes them."""
    steps = steps_per_call(model)
    length, most = len(prompt), len(prompt) + ceil_div(count - 1, steps) * steps
    capacity = min(length + _FIRST_ROOM, most)
    logits, past = prefill(model, jnp.array([prompt], "int32"), capacity)
    first = choose(logits, k, sampling, length)
    state = State(first.tokens[:, 0], past, jnp.int32(length))
    ready = Choices(first.tokens[None], first.logprobs[None])
    while count:
        tokens, logprobs = (array[:count, 0].tolist() for array in jax.device_get(ready))
        count -= len(tokens)
        compiles = bool(count) and length in (len(prompt), capacity)
        if count:  # queued first, so that the device works while the caller prints
            if length == capacity:
                capacity = min(2 * capacity - len(prompt), most)
                state = state._replace(past=with_capacity(state.past, capacity))
            state, ready = advance(model, state, steps, k, sampling)
            length += steps
        yield Burst(map(Choices, tokens, logprobs), waited_for_compiler=compiles)
