"""Checks and times the CPU suite, in which some peers take a thousand times as long as others.

So each contestant is checked on one set of inputs, and timed on copies of the largest input,
which is the only one that it may arrange.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._cli.benchmark import machine
from jaxquant._cli.benchmark.cases import Case, Contestant
from jaxquant._cli.benchmark.clock import ROUNDS, Batch, Timing
from jaxquant._cli.benchmark.jax_batches import one_after_another
from jaxquant._cli.benchmark.operands import SEED, Operand
from jaxquant._cli.benchmark.results import Failure, Outcome, Row, make_row, unless_within
from jaxquant._cli.benchmark.runner import describe_error

_ENOUGH_SECONDS = 2.0  # after which a contestant sits the remaining rounds out
SETTLING_SECONDS = 0.03  # for idle threads of the other framework to stop spinning
_MOST_CALLS, _ROWS_PER_BATCH = 12, 768


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _job(contestant: Contestant) -> Hashable:
    """The same for contestants that differ only in name."""
    return contestant.problem, contestant.function, contestant.route, contestant.arrange


def for_route(route: str, tree: Any) -> Any:
    if route == "jax":
        return tree
    from jaxquant._cli.benchmark import torch_exchange

    return torch_exchange.to_torch(tree)


def _turns(contestants: Sequence[Contestant]) -> Iterator[Contestant]:
    """Each round takes one framework after another. Whoever comes first after the pause between
    them finds the cores asleep, so that place goes round.
    """
    routes = sorted({each.route for each in contestants})
    for number, route in itertools.product(range(ROUNDS), routes):
        group = [each for each in contestants if each.route == route]
        first = number % len(group)
        yield from group[first:] + group[:first]


class _Ring:
    """Enough copies of an input that each has left the caches when its turn comes again."""

    def __init__(self, tree: Any) -> None:
        count = math.ceil(machine.bytes_past_caches() / _bytes(tree))
        self.copies = [tree, *(jax.tree.map(jnp.copy, tree) for _ in range(count - 1))]
        self.turns = itertools.cycle(range(count))


class CpuRunner:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases
        self._random = np.random.default_rng(0)
        self._inputs: dict[Operand, Any] = {}
        self._rings: dict[Hashable, _Ring] = {}

    def rows(self) -> Iterator[list[Row]]:
        for _, same_shape in itertools.groupby(self._cases, lambda case: case.shape):
            cases = list(same_shape)
            entrants = (entrant for case in cases for entrant in case.contestants)
            everyone = [each for each in entrants if isinstance(each, Contestant)]
            jobs = {_job(contestant): contestant for contestant in everyone}
            outcomes = self._measure(list(jobs.values()))
            by_contestant = {each: outcomes[jobs[_job(each)]] for each in everyone}
            yield [make_row(case, by_contestant) for case in cases]

    def _input(self, operand: Operand) -> Any:
        if operand not in self._inputs:
            seed = self._random.integers(2**32, size=SEED.shape, dtype=np.uint32)
            self._inputs[operand] = jax.jit(operand.make)(seed)
        return self._inputs[operand]

    def _batch(self, contestant: Contestant, inputs: list[Any]) -> Batch:
        operands = contestant.problem.operands
        slot = max(range(len(inputs)), key=lambda i: _bytes(inputs[i]))
        key = operands[slot], contestant.arrange
        if key not in self._rings:
            arranged = contestant.arrange(*inputs) if contestant.arrange else inputs
            self._rings[key] = _Ring(arranged[slot])
        ring = self._rings[key]
        copies, shared = for_route(contestant.route, (ring.copies, inputs))
        calls = min(max(_ROWS_PER_BATCH // operands[0].shape[0], 1), _MOST_CALLS)

        def argument_sets() -> list[tuple[Any, ...]]:
            turns = itertools.islice(ring.turns, calls)
            return [(*shared[:slot], copies[turn], *shared[slot + 1 :]) for turn in turns]

        function: Callable[..., Any] = contestant.function
        if contestant.route != "jax":
            return Batch(lambda: [function(*arguments) for arguments in argument_sets()], calls)
        program = jax.jit(one_after_another(function))
        return Batch(lambda: jax.block_until_ready(program(argument_sets())), calls)

    def _checked_batch(self, contestant: Contestant) -> Batch | Failure:
        problem = contestant.problem
        inputs = [self._input(operand) for operand in problem.operands]
        try:
            batch = self._batch(contestant, inputs)
            result = batch.run()[-1]
        except Exception as error:
            return Failure("refused", describe_error(error))
        if contestant.route != "jax":
            from jaxquant._cli.benchmark import torch_exchange

            result = torch_exchange.to_jax(result)
        worst = float(jax.jit(problem.error)(result, *inputs))
        return unless_within(worst, problem.tolerance) or batch

    def _measure(self, contestants: Sequence[Contestant]) -> dict[Contestant, Outcome]:
        entries = {each: self._checked_batch(each) for each in contestants}
        batches = {each: entry for each, entry in entries.items() if isinstance(entry, Batch)}
        seconds: dict[Contestant, list[float]] = {each: [] for each in batches}
        last_route = None
        for each in _turns(list(batches)):
            if sum(seconds[each]) > _ENOUGH_SECONDS:
                continue
            if each.route != last_route:
                time.sleep(SETTLING_SECONDS)
            last_route, start = each.route, time.perf_counter()
            batches[each].run()
            seconds[each].append(time.perf_counter() - start)
        return {
            each: entry
            if isinstance(entry, Failure)
            else Timing(statistics.median(seconds[each]) * 1e6 / entry.calls)
            for each, entry in entries.items()
        }
