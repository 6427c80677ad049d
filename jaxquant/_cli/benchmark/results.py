"""Ratios from times, and how they stand against the targets."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxquant._cli.benchmark.cases import BANDWIDTHS, Case, Target
from jaxquant._cli.benchmark.clock import Timing


class Failure(NamedTuple):
    """The contestant raised an error, or gave a wrong result, or could not be measured."""

    status: Literal["refused", "wrong", "failed"]
    reason: str


class Size(NamedTuple):
    megabytes: float


Outcome: TypeAlias = Timing | Size | Failure


def unless_within(error: float, tolerance: float) -> Failure | None:
    if error <= tolerance:
        return None
    return Failure("wrong", f"an error of {error:.3g}, where {tolerance} is allowed")


class Row(NamedTuple):
    case: Case
    ours: Outcome
    peers: dict[str, Outcome]

    def ratio(self, peer: str) -> float | None:
        """Our speed over the peer's; for the copy, our share of its bandwidth."""
        theirs = self.peers.get(peer)
        if isinstance(self.ours, Size) and isinstance(theirs, Size):
            return theirs.megabytes / self.ours.megabytes
        if not (isinstance(self.ours, Timing) and isinstance(theirs, Timing)):
            return None
        ratio = theirs.microseconds / self.ours.microseconds
        return ratio * self.case.traffic if peer in BANDWIDTHS else ratio


class Standing(NamedTuple):
    suite: str
    target: Target
    verdict: Literal["met", "missed", "incomplete"]
    measured: int
    cases: int
    mean: float  # geometric
    worst: float
    worst_case: str


def _fastest(outcomes: Sequence[Outcome]) -> Outcome:
    timings = [outcome for outcome in outcomes if isinstance(outcome, Timing)]
    return min(timings, key=lambda timing: timing.microseconds) if timings else outcomes[0]


def make_row(case: Case, outcomes: Mapping[Any, Outcome]) -> Row:
    by_name: dict[str, list[Outcome]] = {}
    for peer in case.peers:
        by_name.setdefault(peer.name, []).append(outcomes[peer])
    return Row(case, outcomes[case.ours], {name: _fastest(each) for name, each in by_name.items()})


def _only_peer_refused(row: Row, peer: str) -> bool:
    theirs = row.peers.get(peer)
    refused = isinstance(theirs, Failure) and theirs.status == "refused"
    return refused and isinstance(row.ours, Timing)


def _standing(suite: str, target: Target, cases: int, rows: Sequence[Row]) -> Standing | None:
    ratios = {r.case.name: ratio for r in rows if (ratio := r.ratio(target.peer)) is not None}
    if not ratios:
        return None
    mean = statistics.geometric_mean(ratios.values())
    worst, worst_case = min((ratio, name) for name, ratio in ratios.items())
    complete = len(ratios) + sum(_only_peer_refused(row, target.peer) for row in rows) == cases
    verdict: Literal["met", "missed", "incomplete"] = "met" if complete else "incomplete"
    if worst < (target.worst or 0) or (complete and mean < (target.mean or 0)):
        verdict = "missed"
    return Standing(suite, target, verdict, len(ratios), cases, mean, worst, worst_case)


def standings(cases: Sequence[Case], rows: Sequence[Row]) -> list[Standing]:
    """One for each target with any ratio. `cases` includes those that have not been run."""
    found = []
    for suite, target in dict.fromkeys((c.suite, target) for c in cases for target in c.targets):
        names = {case.name for case in cases if case.suite == suite and target in case.targets}
        held = [row for row in rows if row.case.name in names]
        found.append(_standing(suite, target, len(names), held))
    return [standing for standing in found if standing is not None]
