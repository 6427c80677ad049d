"""Checks and times whole decoders, by the wall clock and through their public methods."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._bench import clock
from jaxquant._bench.cases import Case, Contestant, Setting
from jaxquant._bench.clock import Batch
from jaxquant._bench.decoder_suite import MEMORY, random_floats, random_llama
from jaxquant._bench.operands import Floats
from jaxquant._bench.results import Failure, Outcome, Row, Size, make_row
from jaxquant._types import Shape
from jaxquant.llama import Cache, Llama, _model

CACHED_TOKENS = 256
METHOD = (
    "decoder: microseconds a step by the wall clock, for sequences x tokens. "
    f"Decoding starts from {CACHED_TOKENS} cached tokens."
)


class _Work(NamedTuple):
    compile: Callable[[], Any]
    batch: Batch  # its results are logits


def _work(model: Llama, shape: Shape, steps: int) -> _Work:
    config, random = model._config, np.random.default_rng(1)
    tokens = random.integers(config.vocabulary, size=shape, dtype=np.int32)
    if shape[1] > 1:
        prompt = jax.device_put(tokens)
        return _Work(
            _model.prefill.lower(model, prompt, shape[1]).compile,
            Batch(lambda: [model.prefill(prompt, shape[1])[0].block_until_ready()], 1),
        )

    token = jax.device_put(tokens[:, 0])
    floats = Floats((shape[0], CACHED_TOKENS + steps, config.kv_heads, config.head_dim))
    past = [
        tuple(random_floats(floats, random).astype(model._embedding.dtype) for _ in "kv")
        for _ in range(config.layers)
    ]

    def run() -> list[Any]:
        cache = Cache(past, CACHED_TOKENS)  # type: ignore[arg-type]
        for _ in range(steps):
            logits, cache = model.decode(token, cache)
        past[:] = cache._blocks
        return [logits.block_until_ready()]

    return _Work(_model.decode.lower(model, token, past, CACHED_TOKENS).compile, Batch(run, steps))


def _size(model: Llama) -> Size:
    layers = [(block.qkv, block.out, block.gate_up, block.down) for block in model._blocks]
    return Size(sum(array.nbytes for array in jax.tree.leaves(layers)) / 1e6)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return Failure("failed", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


class DecoderRunner:
    """Makes its models only when its rows are asked for, as they take tens of gigabytes."""

    def __init__(self, setting: Setting, cases: Sequence[Case]) -> None:
        self._steps = 32 if setting.gpu else 4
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
            return _size(model) if shape == MEMORY else _work(model, shape, self._steps)

        keys = dict.fromkeys(
            (case.shape, each) for case in self._cases for each in case.contestants
        )
        entries = {key: _attempt(entry, *key) for key in keys}
        with ThreadPoolExecutor() as pool:  # an error comes again at the first call
            for work in entries.values():
                if isinstance(work, _Work):
                    pool.submit(work.compile)
        return entries


def _measure(cases: Sequence[Case], entries: dict[Contestant, Any]) -> dict[Contestant, Outcome]:
    """The first peer's logits are what the others' are held to."""
    logits = {
        each: _attempt(lambda batch: np.asarray(batch.run()[0]), work.batch)
        if isinstance(work, _Work)
        else work
        for each, work in entries.items()
    }
    exact = logits[cases[0].peers[0]]
    outcomes: dict[Contestant, Outcome] = {}
    for each, found in logits.items():
        if isinstance(found, Failure):
            outcomes[each] = found
        elif isinstance(exact, Failure):
            outcomes[each] = Failure("failed", "there are no float logits to check it by")
        elif not (error := each.problem.error(found, exact)) <= each.problem.tolerance:
            reason = f"an error of {error:.3g}, where {each.problem.tolerance} is allowed"
            outcomes[each] = Failure("wrong", reason)
    right = [each for each in entries if each not in outcomes]
    timings = clock.wall_times([entries[each].batch for each in right])
    return outcomes | dict(zip(right, timings, strict=True))
