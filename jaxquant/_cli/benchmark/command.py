"""A whole run: measures the chosen cases, and reports as the results come."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxquant._cli.benchmark import (
    cpu_suite,
    decoder_moe,
    decoder_runner,
    decoder_suite,
    experts_suite,
    machine,
    record,
    report,
    sweep_suite,
)
from jaxquant._cli.benchmark.cases import Case, Setting
from jaxquant._cli.benchmark.cpu_runner import CpuRunner
from jaxquant._cli.benchmark.results import Failure, Row, make_row
from jaxquant._cli.benchmark.runner import Runner, describe_error

_say = functools.partial(print, flush=True)

# These suites have runners of their own.
_OWN_RUNNERS: dict[str, Callable[[Sequence[Case]], Any]] = {
    cpu_suite.NAME: CpuRunner,
    decoder_suite.SUITE: decoder_runner.DecoderRunner,
    decoder_moe.SUITE: decoder_moe.MoeDecoderRunner,
}


def find_setting() -> Setting:
    gpu = jax.default_backend() == "gpu"
    try:
        import torch
    except ImportError:
        return Setting(gpu, torch=False)
    return Setting(gpu, torch=not gpu or torch.cuda.is_available())


def _rows(setting: Setting, suite: str | None, cases: Sequence[Case]) -> Iterator[list[Row]]:
    """An error that stops a runner costs the shape that it had reached. A new one does the rest."""
    while cases:
        try:
            for rows in (_OWN_RUNNERS[suite](cases) if suite else Runner(setting, cases)).rows():
                cases = cases[len(rows) :]
                yield rows
        except Exception as error:
            failure = Failure("failed", describe_error(error))
            lost = list(next(itertools.groupby(cases, lambda case: (case.suite, case.shape)))[1])
            cases = cases[len(lost) :]
            yield [make_row(case, dict.fromkeys(case.contestants, failure)) for case in lost]


def _measure(setting: Setting, cases: Sequence[Case]) -> Iterator[list[Row]]:
    """The wall clock goes first: a profiler that has once run may slow every later launch."""
    shared = [case for case in cases if case.suite not in _OWN_RUNNERS]
    yield from _rows(setting, None, [case for case in shared if case.by_wall_clock])
    for suite in _OWN_RUNNERS:
        yield from _rows(setting, suite, [case for case in cases if case.suite == suite])
    yield from _rows(setting, None, [case for case in shared if not case.by_wall_clock])


def run(setting: Setting, chosen: Sequence[Case], path: Path | None, command: str) -> bool:
    """Returns whether this package got a time in each case."""
    start = time.monotonic()
    device = jax.devices()[0].device_kind if setting.gpu else machine.processor()
    header = {"command": command, **machine.describe(device), "method": report.method(setting)}
    _say(f"{device}; " + ", ".join(" ".join(pair) for pair in header["versions"].items()))
    _say(header["method"])
    if any(case.suite == decoder_suite.SUITE for case in chosen):
        _say(decoder_runner.METHOD)
    if any(case.suite == decoder_moe.SUITE for case in chosen):
        _say(decoder_moe.METHOD)
    if setting.gpu and any(case.suite == sweep_suite.SUITE for case in chosen):
        tuning = "the kernels that XLA times fastest" if setting.autotune else "cuBLAS, untuned"
        _say(f"The sweep's seed is {setting.seed}. Its bfloat16 MLPs run on {tuning}.")
    if any(case.suite == experts_suite.SUITE for case in chosen):
        _say(experts_suite.method(setting))
    _say("In brackets: jaxquant's speed over the peer's, or its share of the peer's bandwidth.")
    if not setting.torch:
        _say("torch's peers are left out: no torch is installed for this device.")
    width = max(len(case.name) for case in chosen)
    _say(f"Compiling {len(chosen)} cases ...\n\n{'case':<{width}}{'jaxquant':>9}   peers")

    rows: list[Row] = []
    for new_rows in _measure(setting, chosen):
        rows += new_rows
        if path is not None:  # each time, so that a run cut short leaves what it has measured
            header["finished"] = len(rows) == len(chosen)
            record.write(path, header, rows)
        _say("\n".join(line for row in new_rows for line in report.row_lines(row, width)))

    if means := list(report.mean_lines([record.Entry.of(row) for row in rows])):
        _say("\nGeometric means\n" + "\n".join(means))
    failures = sum(isinstance(row.ours, Failure) for row in rows)
    _say(
        f"\nTimed {len(rows) - failures} of {len(rows)} cases in {time.monotonic() - start:.0f} s."
    )
    return not failures
