"""A whole run: chooses the cases, measures them, and reports as the results come."""

import functools
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxquant._bench import cpu_suite, decoder_runner, decoder_suite, machine, report
from jaxquant._bench.cases import Case, Setting
from jaxquant._bench.cpu_runner import CpuRunner
from jaxquant._bench.results import Failure, Row, standings
from jaxquant._bench.runner import Runner

_say = functools.partial(print, flush=True)


def find_setting() -> Setting:
    gpu = jax.default_backend() == "gpu"
    try:
        import torch
    except ImportError:
        return Setting(gpu, torch=False)
    return Setting(gpu, torch=not gpu or torch.cuda.is_available())


def run(setting: Setting, cases: Sequence[Case], chosen: Sequence[Case], path: Path | None) -> bool:
    """Measures the `chosen` ones of `cases`. Returns whether this package got a time in each."""
    start = time.monotonic()
    device = jax.devices()[0].device_kind if setting.gpu else machine.processor()
    header = {**machine.describe(device), "method": report.method(setting)}
    _say(f"{device}; " + ", ".join(" ".join(pair) for pair in header["versions"].items()))
    _say(header["method"])
    decoders = [case for case in chosen if case.suite == decoder_suite.SUITE]
    if decoders:
        _say(decoder_runner.METHOD)
    _say("In brackets: jaxquant's speed over the peer's, or its share of the peer's bandwidth.")
    if not setting.torch:
        _say("torch's peers are left out: no torch is installed for this device.")
    _say(f"Compiling {len(chosen)} cases ...")
    apart = cpu_suite.NAME, decoder_suite.SUITE  # their own runners, and targets for a CPU
    runner = Runner(setting, [case for case in chosen if case.suite not in apart])
    cpu_runner = CpuRunner([case for case in chosen if case.suite == cpu_suite.NAME])
    _say(f"Compiled after {time.monotonic() - start:.0f} s.\n\n{'case':<42}{'jaxquant':>9}   peers")

    with_targets = [case for case in cases if setting.gpu or case.suite in apart]
    rows: list[Row] = []
    decoder_rows = decoder_runner.DecoderRunner(decoders).rows()
    for new_rows in itertools.chain(runner.rows(), cpu_runner.rows(), decoder_rows):
        rows += new_rows
        _say("\n".join(line for row in new_rows for line in report.row_lines(row)))
        if path is not None:
            records = report.records(rows, standings(with_targets, rows))
            report.write_json(path, {**header, "finished": len(rows) == len(chosen), **records})

    if summary := standings(with_targets, rows):
        set_for = "Hopper" if setting.gpu else "AVX2 and AMX"
        _say(f"\nTargets, set for {set_for}. Means are geometric.")
        _say("\n".join(map(report.standing_line, summary)))
    failures = sum(isinstance(row.ours, Failure) for row in rows)
    _say(
        f"\nTimed {len(rows) - failures} of {len(rows)} cases in {time.monotonic() - start:.0f} s."
    )
    return not failures
