"""Batches of JAX calls, and JAX's profiler as a tracer."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxquant._cli.benchmark.clock import FLUSHED_BYTES, Activity, Tracer


def one_after_another(function: Callable[..., Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function to jit, which calls `function` on each of a list of argument sets."""
    traced_once = jax.jit(function)

    def batch(argument_sets: Sequence[Any]) -> list[Any]:
        results: list[Any] = []
        for arguments in argument_sets:
            if results:  # XLA must neither fuse this call with the last, nor run the two at once
                results[-1], arguments = jax.lax.optimization_barrier((results[-1], arguments))
            results.append(traced_once(*arguments))
        return results

    return batch


def _record(work: Callable[[], None]) -> list[Activity]:
    _separate()  # compiles it
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    return [
        Activity(round(event.start_ns), round(event.start_ns + event.duration_ns), event.name)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")  # the other lines group these same events
        for event in line.events
    ]


@functools.cache
def _separator_input() -> Any:
    return jax.device_put(np.zeros(FLUSHED_BYTES // 4, dtype=np.int32))


def _separate() -> None:
    # XLA names a kernel after its operation, and nothing else here counts bits.
    jax.lax.population_count(_separator_input()).block_until_ready()


TRACER = Tracer(_record, _separate)
