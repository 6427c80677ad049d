"""What vLLM 0.35's CUDA kernels gave on an H200, reproduced in every bit."""

from pathlib import Path

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import assert_same_bits

with np.load(Path(__file__).parent.parent / "data" / "vllm_outputs.npz") as archive:
    VECTORS = dict(archive)

DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
CASES = sorted(key.removesuffix("/values") for key in VECTORS if key.endswith("/values"))
MODES = {
    **{
        name: mode | {"scale": 0.6} if "scale" in mode else mode
        for name, mode in data.RULES.items()
    },
    "fp8_row_bounded": {"dtype": "fp8", "amax_limit": 3.0},
    "fp8_silu_static": {"dtype": "fp8", "scale": 0.6},
}


def arguments(case):
    dtype, name = case.split("/")
    return VECTORS[f"{dtype}/x"].view(DTYPES[dtype]), MODES[name]


def assert_matches(got, case):
    for field in ("values", "scale", "zero_point"):
        if (expected := VECTORS.get(f"{case}/{field}")) is not None:
            array = getattr(got, field)
            assert_same_bits(array.reshape(expected.shape), expected.view(array.dtype), field)


@pytest.mark.parametrize("case", CASES)
def test_oracle_matches_vllm(case):
    x, mode = arguments(case)
    assert_matches(oracle.quantize(oracle.silu_mul(x) if "silu" in case else x, **mode), case)


@pytest.mark.parametrize("case", CASES)
def test_jaxquant_matches_vllm(on, case):
    x, mode = arguments(case)
    assert_matches(
        on.call(jq.silu_mul_quantize if "silu" in case else jq.quantize, x, **mode), case
    )
