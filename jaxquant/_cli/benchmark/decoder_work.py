"""Decoding and prefill as batches to time, as `jaxquant generate` runs them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark.clock import Batch
from jaxquant._cli.benchmark.decoder_suite import random_floats
from jaxquant._cli.benchmark.operands import Floats
from jaxquant.decoder import Decoder, _model
from jaxquant.decoder._attention import attention_dtype
from jaxquant.decoder._generation import State, advance, steps_per_call

CACHED_TOKENS = 256
_CALLS = 4


def _tokens(model: Decoder, shape: Shape) -> Any:
    return np.random.default_rng(1).integers(model._config.vocabulary, size=shape, dtype=np.int32)


class Prefill:
    cache_bytes = 0.0  # that a call reads

    def __init__(self, model: Decoder, shape: Shape) -> None:
        self._model, self._prompt = model, jax.device_put(_tokens(model, shape))
        self.batch = Batch(lambda: jax.block_until_ready(model.prefill(self._prompt, shape[1])), 1)
        self.compile = _model.prefill.lower(model, self._prompt, shape[1]).compile

    def to_check(self) -> Any:
        """Runs the batch, and gives a row of floats for each sequence."""
        return np.asarray(self.batch.run()[0])

    def expert_ids(self) -> Iterator[list[Array]]:
        """Of each sparse block, for each call of the batch."""
        yield _model.run_blocks(self._model, self._prompt).expert_ids


class Decoding:
    """Each sequence has its own random cache and first token."""

    def __init__(self, model: Decoder, sequences: int) -> None:
        self._model, self._steps = model, steps_per_call(model)
        self._first = _tokens(model, (sequences,))
        config, random, steps = model._config, np.random.default_rng(1), _CALLS * self._steps
        floats = Floats((sequences * config.kv_heads, CACHED_TOKENS + steps, config.head_dim))
        dtype = attention_dtype(model._flash, model._embedding.dtype)

        def cached() -> Array:
            return random_floats(floats, random).astype(dtype)

        self._past = [(cached(), cached()) for _ in model._blocks]
        used = (CACHED_TOKENS + (steps + 1) / 2) / floats.shape[1]  # on average
        self.cache_bytes = used * sum(array.nbytes for array in jax.tree.leaves(self._past))
        self.batch = Batch(self._run, steps)
        self.compile = advance.lower(model, self._start(), self._steps).compile

    def _start(self) -> State:
        return State(*jax.device_put((self._first, self._past, np.int32(CACHED_TOKENS))))

    def _run(self) -> list[Array]:
        state, tokens = self._start(), []
        for _ in range(_CALLS):
            state, choices = advance(self._model, state, self._steps)
            tokens.append(choices.tokens)
        self._past = jax.block_until_ready(state.past)
        return tokens

    def to_check(self) -> Any:
        # Greedy paths part after one step. The last block's values show all that came before.
        self._run()
        values = np.asarray(self._past[-1][1])[:, CACHED_TOKENS]
        return values.reshape(len(self._first), -1).astype("float32")

    def expert_ids(self) -> Iterator[list[Array]]:
        """Reads the batch's own tokens again, with the cache that they left."""
        tokens = [self._first[:, None], *np.concatenate(self._run())[:-1]]
        for position, token in enumerate(tokens, CACHED_TOKENS):
            yield _model.run_blocks(self._model, token, self._past, position).expert_ids


def work_for(model: Decoder, shape: Shape) -> Prefill | Decoding:
    return Decoding(model, shape[0]) if shape[1] == 1 else Prefill(model, shape)


def compile_together(compilers: Iterable[Callable[[], Any]]) -> None:
    with ThreadPoolExecutor() as pool:  # an error comes again at the first call
        for compile_it in compilers:
            pool.submit(compile_it)
