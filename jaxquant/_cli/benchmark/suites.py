"""The suites, by name."""

from collections.abc import Iterable

from jaxquant._cli.benchmark import (
    cpu_suite,
    decoder_moe,
    decoder_suite,
    experts_suite,
    linear_suite,
    matmul_suite,
    overhead_suite,
    quantize_suite,
    sweep_suite,
    training_suite,
    transform_suite,
)
from jaxquant._cli.benchmark.cases import Case, Setting

SUITES = {
    "quantize": quantize_suite.cases,
    "matmul": matmul_suite.cases,
    "linear": linear_suite.cases,
    sweep_suite.SUITE: sweep_suite.cases,
    "overhead": overhead_suite.cases,
    cpu_suite.NAME: cpu_suite.cases,
    decoder_suite.SUITE: decoder_suite.cases,
    experts_suite.SUITE: experts_suite.cases,
    transform_suite.SUITE: transform_suite.cases,
    training_suite.SUITE: training_suite.cases,
    decoder_moe.SUITE: decoder_moe.cases,
}


def cases_of(names: Iterable[str], setting: Setting) -> list[Case]:
    return [case for name in dict.fromkeys(names) for case in SUITES[name](setting)]
