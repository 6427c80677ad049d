"""`moe` and `ragged_linear`, beside their limit and the grouped products of torch and JAX.

A case's variant is its model, one of these parts, and a scheme:

    layer    `moe` at fixed numbers of tokens; the shape is tokens x H x D
    ragged   `ragged_linear` on a `Quantized` input; the shape is M x N x K
    random   `moe` at numbers of tokens that the seed draws, for more models
    skewed   the same, with a third of the rows for one expert
    jit      `moe` under `jax.jit`, where the parts above run in CUDA graphs
    stream   on a CPU, one token through packed weights
"""

from collections.abc import Iterator

from jaxquant._cli.benchmark import experts_stream
from jaxquant._cli.benchmark.cases import Case, Setting

SUITE = "experts"
GROUPED_MM, SCALED_GROUPED_MM, RAGGED_DOT = "_grouped_mm", "_scaled_grouped_mm", "ragged_dot"


def method(setting: Setting) -> str:
    tuning = "tuned" if setting.autotune else "untuned"
    return (
        f"experts: the seed is {setting.seed}. The limit is the longer of two times: the used "
        "experts' codes at the bandwidth of a copy, and the operations at the rate of a large fp8 "
        f"_scaled_mm. _grouped_mm and ragged_dot ({tuning}) are in bfloat16."
    )


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.gpu:
        yield from experts_stream.cases(SUITE, setting)
    if setting.torch:
        from jaxquant._cli.benchmark import experts_cases

        yield from experts_cases.cases(SUITE, setting)
