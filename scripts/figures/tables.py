"""The text that stands between each pair of markers in the docs."""
# ruff: noqa: RUF001

import math
from collections.abc import Callable, Sequence

from jaxquant._cli.benchmark.cases import COPY, DTYPES, READ, XLA
from jaxquant._cli.benchmark.clock import Timing
from jaxquant._cli.benchmark.cpu_suite import FASTER
from jaxquant._cli.benchmark.linear_suite import BFLOAT16
from jaxquant._cli.benchmark.matmul_suite import BLOCK, FAST, SCALED_MM
from jaxquant._cli.benchmark.quantize_suite import COMPILE
from jaxquant._cli.benchmark.record import Entry, Record

from . import experts, models, sweep, training
from .cells import (
    COMPARISON_HEADS,
    Pair,
    amount,
    comparison,
    dimensions,
    mean,
    number,
    our_times,
    pairs,
    peer_times,
    ratios,
    suite,
    table,
)

_QUANTIZER_WORDS = {
    "plain": "",
    "silu": "SiLU",
    "rms": "RMS norm",
    "add-rms": "add and RMS norm",
    "weight": "`quantize_weight`",
    "row": "per row",
    "column": "per column",
    "tensor": "per tensor",
    "1x128": "(1, 128)",
    "128x128": "(128, 128)",
}
_OVERHEADS = {
    "eager": "an eager torch `scaled_matmul`",
    "layer": "an eager torch `QuantizedLinear`",
    "llama": "one token through eight of transformers' Llama blocks, eagerly",
    "unrolled": "a layer of the chain, unrolled",
    "scan": "a layer of the chain, as a `scan` with `index`",
    "compile": "tracing and compiling a layer of the chain",
}


def _provenance(record: Record) -> str:
    header = record.header
    on_gpu = header["device"] != header["cpu"]
    build = f"CUDA {header['cuda']}" if on_gpu else f"Level {header['cpu_kernels']}"
    shown = (pair for pair in header["versions"].items() if pair[0] in ("jaxquant", "jax", "torch"))
    versions = ", ".join(map(" ".join, shown))
    return f"{header['device']}. {build}; {versions}.\n\n```sh\n{header['command']}\n```"


def _quantizer(kind: str) -> str:
    return ", ".join(filter(None, (_QUANTIZER_WORDS.get(word, word) for word in kind.split())))


def _quantize(record: Record) -> str:
    cases = pairs(suite(record, "quantize"))
    large = [shape for shape, kind in cases if kind == "plain column"]  # these have every kind

    def columns(pair: Pair) -> list[str]:
        return [our_times(pair), ratios(pair, COPY), ratios(pair, XLA)]

    by_kind = (
        [_quantizer(kind), *(cell for each in large for cell in columns(cases[each, kind]))]
        for shape, kind in cases
        if shape == large[0]
    )
    others = (
        [dimensions(shape), _quantizer(kind), *columns(pair), ratios(pair, COMPILE)]
        for (shape, kind), pair in cases.items()
        if shape not in large
    )
    heads = [head for shape in large for head in (f"{dimensions(shape)}, µs", "Of copy", XLA)]
    other_heads = ["Input", "", "µs", "Of copy", XLA, COMPILE]
    return f"{table(['', *heads], by_kind)}\n\n{table(other_heads, others)}"


def _products(record: Record) -> str:
    odd = [entry for entry in suite(record, "matmul") if XLA in entry.peers]
    products, layers = (pairs(suite(record, name), words=()) for name in ("matmul", "linear"))
    rows = (
        [
            dimensions(shape),
            peer_times(products[shape, "fp8"], SCALED_MM),
            *(ratios(products[shape, dtype], SCALED_MM) for dtype in DTYPES),
            ratios(products[shape, "fp8-fast"], FAST),
            *(ratios(products[shape, "fp8-block"], peer) for peer in (SCALED_MM, BLOCK)),
            peer_times(layers[shape, "fp8"], BFLOAT16),
            *(ratios(layers[shape, dtype], BFLOAT16) for dtype in DTYPES),
        ]
        for shape in dict.fromkeys(shape for shape, _ in layers)
    )

    def column(name: str, variant: str, peer: str) -> str:
        return mean([entry for entry in suite(record, name) if entry.variant == variant], peer)

    means = ["mean", "", *(column("matmul", dtype, SCALED_MM) for dtype in DTYPES)]
    means += [column("matmul", "fp8-fast", FAST)]
    means += [column("matmul", "fp8-block", peer) for peer in (SCALED_MM, BLOCK)]
    means += ["", *(column("linear", dtype, BFLOAT16) for dtype in DTYPES)]
    heads = ["M×N×K", "cuBLASLt, µs", *DTYPES, "fp8 fast", "block", "block against torch's"]
    heads += ["bfloat16, µs", *(f"`linear` {dtype}" for dtype in DTYPES)]
    odd_rows = (
        [dimensions(shape), our_times(pair), ratios(pair, XLA)]
        for (shape, _), pair in pairs(odd).items()
    )
    odd_heads = ["M×N×K", "µs", "XLA's 8-bit product"]
    return f"{table(heads, [*rows, means])}\n\n{table(odd_heads, odd_rows)}"


def _overhead(record: Record) -> str:
    rows = (
        [_OVERHEADS.get(kind, kind), dimensions(shape), *comparison(pair, peer)]
        for (shape, kind), pair in pairs(suite(record, "overhead")).items()
        for peer in pair[0].peers
    )
    return table(["What", "M×N×K", *COMPARISON_HEADS], rows)


def _read_bandwidth(entries: Sequence[Entry]) -> str:
    for entry in entries:
        if (share := entry.ratios.get(READ)) and isinstance(entry.ours, Timing):
            weight_bytes = math.prod(entry.shape[1:])
            return f"{number(weight_bytes / entry.ours.microseconds / 1e3 / share)} GB/s"
    return "not known"


def _cpu(record: Record) -> str:
    entries = suite(record, "cpu")

    def row(pair: Pair, kind: str) -> list[str]:
        peers = {name: each for name, each in pair[0].peers.items() if name not in (FASTER, READ)}
        return [
            dimensions(pair[0].shape),
            _quantizer(kind),
            our_times(pair),
            "; ".join(f"`{name}` {amount(outcome)}" for name, outcome in peers.items()),
            ratios(pair, FASTER) or ratios(pair, XLA),
            ratios(pair, READ),
        ]

    cases = pairs(entries, words=("from", "JAX", "torch"))
    heads = ["Shape", "", "µs", "Peers, µs", "Against the faster", f"Of {_read_bandwidth(entries)}"]
    return table(heads, (row(pair, kind) for (_, kind), pair in cases.items()))


SECTIONS: dict[str, Callable[[Record], str]] = {
    "run": _provenance,
    "headline": sweep.headline,
    "bands": sweep.bands,
    "layers": sweep.layers,
    "quantize": _quantize,
    "products": _products,
    "overhead": _overhead,
    "decoder": models.decoder,
    "moe-decoder": models.moe_decoder,
    "transform": models.transform,
    "training": training.layers,
    "other-training": training.others,
    "cpu": _cpu,
    "moe": experts.layers,
    "other-moe": experts.others,
    "ragged": experts.products,
    "stream": experts.stream,
}
