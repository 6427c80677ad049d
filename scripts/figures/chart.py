"""The README's chart, from the sweep: layers against bfloat16, and products against cuBLASLt."""
# ruff: noqa: RUF001

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxquant._basics.files import replacing
from jaxquant._cli.benchmark.means import ALL, sweep_cases, sweep_means
from jaxquant._cli.benchmark.record import Entry, Record
from jaxquant._cli.benchmark.sweep_shapes import BANDS
from jaxquant._cli.benchmark.sweep_suite import PEERS, SUITE

from .cells import suite

_STYLES = {
    "linear": ("linear", "#d55e00", "o"),
    "gated": ("gated MLP", "#5d3a9b", "D"),
    "int8": ("int8", "#0072b2", "o"),
    "fp8": ("fp8", "#e69f00", "s"),
    "fp8-block": ("fp8 in blocks", "#009e73", "^"),
}


def _series(axes: Axes, entries: Sequence[Entry], kind: str) -> None:
    name, colour, marker = _STYLES[kind]
    means = sweep_means(entries, kind)
    cases = [each for each in sweep_cases(entries, kind) if each.ratios[PEERS[kind]]]
    ratios = [each.ratios[PEERS[kind]] or 0 for each in cases]
    axes.plot([each.shape[0] for each in cases], ratios, ".", color=colour, alpha=0.3)

    timed = [band for band in BANDS if band.label in means]
    overall = means[ALL]
    axes.plot(
        [math.sqrt(band.first * band.last) for band in timed],
        [means[band.label].mean for band in timed],
        color=colour,
        marker=marker,
        zorder=3,
        label=f"{name}: mean {overall.mean:.2f}×, worst {overall.worst:.2f}×",
    )
    axes.plot(overall.worst_case.shape[0], overall.worst, "o", color=colour, mfc="none", ms=9)


def _panel(axes: Axes, entries: Sequence[Entry], kinds: Sequence[str], title: str) -> None:
    for kind in kinds:
        _series(axes, entries, kind)
    low, high = axes.get_ylim()
    low = min(low - (high - low) / 20, 1 - (high - 1) / 8)  # so that parity is always in view
    axes.set(xlabel="tokens (M)", xscale="log", ylim=(low, max(high, 1.05)))
    axes.axhspan(low, 1, color="0.92", zorder=0)
    axes.axhline(1, color="0.2", linewidth=1, zorder=1)
    axes.text(0.01, 0.015, "jaxquant is slower", color="0.35", transform=axes.transAxes)
    edges = [BANDS[0].first, *(band.last for band in BANDS)]
    axes.set_xticks(edges, map(str, edges))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, fontsize="medium", loc="left")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), frameon=False, fontsize="small")


def draw(record: Record, path: Path, source: str) -> None:
    """`source` goes into the PNG's metadata, to say which results it shows."""
    entries = suite(record, SUITE)
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    _panel(
        left, entries, ("linear", "gated"), "fp8 layers, quantisation included,\nagainst bfloat16"
    )
    _panel(
        right,
        entries,
        ("int8", "fp8", "fp8-block"),
        "scaled_matmul\nagainst cuBLASLt's fp8 with per-tensor scales",
    )
    left.set_ylabel(f"speed-up on an {record.header['device']}")
    figure.supxlabel(
        "Dots are the layers of ten models, lines their geometric mean in each band of M, "
        "and rings the worst cases.",
        fontsize="small",
    )
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=130, metadata={"Source": source})
