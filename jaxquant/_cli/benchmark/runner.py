"""Checks and times the contestants of a list of cases."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxquant._cli.benchmark import clock, jax_batches
from jaxquant._cli.benchmark.cases import Case, Contestant, Problem, Setting, Stopwatch, WrongResult
from jaxquant._cli.benchmark.clock import Batch, Timing
from jaxquant._cli.benchmark.operands import SEED, Operand
from jaxquant._cli.benchmark.programs import Programs
from jaxquant._cli.benchmark.results import Failure, Outcome, Row, make_row, unless_within

T = TypeVar("T")


class _Inputs:
    """The random arrays of one shape's cases, made when first asked for."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._random = np.random.default_rng(0)
        self._arrays: dict[tuple[Operand, int], Any] = {}

    def _array(self, operand: Operand, call: int) -> Any:
        if (operand, call) not in self._arrays:
            seed = self._random.integers(2**32, size=SEED.shape, dtype=np.uint32)
            self._arrays[operand, call] = self._programs.maker(operand)(seed)
        return self._arrays[operand, call]

    def argument_sets(self, problem: Problem) -> list[tuple[Any, ...]]:
        sets = [
            tuple(self._array(operand, call) for operand in problem.operands)
            for call in range(self._programs.calls(problem))
        ]
        jax.block_until_ready(sets)
        return sets


def _distinct(cases: Iterable[Case], kind: type[T]) -> list[T]:
    everyone = (contestant for case in cases for contestant in case.contestants)
    return list(dict.fromkeys(each for each in everyone if isinstance(each, kind)))


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _by_wall_clock(contestants: Sequence[Stopwatch]) -> dict[Stopwatch, Outcome]:
    batches: dict[Stopwatch, Batch] = {}
    failures: dict[Stopwatch, Outcome] = {}
    for each in contestants:
        try:
            batches[each] = each.prepare()
        except WrongResult as error:
            failures[each] = Failure("wrong", str(error))
        except Exception as error:
            failures[each] = Failure("failed", describe_error(error))
    try:
        timings = clock.wall_times(list(batches.values()), contestants[0].rounds)
    except Exception as error:
        return failures | dict.fromkeys(batches, Failure("failed", describe_error(error)))
    return failures | dict(zip(batches, timings, strict=True))


class Runner:
    def __init__(self, setting: Setting, cases: Sequence[Case]) -> None:
        self._setting = setting
        self._cases = cases
        self._programs = Programs(setting, _distinct(cases, Contestant))

    def rows(self) -> Iterator[list[Row]]:
        """Yields the rows of each shape, which share their inputs and one profiler session."""
        for _, same_shape in itertools.groupby(self._cases, lambda case: (case.suite, case.shape)):
            cases = list(same_shape)
            if isinstance(cases[0].ours, Stopwatch):  # a few at a time, as each takes gigabytes
                for _, same_peers in itertools.groupby(cases, lambda case: case.peers):
                    few = list(same_peers)
                    times = _by_wall_clock(_distinct(few, Stopwatch))
                    yield [make_row(case, times) for case in few]
            else:
                outcomes = self._measure(_distinct(cases, Contestant))
                yield [make_row(case, outcomes) for case in cases]

    def _measure(self, contestants: Sequence[Contestant]) -> dict[Contestant, Outcome]:
        inputs = _Inputs(self._programs)
        entries = {each: self._checked_batch(each, inputs) for each in contestants}
        batches = {each: entry for each, entry in entries.items() if isinstance(entry, Batch)}
        outcomes: dict[Contestant, Outcome] = {
            each: entry for each, entry in entries.items() if isinstance(entry, Failure)
        }
        try:
            timings = self._time(list(batches.values())) if batches else []
        except Exception as error:
            return outcomes | dict.fromkeys(batches, Failure("failed", describe_error(error)))
        for contestant, timing in zip(batches, timings, strict=True):
            merged = timing.launches is not None and timing.launches < 1
            outcomes[contestant] = (
                Failure("failed", "fewer kernels than calls") if merged else timing
            )
        return outcomes

    def _checked_batch(self, contestant: Contestant, inputs: _Inputs) -> Batch | Failure:
        problem = contestant.problem
        try:
            argument_sets = inputs.argument_sets(problem)
            try:
                batch = self._batch(contestant, argument_sets)
                results = batch.run()
            except Exception as error:
                return Failure("refused", describe_error(error))
            worst = self._worst_error(contestant, results, argument_sets)
        except Exception as error:
            return Failure("failed", describe_error(error))
        return unless_within(worst, problem.tolerance) or batch

    def _batch(self, contestant: Contestant, argument_sets: list[tuple[Any, ...]]) -> Batch:
        if contestant.route == "jax":
            program = self._programs.batch(contestant)
            return Batch(lambda: jax.block_until_ready(program(argument_sets)), len(argument_sets))

        from jaxquant._cli.benchmark import torch_batches, torch_exchange

        tensor_sets = torch_exchange.to_torch(argument_sets)
        if contestant.arrange is not None:
            tensor_sets = [contestant.arrange(*tensors) for tensors in tensor_sets]
        make = torch_batches.graph_batch if self._setting.gpu else torch_batches.eager_batch
        return make(contestant.function, tensor_sets)

    def _worst_error(
        self, contestant: Contestant, results: Sequence[Any], argument_sets: list[tuple[Any, ...]]
    ) -> float:
        if contestant.route != "jax":
            from jaxquant._cli.benchmark import torch_exchange

            results = torch_exchange.to_jax(results)
        check = self._programs.checker(contestant.problem)
        errors = [
            check(result, *arguments)
            for result, arguments in zip(results, argument_sets, strict=True)
        ]
        return float(np.max(jax.device_get(errors)))

    def _time(self, batches: Sequence[Batch]) -> list[Timing]:
        if not self._setting.gpu:
            return clock.wall_times(batches)
        if not self._setting.torch:
            return clock.device_times(batches, jax_batches.TRACER)

        from jaxquant._cli.benchmark import torch_batches

        return clock.device_times(batches, torch_batches.TRACER)
