"""Ratios from times."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxquant._cli.benchmark.cases import BANDWIDTHS, LIMIT, Bound, Case, WrongResult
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


def check_within(error: Any, tolerance: float) -> None:
    """For a `Stopwatch`."""
    if wrong := unless_within(float(error), tolerance):
        raise WrongResult(wrong.reason)


class Row(NamedTuple):
    case: Case
    ours: Outcome
    peers: dict[str, Outcome]
    facts: tuple[tuple[str, float], ...] = ()  # whatever else was counted, by name

    def ratio(self, peer: str) -> float | None:
        """Our speed over the peer's; for the copy, our share of its bandwidth."""
        theirs = self.peers.get(peer)
        if isinstance(self.ours, Size) and isinstance(theirs, Size):
            return theirs.megabytes / self.ours.megabytes
        if not (isinstance(self.ours, Timing) and isinstance(theirs, Timing)):
            return None
        ratio = theirs.microseconds / self.ours.microseconds
        return ratio * self.case.traffic if peer in BANDWIDTHS else ratio


def _fastest(outcomes: Sequence[Outcome]) -> Outcome:
    timings = [outcome for outcome in outcomes if isinstance(outcome, Timing)]
    return min(timings, key=lambda timing: timing.microseconds) if timings else outcomes[0]


def _limit(bounds: Sequence[Bound], outcomes: Mapping[Any, Outcome]) -> Outcome:
    microseconds = []
    for bound in bounds:
        fastest = _fastest([outcomes[each] for each in bound.yardsticks])
        if not isinstance(fastest, Timing):
            return fastest
        microseconds.append(fastest.microseconds * bound.calls)
    return Timing(max(microseconds))


def make_row(case: Case, outcomes: Mapping[Any, Outcome]) -> Row:
    by_name = {LIMIT: [_limit(case.bounds, outcomes)]} if case.bounds else {}
    for peer in case.peers:
        by_name.setdefault(peer.name, []).append(outcomes[peer])
    return Row(case, outcomes[case.ours], {name: _fastest(each) for name, each in by_name.items()})
