"""Greedy decoding, several steps to a call."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._basics.types import Array, ceil_div
from jaxquant.llama._attention import KeysAndValues
from jaxquant.llama._model import Llama, decode, prefill, with_capacity

# The cache starts with room for this many new tokens, a whole number of calls. The room doubles
# whenever it is full, which costs a compilation.
_FIRST_ROOM = 2048


class Choices(NamedTuple):
    """The likeliest next tokens, best first."""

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


def steps_per_call(model: Llama) -> int:
    """A GPU finishes one step sooner than the host can launch the next."""
    return 1 if next(iter(model._embedding.devices())).platform == "cpu" else 16


@functools.partial(jax.jit, static_argnames="k")
def _likeliest(logits: Array, k: int) -> Choices:
    logprobs = jax.nn.log_softmax(logits)
    if k == 1:  # far quicker than a sort
        best = logits.argmax(-1, keepdims=True).astype("int32")
        return Choices(best, logprobs.max(-1, keepdims=True))
    return Choices(*reversed(jax.lax.top_k(logprobs, k)))


@functools.partial(jax.jit, static_argnames=("steps", "k"), donate_argnames="state")
def advance(model: Llama, state: State, steps: int, k: int) -> tuple[State, Choices]:
    """The choices are `[steps, B, k]`."""

    def step(state: State, _: None) -> tuple[State, Choices]:
        logits, past = decode(model, *state)
        choices = _likeliest(logits, k)
        return State(choices.tokens[:, 0], past, state.position + 1), choices

    return jax.lax.scan(step, state, length=steps)


def greedy(model: Llama, prompt: list[int], count: int, k: int) -> Iterator[Burst]:
    """Yields the choices of `count` steps, as lists, in bursts as the device makes them."""
    steps = steps_per_call(model)
    length, most = len(prompt), len(prompt) + ceil_div(count - 1, steps) * steps
    capacity = min(length + _FIRST_ROOM, most)
    logits, past = prefill(model, jnp.array([prompt], "int32"), capacity)
    first = _likeliest(logits, k)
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
            state, ready = advance(model, state, steps, k)
            length += steps
        yield Burst(map(Choices, tokens, logprobs), waited_for_compiler=compiles)
