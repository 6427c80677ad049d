"""Checks and times the contestants of a list of cases."""

import functools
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
    """Random arrays, made when first asked for."""

    def __init__(self, programs: Programs, gpu: bool) -> None:
        self._programs, self._gpu = programs, gpu
        self._random = np.random.default_rng(0)
        self._arrays: dict[tuple[Operand, int, bool], Any] = {}

    def keep_only_for(self, contestants: Sequence[Contestant]) -> None:
        """A weight often serves the next shape too."""
        wanted = {operand for each in contestants for operand in each.problem.operands}
        self._arrays = {key: array for key, array in self._arrays.items() if key[0] in wanted}

    def _make(self, operand: Operand, in_torch: bool) -> Any:
        seed = self._random.integers(2**32, size=SEED.shape, dtype=np.uint32)
        if not in_torch:
            return self._programs.maker(operand)(seed)

        from jaxquant._cli.benchmark import torch_reference

        return torch_reference.make(operand, int(seed[0]), self._gpu)

    def _array(self, operand: Operand, call: int, in_torch: bool) -> Any:
        key = operand, call, in_torch
        if key not in self._arrays:
            self._arrays[key] = self._make(operand, in_torch)
        return self._arrays[key]

    def argument_sets(self, problem: Problem) -> list[tuple[Any, ...]]:
        sets = [
            tuple(self._array(operand, call, problem.in_torch) for operand in problem.operands)
            for call in range(self._programs.calls(problem))
        ]
        if not problem.in_torch:
            jax.block_until_ready(sets)
        return sets


def _handed_over(tree: Any, from_torch: bool, to_torch: bool) -> Any:
    if from_torch == to_torch:
        return tree

    from jaxquant._cli.benchmark import torch_exchange

    return torch_exchange.to_torch(tree) if to_torch else torch_exchange.to_jax(tree)


def _distinct(cases: Iterable[Case], kind: type[T]) -> list[T]:
    everyone = (contestant for case in cases for contestant in case.contestants)
    return list(dict.fromkeys(each for each in everyone if isinstance(each, kind)))


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Runner:
    def __init__(self, setting: Setting, cases: Sequence[Case]) -> None:
        self._setting = setting
        self._cases = cases
        self._programs = Programs(setting, _distinct(cases, Contestant))
        self._inputs = _Inputs(self._programs, setting.gpu)
        self._yardsticks: dict[Contestant, Outcome] = {}

    def rows(self) -> Iterator[list[Row]]:
        """Yields the rows of each shape, which share their inputs and one profiler session."""
        for _, same_shape in itertools.groupby(self._cases, lambda case: (case.suite, case.shape)):
            cases = list(same_shape)
            if isinstance(cases[0].ours, Stopwatch):  # a few at a time, as each takes gigabytes
                for _, same_peers in itertools.groupby(cases, lambda case: case.peers):
                    few = list(same_peers)
                    times = self._measure_stopwatches(_distinct(few, Stopwatch))
                    yield [make_row(case, times) for case in few]
            else:
                self._yardsticks |= self._measure(y for case in cases for y in case.yardsticks)
                outcomes = self._yardsticks | self._measure(_distinct(cases, Contestant))
                yield [make_row(case, outcomes) for case in cases]

    def _measure_stopwatches(self, contestants: Sequence[Stopwatch]) -> dict[Stopwatch, Outcome]:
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
            first, ready = contestants[0], list(batches.values())
            by_wall_clock = functools.partial(
                clock.wall_times, rounds=first.rounds, pause_s=first.pause_s
            )
            timings = (by_wall_clock if first.wall_clock else self._time)(ready)
        except Exception as error:
            return failures | dict.fromkeys(batches, Failure("failed", describe_error(error)))
        return failures | dict(zip(batches, timings, strict=True))

    def _measure(self, wanted: Iterable[Contestant]) -> dict[Contestant, Outcome]:
        contestants = [each for each in dict.fromkeys(wanted) if each not in self._yardsticks]
        if not contestants:
            return {}
        self._inputs.keep_only_for(contestants)
        # Each capture empties torch's cache of memory, so the checks, which fill it, come after.
        unchecked = {each: self._batch_or_failure(each) for each in contestants}
        entries = {
            each: entry if isinstance(entry, Failure) else self._check(each, entry) or entry
            for each, entry in unchecked.items()
        }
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

    def _batch_or_failure(self, contestant: Contestant) -> Batch | Failure:
        try:
            argument_sets = self._inputs.argument_sets(contestant.problem)
        except Exception as error:
            return Failure("failed", describe_error(error))
        try:
            return self._batch(contestant, argument_sets)
        except Exception as error:
            return Failure("refused", describe_error(error))

    def _batch(self, contestant: Contestant, argument_sets: list[tuple[Any, ...]]) -> Batch:
        sets = _handed_over(argument_sets, contestant.problem.in_torch, contestant.route != "jax")
        if contestant.route == "jax":
            program = self._programs.batch(contestant)
            return Batch(lambda: jax.block_until_ready(program(sets)), len(sets))

        from jaxquant._cli.benchmark import torch_batches

        if contestant.arrange is not None:
            sets = [contestant.arrange(*tensors) for tensors in sets]
        make = torch_batches.graph_batch if self._setting.gpu else torch_batches.eager_batch
        return make(contestant.function, sets)

    def _check(self, contestant: Contestant, batch: Batch) -> Failure | None:
        try:
            results = batch.run()
        except Exception as error:
            return Failure("refused", describe_error(error))
        try:
            worst = self._worst_error(contestant, results)
        except Exception as error:
            return Failure("failed", describe_error(error))
        return unless_within(worst, contestant.problem.tolerance)

    def _worst_error(self, contestant: Contestant, results: Sequence[Any]) -> float:
        problem = contestant.problem
        results = _handed_over(results, contestant.route != "jax", problem.in_torch)
        check = problem.error if problem.in_torch else self._programs.checker(problem)
        errors = [
            check(result, *arguments)
            for result, arguments in zip(results, self._inputs.argument_sets(problem), strict=True)
        ]
        return float(np.max([float(error) for error in errors]))

    def _time(self, batches: Sequence[Batch]) -> list[Timing]:
        if not self._setting.gpu:
            return clock.wall_times(batches)
        if not self._setting.torch:
            return clock.device_times(batches, jax_batches.TRACER)

        from jaxquant._cli.benchmark import torch_batches

        return clock.device_times(batches, torch_batches.TRACER)
