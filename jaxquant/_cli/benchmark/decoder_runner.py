"""Checks and times whole decoders, by the wall clock, as `jaxquant generate` runs them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._basics.types import Shape
from jaxquant._cli.benchmark import clock
from jaxquant._cli.benchmark.cases import Case, Contestant
from jaxquant._cli.benchmark.clock import Batch
from jaxquant._cli.benchmark.decoder_suite import MEMORY, random_floats, random_llama
from jaxquant._cli.benchmark.operands import Floats
from jaxquant._cli.benchmark.results import Failure, Outcome, Row, Size, make_row, unless_within
from jaxquant._cli.benchmark.runner import describe_error
from jaxquant.llama import Llama, _model
from jaxquant.llama._attention import attention_dtype
from jaxquant.llama._greedy import State, advance, steps_per_call

CACHED_TOKENS = 256
_CALLS = 4
METHOD = (
    "decoder: microseconds a step by the wall clock, for sequences x tokens. "
    f"Greedy decoding starts from {CACHED_TOKENS} cached tokens."
)


class _Work(NamedTuple):
    compile: Callable[[], Any]
    batch: Batch
    to_check: Callable[[], Any]  # runs the batch, and gives a row of floats for each sequence


def _tokens(model: Llama, shape: Shape) -> Any:
    return np.random.default_rng(1).integers(model._config.vocabulary, size=shape, dtype=np.int32)


def _prefill(model: Llama, shape: Shape) -> _Work:
    prompt = jax.device_put(_tokens(model, shape))
    batch = Batch(lambda: jax.block_until_ready(model.prefill(prompt, shape[1])), 1)
    compile_it = _model.prefill.lower(model, prompt, shape[1]).compile
    return _Work(compile_it, batch, lambda: np.asarray(batch.run()[0]))


def _decoding(model: Llama, batch: int) -> _Work:
    config, random, steps = model._config, np.random.default_rng(1), steps_per_call(model)
    floats = Floats((batch * config.kv_heads, CACHED_TOKENS + _CALLS * steps, config.head_dim))
    dtype = attention_dtype(model._flash, model._embedding.dtype)
    past = [
        (random_floats(floats, random).astype(dtype), random_floats(floats, random).astype(dtype))
        for _ in range(config.layers)
    ]

    def start() -> State:
        return State(*jax.device_put((_tokens(model, (batch,)), past, np.int32(CACHED_TOKENS))))

    def run() -> list[Any]:
        state = start()
        for _ in range(_CALLS):
            state, _ = advance(model, state, steps, 1)
        past[:] = jax.block_until_ready(state.past)
        return past

    def first_step() -> Any:
        # Greedy paths part after one step. The last block's values show all that came before.
        values = np.asarray(run()[-1][1])[:, CACHED_TOKENS]
        return values.reshape(batch, -1).astype("float32")

    compile_it = advance.lower(model, start(), steps, 1).compile
    return _Work(compile_it, Batch(run, _CALLS * steps), first_step)


def _size(model: Llama) -> Size:
    layers = [(block.qkv, block.out, block.gate_up, block.down) for block in model._blocks]
    return Size(sum(array.nbytes for array in jax.tree.leaves(layers)) / 1e6)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return Failure("failed", describe_error(error))


class DecoderRunner:
    """Makes its models only when its rows are asked for, as they take tens of gigabytes."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases

    def rows(self) -> Iterator[list[Row]]:
        try:
            entries = self._prepare()
            for shape, same_shape in itertools.groupby(self._cases, lambda case: case.shape):
                cases = list(same_shape)
                outcomes = {each: entry for (s, each), entry in entries.items() if s == shape}
                if shape != MEMORY:
                    outcomes = _measure(cases, outcomes)
                yield [make_row(case, outcomes) for case in cases]
        finally:
            random_llama.cache_clear()

    def _prepare(self) -> dict[tuple[Shape, Contestant], Any]:
        def entry(shape: Shape, contestant: Contestant) -> _Work | Size:
            model = contestant.function()
            if shape == MEMORY:
                return _size(model)
            return _decoding(model, shape[0]) if shape[1] == 1 else _prefill(model, shape)

        keys = dict.fromkeys(
            (case.shape, each)
            for case in self._cases
            for each in case.contestants
            if isinstance(each, Contestant)
        )
        entries = {key: _attempt(entry, *key) for key in keys}
        with ThreadPoolExecutor() as pool:  # an error comes again at the first call
            for work in entries.values():
                if isinstance(work, _Work):
                    pool.submit(work.compile)
        return entries


def _measure(cases: Sequence[Case], entries: dict[Contestant, Any]) -> dict[Contestant, Outcome]:
    """The first peer's result is what the others' are held to."""
    results = {
        each: _attempt(work.to_check) if isinstance(work, _Work) else work
        for each, work in entries.items()
    }
    first_peer = cases[0].peers[0]
    assert isinstance(first_peer, Contestant)
    exact = results[first_peer]
    outcomes: dict[Contestant, Outcome] = {}
    for each, found in results.items():
        if isinstance(found, Failure):
            outcomes[each] = found
        elif isinstance(exact, Failure):
            outcomes[each] = Failure("failed", "there are no float results to check it by")
        elif wrong := unless_within(each.problem.error(found, exact), each.problem.tolerance):
            outcomes[each] = wrong
    right = [each for each in entries if each not in outcomes]
    # On a CPU, XLA is still freeing one decoder's temporaries when the next would start.
    pause_s = 0.1 if jax.default_backend() == "cpu" else 0
    timings = clock.wall_times([entries[each].batch for each in right], pause_s=pause_s)
    return outcomes | dict(zip(right, timings, strict=True))
