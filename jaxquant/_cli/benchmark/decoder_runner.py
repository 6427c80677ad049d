"""Checks and times whole decoders, by the wall clock."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxquant._basics.types import Shape
from jaxquant._cli.benchmark import clock
from jaxquant._cli.benchmark.cases import Case, Contestant
from jaxquant._cli.benchmark.decoder_suite import MEMORY, random_decoder
from jaxquant._cli.benchmark.decoder_work import CACHED_TOKENS, compile_together, work_for
from jaxquant._cli.benchmark.results import Failure, Outcome, Row, Size, make_row, unless_within
from jaxquant._cli.benchmark.runner import describe_error
from jaxquant.decoder import Decoder

METHOD = (
    "decoder: microseconds a step by the wall clock, for sequences x tokens. "
    f"Greedy decoding starts from {CACHED_TOKENS} cached tokens."
)


def _size(model: Decoder) -> Size:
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
            random_decoder.cache_clear()

    def _prepare(self) -> dict[tuple[Shape, Contestant], Any]:
        def entry(shape: Shape, contestant: Contestant) -> Any:
            model = contestant.function()
            return _size(model) if shape == MEMORY else work_for(model, shape)

        keys = dict.fromkeys(
            (case.shape, each)
            for case in self._cases
            for each in case.contestants
            if isinstance(each, Contestant)
        )
        entries = {key: _attempt(entry, *key) for key in keys}
        compile_together(w.compile for w in entries.values() if not isinstance(w, Size | Failure))
        return entries


def _measure(cases: Sequence[Case], entries: dict[Contestant, Any]) -> dict[Contestant, Outcome]:
    """The first peer's result is what the others' are held to."""
    results = {
        each: work if isinstance(work, Size | Failure) else _attempt(work.to_check)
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
