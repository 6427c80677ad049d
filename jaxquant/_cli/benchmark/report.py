"""Results as lines of text."""

from collections.abc import Iterator, Sequence

from jaxquant._cli.benchmark import experts_suite, machine
from jaxquant._cli.benchmark.cases import BANDWIDTHS, OURS, Setting
from jaxquant._cli.benchmark.clock import MAX_CALLS, ROTATED_BYTES, ROUNDS
from jaxquant._cli.benchmark.means import ALL, Mean, mean_of, sweep_means
from jaxquant._cli.benchmark.record import Entry
from jaxquant._cli.benchmark.results import Failure, Outcome, Row
from jaxquant._cli.benchmark.sweep_shapes import BANDS
from jaxquant._cli.benchmark.sweep_suite import PEERS


def method(setting: Setting) -> str:
    if not setting.gpu:
        return (
            f"Microseconds a call by the wall clock: the median of {ROUNDS} batches. The cpu suite "
            f"rotates its weights through {machine.bytes_past_caches() // 10**6} MB, and gives a "
            "contestant fewer batches once it has had 2 s; the other suites use small shapes."
        )
    return (
        f"Microseconds of device time a call: the median of {ROUNDS} batches. Inputs span "
        f"{ROTATED_BYTES // 10**6} MB, but a batch has at most {MAX_CALLS} calls, so inputs under "
        f"{ROTATED_BYTES // MAX_CALLS // 10**6} MB span less. L2 is flushed between batches. The "
        "overhead suite goes by the wall clock, for each layer of a chain, and so do transform "
        "and the decoders."
    )


def _ratio(value: float, peer: str) -> str:
    return f"{value:.1%}" if peer in BANDWIDTHS else f"{value:.2f}x"


def _time(outcome: Outcome) -> str:
    return outcome.status if isinstance(outcome, Failure) else f"{outcome[0]:.2f}"


def row_lines(row: Row, width: int = 0) -> Iterator[str]:
    cells = [f"{row.case.name:<{width}}{_time(row.ours):>9}"]
    for peer, outcome in row.peers.items():
        ratio = row.ratio(peer)
        cells.append(f"{peer} {_time(outcome)}" + (f" ({_ratio(ratio, peer)})" if ratio else ""))
    cells += [f"{name}: {value:g}" for name, value in row.facts]
    yield "   ".join(cells)
    for name, outcome in {OURS: row.ours, **row.peers}.items():
        if isinstance(outcome, Failure):
            yield f"    {name}: {outcome.reason}"


def _mean_line(title: str, peer: str, mean: Mean) -> str:
    return (
        f"{title}, against {peer}: mean {_ratio(mean.mean, peer)}, "
        f"worst {_ratio(mean.worst, peer)} at {mean.worst_case.name}; "
        f"{mean.measured} of {mean.cases} cases"
    )


def _sweep_lines(entries: Sequence[Entry]) -> Iterator[str]:
    kinds = {kind: means for kind in PEERS if (means := sweep_means(entries, kind))}
    if not kinds:
        return
    for kind, means in kinds.items():
        yield _mean_line(f"sweep {kind}", PEERS[kind], means[ALL])
    yield f"\n{'M; mean (worst)':<16}" + "".join(f"{kind:>14}" for kind in kinds)
    for label in (*(band.label for band in BANDS), ALL):
        found = [means.get(label) for means in kinds.values()]
        cells = (f"{each.mean:.2f} ({each.worst:.2f})" if each else "" for each in found)
        if any(found):
            yield f"{label:<16}" + "".join(f"{cell:>14}" for cell in cells)


def _series(entry: Entry) -> str | None:
    if entry.suite == experts_suite.SUITE:  # over all models
        return f"{entry.suite} {entry.variant.partition(' ')[2]}"
    return f"{entry.suite} {entry.variant}" if entry.suite in ("matmul", "linear") else None


def mean_lines(entries: Sequence[Entry]) -> Iterator[str]:
    """For the suites that time the same thing at many shapes."""
    series: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        if title := _series(entry):
            for peer in entry.peers:
                series.setdefault((title, peer), []).append(entry)
    for (title, peer), alike in series.items():
        if mean := mean_of(alike, peer):
            yield _mean_line(title, peer, mean)
    yield from _sweep_lines(entries)
