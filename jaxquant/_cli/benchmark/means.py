"""Many ratios as one."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from jaxquant._cli.benchmark.record import Entry


class Mean(NamedTuple):
    mean: float  # geometric
    worst: float
    worst_case: Entry
    measured: int  # the cases in which both contestants got a time
    cases: int


def mean_of(entries: Sequence[Entry], peer: str) -> Mean | None:
    """None if no case has a ratio to `peer`."""
    ratios = [(ratio, entry) for entry in entries if (ratio := entry.ratios.get(peer))]
    if not ratios:
        return None
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    return Mean(mean, *min(ratios, key=lambda pair: pair[0]), len(ratios), len(entries))
