"""Many ratios as one."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from jaxquant._cli.benchmark.record import Entry
from jaxquant._cli.benchmark.sweep_shapes import BANDS
from jaxquant._cli.benchmark.sweep_suite import PEERS, SUITE

ALL = "all"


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


def sweep_cases(entries: Sequence[Entry], kind: str) -> list[Entry]:
    return [each for each in entries if each.suite == SUITE and each.variant.split()[-1] == kind]


def sweep_means(entries: Sequence[Entry], kind: str) -> dict[str, Mean]:
    """For each band of M that has any ratio, by its label, and then for `ALL`."""
    cases = sweep_cases(entries, kind)
    parts = {b.label: [each for each in cases if b.first <= each.shape[0] <= b.last] for b in BANDS}
    means = {label: mean_of(part, PEERS[kind]) for label, part in (parts | {ALL: cases}).items()}
    return {label: mean for label, mean in means.items() if mean}
