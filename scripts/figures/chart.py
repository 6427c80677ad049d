"""The README's chart: `linear` against bfloat16, and the product against cuBLASLt."""
# ruff: noqa: RUF001

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxquant._basics.files import replacing
from jaxquant._cli.benchmark.linear_suite import BFLOAT16
from jaxquant._cli.benchmark.matmul_suite import SCALED_MM
from jaxquant._cli.benchmark.products import LARGE_CUBE
from jaxquant._cli.benchmark.record import Entry, Record

from .cells import dimensions, suite

_STYLES = {"int8": ("#0072b2", "o"), "fp8": ("#e69f00", "s"), "fp8-block": ("#009e73", "^")}
_SIDE_STEP = 0.14  # between the dots of two schemes


def _ratios_by_tokens(entries: Sequence[Entry], scheme: str, peer: str) -> dict[int, list[float]]:
    found: dict[int, list[float]] = {}
    for entry in entries:
        if entry.variant == scheme and (value := entry.ratios.get(peer)):
            found.setdefault(entry.shape[0], []).append(value)
    return found


def _panel(axes: Axes, entries: Sequence[Entry], peer: str, title: str) -> None:
    series = {s: found for s in _STYLES if (found := _ratios_by_tokens(entries, s, peer))}
    tokens = sorted({count for found in series.values() for count in found})
    for index, (scheme, found) in enumerate(series.items()):
        colour, marker = _STYLES[scheme]
        side = (index - (len(series) - 1) / 2) * _SIDE_STEP
        places = [tokens.index(count) + side for count in found]
        means = [statistics.geometric_mean(values) for values in found.values()]
        axes.plot(places, means, color=colour, marker=marker, label=scheme)
        for place, values in zip(places, found.values(), strict=True):
            axes.plot([place] * len(values), values, ".", color=colour, alpha=0.45)

    low, high = axes.get_ylim()
    low = min(low, 1 - (high - 1) / 8)  # so that parity is always in view
    axes.set(xlabel="tokens (M)", ylim=(low, max(high, 1.05)))
    axes.axhspan(low, 1, color="0.92", zorder=0)
    axes.axhline(1, color="0.2", linewidth=1, zorder=1)
    axes.text(0.01, 0.015, "jaxquant is slower", color="0.35", transform=axes.transAxes)
    axes.set_xticks(range(len(tokens)), map(str, tokens))
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, fontsize="medium", loc="left")


def draw(record: Record, path: Path, source: str) -> None:
    """`source` goes into the PNG's metadata, to say which results it shows."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    title = "linear, quantisation included,\nagainst bfloat16"
    _panel(left, suite(record, "linear"), BFLOAT16, title)
    title = "scaled_matmul\nagainst cuBLASLt's fp8 with per-tensor scales"
    _panel(right, suite(record, "matmul"), SCALED_MM, title)
    left.set_ylabel(f"speed-up on an {record.header['device']}")
    figure.legend(*right.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.supxlabel(
        "Dots are Llama-3-8B's four layers, and lines their geometric mean. "
        f"The last point is {dimensions(LARGE_CUBE)}.",
        fontsize="small",
    )
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=130, metadata={"Source": source})
