"""Compiles all that a run needs, in threads, before anything is timed."""

import contextlib
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jaxquant._cli.benchmark.cases import Contestant, Problem, Setting
from jaxquant._cli.benchmark.clock import calls_per_batch
from jaxquant._cli.benchmark.jax_batches import one_after_another
from jaxquant._cli.benchmark.operands import SEED, Operand
from jaxquant._cli.benchmark.reference import UNTUNED

_CPU_CALLS = 4


class Programs:
    """A program that could not be compiled raises its error when it is asked for."""

    def __init__(self, setting: Setting, contestants: Sequence[Contestant]) -> None:
        self._setting = setting
        self._specs: dict[Operand, Any] = {}
        self._programs: dict[Hashable, Future[Any]] = {}
        self._pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for contestant in contestants:
                self._submit_all_for(contestant)
            for contestant in contestants:
                if contestant.route == "torch.compile":
                    self._compile_torch(contestant)
            self._pool.shutdown()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def maker(self, operand: Operand) -> Any:
        return self._programs[operand].result()

    def checker(self, problem: Problem) -> Any:
        return self._programs[problem._replace(tolerance=0)].result()

    def batch(self, contestant: Contestant) -> Any:
        return self._programs[contestant].result()

    def calls(self, problem: Problem) -> int:
        if not self._setting.gpu:
            return _CPU_CALLS
        return calls_per_batch(problem.bytes_read or sum(each.nbytes for each in problem.operands))

    def _arguments(self, problem: Problem) -> tuple[Any, ...]:
        for operand in problem.operands:
            if operand not in self._specs:
                self._specs[operand] = jax.eval_shape(operand.make, SEED)
        return tuple(self._specs[operand] for operand in problem.operands)

    def _submit_all_for(self, contestant: Contestant) -> None:
        problem = contestant.problem
        if contestant.route == "jax":
            argument_sets = [self._arguments(problem)] * self.calls(problem)
            batch = one_after_another(contestant.function)
            self._submit(contestant, batch, [argument_sets], contestant.tuned)
        if problem.in_torch:
            return
        for operand in problem.operands:
            self._submit(operand, operand.make, [SEED])
        arguments = self._arguments(problem)
        self._submit(problem._replace(tolerance=0), problem.error, [problem.result, *arguments])

    def _submit(
        self, key: Hashable, function: Callable[..., Any], specs: list[Any], tuned: bool = False
    ) -> None:
        if key in self._programs:
            return
        try:
            lowered = jax.jit(function).lower(*specs)  # holds the GIL, so a thread would not help
        except Exception as error:
            self._programs[key] = Future()
            self._programs[key].set_exception(error)
        else:
            self._programs[key] = self._pool.submit(lowered.compile, None if tuned else UNTUNED)

    def _compile_torch(self, contestant: Contestant) -> None:
        from jaxquant._cli.benchmark.torch_exchange import random_like

        specs = self._arguments(contestant.problem)
        with contextlib.suppress(Exception):  # the real call meets the error again, and reports it
            contestant.function(*(random_like(spec, self._setting.gpu) for spec in specs))
