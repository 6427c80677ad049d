"""`linear` under `jax.jit`, quantisation included, beside the bfloat16 product."""

from collections.abc import Iterator

import jax.numpy as jnp

import jaxquant as jq
from jaxquant._cli.benchmark.cases import DTYPES, OURS, Case, Contestant, Setting
from jaxquant._cli.benchmark.operands import Codes, Floats
from jaxquant._cli.benchmark.products import LOSSY, WEIGHT_SPREAD, model_shapes, product

BFLOAT16 = "bfloat16"


def _bfloat16(setting: Setting, x: Floats, w: Floats) -> Contestant:
    # torch goes straight to cuBLAS, where XLA first spends seconds tuning each shape.
    if setting.torch:
        return Contestant(BFLOAT16, product(x, w), lambda x, w: x @ w.T, "torch")
    return Contestant(BFLOAT16, product(x, w), jnp.inner)


def cases(setting: Setting) -> Iterator[Case]:
    for shape in model_shapes(setting):
        m, n, k = shape
        x = Floats((m, k))
        peer = _bfloat16(setting, x, Floats((n, k), spread=WEIGHT_SPREAD))
        for dtype in DTYPES:
            w = Codes((n, k), dtype, jq.PER_ROW, WEIGHT_SPREAD)
            ours = Contestant(OURS, product(x, w, tolerance=LOSSY), jq.linear)
            yield Case("linear", shape, dtype, ours, (peer,))
