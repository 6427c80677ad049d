"""Results as lines of text."""

from collections.abc import Iterator

from jaxquant._cli.benchmark import machine
from jaxquant._cli.benchmark.cases import BANDWIDTHS, OURS, Setting
from jaxquant._cli.benchmark.clock import MAX_CALLS, ROTATED_BYTES, ROUNDS
from jaxquant._cli.benchmark.results import Failure, Outcome, Row, Standing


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
        "overhead suite goes by the wall clock, for each layer of a chain."
    )


def _ratio(value: float, peer: str) -> str:
    return f"{value:.1%}" if peer in BANDWIDTHS else f"{value:.2f}x"


def _time(outcome: Outcome) -> str:
    return outcome.status if isinstance(outcome, Failure) else f"{outcome[0]:.2f}"


def row_lines(row: Row) -> Iterator[str]:
    cells = [f"{row.case.name:<42}{_time(row.ours):>9}"]
    for peer, outcome in row.peers.items():
        ratio = row.ratio(peer)
        cells.append(f"{peer} {_time(outcome)}" + (f" ({_ratio(ratio, peer)})" if ratio else ""))
    yield "   ".join(cells)
    for name, outcome in {OURS: row.ours, **row.peers}.items():
        if isinstance(outcome, Failure):
            yield f"    {name}: {outcome.reason}"


def standing_line(standing: Standing) -> str:
    target = standing.target

    def figure(value: float, goal: float | None) -> str:
        wanted = "" if goal is None else f" (target {_ratio(goal, target.peer)})"
        return _ratio(value, target.peer) + wanted

    return (
        f"{standing.verdict:<11}{standing.suite}, {target.title}, against {target.peer}: "
        f"mean {figure(standing.mean, target.mean)}, worst {figure(standing.worst, target.worst)} "
        f"at {standing.worst_case.removeprefix(standing.suite).strip()}; "
        f"{standing.measured} of {standing.cases} cases"
    )
