"""The sweep's tables: the README's headline, the means by band, and every case."""
# ruff: noqa: RUF001

from jaxquant._cli.benchmark.means import ALL, Mean, sweep_cases, sweep_means
from jaxquant._cli.benchmark.record import Entry, Record
from jaxquant._cli.benchmark.sweep_shapes import BANDS
from jaxquant._cli.benchmark.sweep_suite import PEERS, SUITE

from .cells import dimensions, ratios, suite, table

_HEADLINES = {
    "linear": "fp8 `linear`, quantisation included, against bfloat16",
    "gated": "A gated MLP in fp8, against bfloat16",
    "fp8": "The fp8 product with per-row scales, against cuBLASLt's per-tensor fp8",
    "int8": "The int8 product, against the same",
    "fp8-block": "The block-scaled fp8 product, against the same",
}


def _means(record: Record) -> dict[str, dict[str, Mean]]:
    means = {kind: sweep_means(suite(record, SUITE), kind) for kind in PEERS}
    for kind, by_band in means.items():
        if ALL not in by_band:
            raise ValueError(f"`{record.header['command']}` has no ratio for {kind}")
    return means


def _mean(mean: Mean) -> str:
    lacking = "" if mean.measured == mean.cases else f" in {mean.measured} of {mean.cases} cases"
    return f"{mean.mean:.2f}×{lacking}"


def headline(record: Record) -> str:
    means = {kind: by_band[ALL] for kind, by_band in _means(record).items()}
    rows = (
        [what, _mean(mean), f"{mean.worst:.2f}× at {dimensions(mean.worst_case.shape)}"]
        for kind, what in _HEADLINES.items()
        for mean in [means[kind]]
    )
    return table(["", "Mean", "Worst case"], rows)


def bands(record: Record) -> str:
    means = _means(record)

    def cell(mean: Mean | None) -> str:
        return f"{_mean(mean)} ({mean.worst:.2f}×)" if mean else "not timed"

    def losses(kind: str) -> str:
        found = [entry.ratios[PEERS[kind]] for entry in sweep_cases(record.entries, kind)]
        return f"{sum(ratio < 1 for ratio in found if ratio)} of {len(found)}"

    labels = [*(band.label for band in BANDS), ALL]
    rows = [[label, *(cell(means[kind].get(label)) for kind in PEERS)] for label in labels]
    rows.append(["worst at", *(dimensions(means[kind][ALL].worst_case.shape) for kind in PEERS)])
    rows.append(["cases lost", *map(losses, PEERS)])
    return table(["M", *PEERS], rows)


def layers(record: Record) -> str:
    """A row for each layer, and a cell for each band."""
    found: dict[tuple[str, str], dict[int, list[Entry]]] = {}
    for entry in suite(record, SUITE):
        layer = entry.variant.rpartition(" ")[0], dimensions(entry.shape[1:])
        found.setdefault(layer, {}).setdefault(entry.shape[0], []).append(entry)

    def cell(m: int, entries: list[Entry]) -> str:
        each = (ratios([entry], *entry.peers).removesuffix("×") for entry in entries)
        return f"*{m}:* {' / '.join(each)}"

    rows = ([*layer, *(cell(*item) for item in by_m.items())] for layer, by_m in found.items())
    return table(["Layer", "N×K", *(band.label for band in BANDS)], rows)
