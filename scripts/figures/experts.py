"""The tables of the experts suite."""
# ruff: noqa: RUF001

from jaxquant._cli.benchmark.cases import LIMIT, READ
from jaxquant._cli.benchmark.experts_suite import GROUPED_MM, RAGGED_DOT, SCALED_GROUPED_MM, SUITE
from jaxquant._cli.benchmark.record import Entry, Record

from .cells import Pair, dimensions, mean, our_times, peer_times, ratios, suite, table


def _part(record: Record, *parts: str) -> dict[tuple[str, str, tuple[int, ...]], list[Entry]]:
    """The cases that differ only in scheme, by their model, part and shape."""
    found: dict[tuple[str, str, tuple[int, ...]], list[Entry]] = {}
    for entry in suite(record, SUITE):
        model, part, *_ = entry.variant.split()
        if part in parts:
            found.setdefault((model, part, entry.shape), []).append(entry)
    return found


def _times(pair: Pair) -> list[str]:
    return [our_times(pair), ratios(pair, LIMIT)]


def layers(record: Record) -> str:
    jitted = _part(record, "jit")
    rows = (
        [
            model,
            f"{shape[0]:,}",
            *_times(pair),
            peer_times(pair, GROUPED_MM),
            our_times(jitted[model, "jit", shape]),
            peer_times(jitted[model, "jit", shape], RAGGED_DOT),
        ]
        for (model, _, shape), pair in _part(record, "layer").items()
    )
    heads = ["Model", "Tokens", "µs", "Of the limit", f"`{GROUPED_MM}`, µs"]
    return table([*heads, "Under `jit`, µs", f"`{RAGGED_DOT}`, µs"], rows)


def others(record: Record) -> str:
    by_model: dict[tuple[str, str], list[str]] = {}
    for (model, part, shape), pair in _part(record, "random", "skewed").items():
        by_model.setdefault((model, part), []).append(f"*{shape[0]}:* {ratios(pair, LIMIT)}")
    rows = [[*key, *cells] for key, cells in by_model.items()]
    return table(["Model", "Routing", *[""] * (len(rows[0]) - 2)], rows)


def products(record: Record) -> str:
    cases, peers = _part(record, "ragged"), (SCALED_GROUPED_MM, GROUPED_MM)
    rows = [
        [model, dimensions(shape), *_times(pair), *(ratios(pair, peer) for peer in peers)]
        for (model, _, shape), pair in cases.items()
    ]
    entries = [entry for pair in cases.values() for entry in pair]
    rows.append(["mean", "", "", *(mean(entries, peer) for peer in (LIMIT, *peers))])
    return table(["Model", "M×N×K", "µs", "Of the limit", *(f"`{peer}`" for peer in peers)], rows)


def stream(record: Record) -> str:
    (entries,) = _part(record, "stream").values()
    rows = ([e.variant.split(" ", 2)[2], our_times([e]), ratios([e], READ)] for e in entries)
    return table(["", "µs", "Of read bandwidth"], rows)
