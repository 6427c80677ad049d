"""Results as the cells of Markdown tables."""
# ruff: noqa: RUF001

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from jaxquant._basics.types import Shape
from jaxquant._cli.benchmark.cases import BANDWIDTHS, DTYPES
from jaxquant._cli.benchmark.means import mean_of
from jaxquant._cli.benchmark.record import Entry, Record
from jaxquant._cli.benchmark.results import Failure, Outcome, Size

Pair: TypeAlias = Sequence[Entry]  # cases that share a cell


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def suite(record: Record, name: str) -> list[Entry]:
    entries = [entry for entry in record.entries if entry.suite == name]
    if not entries:
        raise ValueError(f"`{record.header['command']}` did not run the {name} suite")
    return entries


def pairs(entries: Iterable[Entry], words: Sequence[str] = DTYPES) -> dict[tuple[Shape, str], Pair]:
    """Groups the cases whose names differ only in `words`, by their shape and other words."""
    groups: dict[tuple[Shape, str], list[Entry]] = {}
    for entry in entries:
        rest = " ".join(word for word in entry.variant.split() if word not in words)
        groups.setdefault((entry.shape, rest), []).append(entry)
    return dict(groups)


def dimensions(shape: Shape) -> str:
    return "×".join(map(str, shape))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def amount(outcome: Outcome) -> str:
    """Microseconds or megabytes; or why there are none."""
    if isinstance(outcome, Failure):
        return outcome.status
    return number(outcome.megabytes if isinstance(outcome, Size) else outcome.microseconds)


def ratio(value: float, peer: str) -> str:
    return f"{value * 100:.0f} %" if peer in BANDWIDTHS else f"{value:.2f}×"


def mean(entries: Sequence[Entry], peer: str) -> str:
    found = mean_of(entries, peer)
    return ratio(found.mean, peer) if found else ""


def _each(pair: Pair, cell: Callable[[Entry], str]) -> str:
    return " / ".join(filter(None, map(cell, pair)))


def our_times(pair: Pair) -> str:
    return _each(pair, lambda entry: amount(entry.ours))


def peer_times(pair: Pair, peer: str) -> str:
    """Once, if the cases share their peer."""
    outcomes = dict.fromkeys(entry.peers[peer] for entry in pair if peer in entry.peers)
    return " / ".join(map(amount, outcomes))


def ratios(pair: Pair, peer: str) -> str:
    def cell(entry: Entry) -> str:
        if peer not in entry.peers:
            return ""
        if (value := entry.ratios[peer]) is not None:
            return ratio(value, peer)
        if isinstance(entry.ours, Failure):
            return f"jaxquant {entry.ours.status}"
        return f"peer {amount(entry.peers[peer])}"

    return _each(pair, cell)


COMPARISON_HEADS = "µs", "Peer", "Its µs", "Ratio"


def comparison(pair: Pair, peer: str, label: str | None = None) -> list[str]:
    """The cells under `COMPARISON_HEADS`. Without a label, the peer's name is set as code."""
    return [our_times(pair), label or f"`{peer}`", peer_times(pair, peer), ratios(pair, peer)]
