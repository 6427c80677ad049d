"""The tables of whole models: the decoders, and a transformer through `quantize_fn`."""

import math

from jaxquant._cli.benchmark import decoder_moe, decoder_suite, transform_suite
from jaxquant._cli.benchmark.cases import COPY
from jaxquant._cli.benchmark.record import Entry, Record
from jaxquant._cli.benchmark.results import Failure, Outcome, Size

from .cells import COMPARISON_HEADS, comparison, number, pairs, ratios, suite, table


def _figure(entry: Entry, outcome: Outcome) -> str:
    if isinstance(outcome, Failure):
        return outcome.status
    if isinstance(outcome, Size):
        return f"{number(outcome.megabytes / 1e3)} GB"
    return f"{number(math.prod(entry.shape) / outcome.microseconds * 1e6)} tokens/s"


def _task(entry: Entry) -> str:
    if not entry.shape:
        return "memory of the linear layers"
    batch, tokens = entry.shape
    return f"decoding, batch {batch}" if tokens == 1 else f"prefill of {tokens:,} tokens"


def decoder(record: Record) -> str:
    cases = list(pairs(suite(record, decoder_suite.SUITE)).values())
    (peer,) = cases[0][0].peers
    rows = (
        [
            _task(pair[0]),
            _figure(pair[0], pair[0].peers[peer]),
            *(f"{_figure(entry, entry.ours)} ({ratios([entry], peer)})" for entry in pair),
        ]
        for pair in cases
    )
    return table(["", peer, *(entry.variant.split()[-1] for entry in cases[0])], rows)


def moe_decoder(record: Record) -> str:
    entries = suite(record, decoder_moe.SUITE)
    facts = dict.fromkeys(name for entry in entries for name in entry.facts)
    rows = (
        [
            _task(entry),
            _figure(entry, entry.ours),
            ratios([entry], COPY),
            *(number(entry.facts[name]) if name in entry.facts else "" for name in facts),
        ]
        for entry in entries
    )
    return table(["", "fp8", "of copy bandwidth", *facts], rows)


def transform(record: Record) -> str:
    def row(entry: Entry) -> list[str]:
        (peer,), (layers, what) = entry.peers, entry.variant.split()
        what = f"a pass of {entry.shape[0]:,}" if entry.shape else what
        return [layers, what, *comparison([entry], peer, label=peer)]

    heads = ["Layers", "What", *COMPARISON_HEADS]
    return table(heads, map(row, suite(record, transform_suite.SUITE)))
