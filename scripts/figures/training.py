"""The tables of the training suite."""
# ruff: noqa: RUF001

from jaxquant._api.weights import SCHEMES
from jaxquant._cli.benchmark.linear_suite import BFLOAT16
from jaxquant._cli.benchmark.record import Record
from jaxquant._cli.benchmark.training_suite import FLAX, SUITE

from .cells import (
    COMPARISON_HEADS,
    Pair,
    comparison,
    dimensions,
    mean,
    our_times,
    pairs,
    peer_times,
    ratios,
    suite,
    table,
)


def _parts(record: Record, part: str) -> list[Pair]:
    cases = pairs(suite(record, SUITE), words=tuple(SCHEMES))
    return [pair for (_, kind), pair in cases.items() if kind.endswith(part)]


def layers(record: Record) -> str:
    rows = []
    for part in ("dense", "odd"):
        cases = _parts(record, part)
        for pair in cases:
            peers = (peer_times(pair, peer) for peer in (BFLOAT16, FLAX))
            ours = (f"{our_times([entry])} ({ratios([entry], BFLOAT16)})" for entry in pair)
            rows.append([dimensions(pair[0].shape), *peers, *ours])
        rows.append(["mean", "", "", *(mean(each, BFLOAT16) for each in zip(*cases, strict=True))])
    return table(["M×N×K", BFLOAT16, FLAX, *SCHEMES], rows)


def others(record: Record) -> str:
    def row(what: str, pair: Pair) -> list[str]:
        (peer,) = pair[0].peers
        return [what, dimensions(pair[0].shape), *comparison(pair, peer)]

    rows = [row(pair[0].variant.split()[0], pair) for pair in _parts(record, "ragged")]
    rows += [row("four blocks", pair) for pair in _parts(record, "blocks")]
    return table(["What", "Shape", *COMPARISON_HEADS], rows)
