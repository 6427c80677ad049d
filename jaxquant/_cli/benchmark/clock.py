"""Times batches of calls: by the device's own record on a GPU, and by the wall clock on a CPU."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

ROTATED_BYTES = 200_000_000  # several times any L2 cache
FLUSHED_BYTES = 2**27  # read between batches, so that none finds what another left in L2
MAX_CALLS = 32
ROUNDS = 9


class Batch(NamedTuple):
    run: Callable[[], Sequence[Any]]  # makes the calls, waits for them, and returns their results
    calls: int


class Activity(NamedTuple):
    """A kernel, copy or fill on the device."""

    start_ns: int
    end_ns: int
    name: str


class Tracer(NamedTuple):
    record: Callable[[Callable[[], None]], list[Activity]]  # all that the device does in a call
    separate: Callable[[], None]  # runs one kernel that no batch uses, and waits for it


class Timing(NamedTuple):
    microseconds: float  # of one call
    launches: float | None = None  # device activities in one call
    kernels: tuple[str, ...] = ()


class TraceError(RuntimeError):
    """The trace does not show what was run."""


def calls_per_batch(input_bytes: int) -> int:
    """How many sets of inputs it takes to keep each out of the cache until its next turn."""
    return min(max(math.ceil(ROTATED_BYTES / input_bytes), 2), MAX_CALLS)


def busy_ns(activities: Iterable[Activity]) -> int:
    """The time in which anything ran: overlaps count once, and gaps not at all."""
    total = counted_until = 0
    for start, end, _ in sorted(activities):
        total += max(end - max(start, counted_until), 0)
        counted_until = max(counted_until, end)
    return total


def split_at_separators(trace: Iterable[Activity], batches: int) -> list[list[Activity]]:
    """The activities of each batch. A separator comes before each batch, and ends the trace."""
    ordered = sorted(trace)
    separators = [i for i, activity in enumerate(ordered) if activity.name == ordered[-1].name]
    if len(separators) != batches + 1:
        raise TraceError(
            f"the profiler saw {len(separators)} of {batches + 1} separators, "
            f"among {len(ordered)} device activities"
        )
    return [ordered[before + 1 : after] for before, after in itertools.pairwise(separators)]


def _trace(
    batches: Sequence[Batch], tracer: Tracer, rounds: int, margin_s: float
) -> list[list[Activity]]:
    def work() -> None:
        # Profilers drop what seems to lie outside the session, and the device's clock is skewed.
        time.sleep(margin_s)
        for batch in batches:
            batch.run()
        tracer.separate()
        for _ in range(rounds):
            for batch in batches:
                batch.run()
                tracer.separate()
        time.sleep(margin_s)

    return split_at_separators(tracer.record(work), rounds * len(batches))


def _timing(runs: Sequence[Sequence[Activity]], calls: int) -> Timing:
    return Timing(
        statistics.median(map(busy_ns, runs)) / calls / 1e3,
        statistics.median(map(len, runs)) / calls,
        tuple(dict.fromkeys(activity.name for activity in runs[-1])),
    )


def device_times(batches: Sequence[Batch], tracer: Tracer, rounds: int = ROUNDS) -> list[Timing]:
    """Median device times. The batches take turns, so that throttling slows them all alike."""
    try:
        runs = _trace(batches, tracer, rounds, margin_s=0.01)
    except TraceError:
        runs = _trace(batches, tracer, rounds, margin_s=0.25)
    return [_timing(runs[i :: len(batches)], batch.calls) for i, batch in enumerate(batches)]


def wall_times(batches: Sequence[Batch], rounds: int = ROUNDS, pause_s: float = 0) -> list[Timing]:
    """Median elapsed times, with the batches taking turns."""
    microseconds: list[list[float]] = [[] for _ in batches]
    for _ in range(rounds):
        for samples, batch in zip(microseconds, batches, strict=True):
            if pause_s:
                time.sleep(pause_s)
            start = time.perf_counter()
            batch.run()
            samples.append((time.perf_counter() - start) * 1e6 / batch.calls)
    return [Timing(statistics.median(samples)) for samples in microseconds]
