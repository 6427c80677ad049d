"""A size past a limit is refused before anything is copied. Lack of memory harms no later call."""

import sys

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import vllm_ops as ops
from jaxquant._basics.groups import MAX_EXTENT

from support import data, oracle
from support.checks import assert_same_bits, assert_same_codes, check_matmul
from support.processes import run_python

# No machine has the memory to copy one of these, so a late refusal would be another error.
TALL, WIDE = (MAX_EXTENT + 1, 2**17 - 16), (2**17, MAX_EXTENT + 1)
STACKED, DEEP = (2**16, 2**15, 2**17 - 16), (2**30, 2**18)


def codes(x):
    return jq.Quantized(x, 1.0)


def times_its_first_row(function):
    return lambda x: function(x, x[(0,) * (x.ndim - 2)][:1])


FLOAT_CALLS = {
    "quantize": lambda x: jq.quantize(x, "fp8"),
    "static": lambda x: jq.quantize(x, "int8", scale=1.0, group=(1, 1)),
    "silu_mul_quantize": lambda x: jq.silu_mul_quantize(x, "fp8", up=x),
    "quantize_weight": lambda x: jq.quantize_weight(x, "fp8", contract_axes=-1),
    "scaled_fp8_quant": lambda x: ops.scaled_fp8_quant(x, 1.0),
    "scaled_int8_quant": ops.scaled_int8_quant,
    "per_token_group_quant_fp8": lambda x: ops.per_token_group_quant_fp8(x, 128),
}
CODE_CALLS = {
    "dequantize": lambda x: jq.dequantize(codes(x)),
    "pack": lambda x: jq.pack(codes(x)),
    "scaled_matmul": times_its_first_row(lambda a, b: jq.scaled_matmul(codes(a), codes(b))),
    "cutlass_scaled_mm": times_its_first_row(
        lambda a, b: ops.cutlass_scaled_mm(a, b.T, 1.0, 1.0, "float32")
    ),
}


def call_without_memory(on, function, shape, dtype):
    if on.framework == "jax":
        return jax.eval_shape(function, jax.ShapeDtypeStruct(shape, dtype))
    return function(on.put(np.zeros(1, dtype)).expand(shape))


@pytest.mark.only("cpu")
@pytest.mark.parametrize("shape", [TALL, WIDE, STACKED], ids=["tall", "wide", "stacked"])
@pytest.mark.parametrize("name", FLOAT_CALLS | CODE_CALLS)
def test_too_many_rows_or_columns(on, name, shape):
    dtype = "bfloat16" if name in FLOAT_CALLS else oracle.FP8
    with pytest.raises(ValueError, match=f"has shape .* limit is {MAX_EXTENT}"):
        call_without_memory(on, (FLOAT_CALLS | CODE_CALLS)[name], shape, dtype)


@pytest.mark.only("cpu")
def test_int8_product_that_is_too_deep(on):
    for function in (
        lambda x: jq.scaled_matmul(jq.Quantized(x, 1.0, zero_point=1), codes(x)),
        lambda x: ops.cutlass_scaled_mm(x, x.T, 1.0, 1.0, "float32"),
    ):
        with pytest.raises(ValueError, match="exact only up to K = 131071"):
            call_without_memory(on, function, DEEP, "int8")


@pytest.mark.only("torch")
def test_an_empty_array_costs_nothing_however_long(on):
    for shape in ((MAX_EXTENT, 0), (0, MAX_EXTENT)):
        x = on.put(np.zeros(0, np.float32)).reshape(shape)
        for _ in range(100):  # walking the long axis would take an hour in all
            q = jq.silu_mul_quantize(x, "int8", up=x, group=jq.PER_TENSOR)
        assert (q.shape, on.get(q.scale).tolist()) == (shape, [[0]])


@pytest.mark.only("cpu")
def test_an_unsigned_index_that_float32_would_round(on):
    stack = np.zeros((2**24 + 2, 1, 1), np.int8)
    stack[-2:, 0, 0] = 1, 2
    a, b = (oracle.Codes(values, 1.0) for values in (np.ones((1, 1), np.int8), stack))
    got = on.call(jq.scaled_matmul, a, b, out_dtype="float32", index=np.array(2**24 + 1, "uint32"))
    assert got.tolist() == [[2]]


def test_the_next_call_works_after_memory_runs_out(on):
    """The result would take a pebibyte: more than an address space, so nothing is ever filled."""
    nothing = on.put(oracle.Codes(np.zeros((2**24, 0), np.int8), 1.0))
    check_matmul(on, "int8", 5, 40, 144)
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)memory|exhausted|allocat"):
        jax.block_until_ready(jq.scaled_matmul(nothing, nothing, out_dtype="float32"))
    check_matmul(on, "int8", 5, 40, 144)
    x = data.floats((5, 144))
    assert_same_codes(on.call(jq.quantize, x, "fp8"), oracle.quantize(x, "fp8"))


NO_ROOM_FOR_SCRATCH = """
import resource, torch, jaxquant.torch

x, out = torch.ones(1, 2**25), torch.empty(1, 2**24, dtype=torch.float8_e4m3fn)
run = lambda columns: torch.ops.jaxquant.silu_and_mul_quant(
    out[:, :columns], x[:, : 2 * columns], torch.ones(1)
)
run(8)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, limits[1]))
try:
    run(2**24)
except RuntimeError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, limits)
run(2**24)
print(out.view(torch.uint8).max().item() == out.view(torch.uint8).min().item(), out[0, -1].item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.only("torch", "cpu")
def test_the_next_call_works_after_a_kernel_gets_no_scratch(on):
    lines = run_python(NO_ROOM_FOR_SCRATCH).splitlines()
    assert lines == ["jaxquant quantize: out of host memory", "True 0.75"]


def test_linear_has_the_floor_that_quantize_has(on):
    """Python and C++ each hold this constant."""
    x = (data.floats((3, 256), "float32") * 1e-12).astype(np.float32)
    x, w = on.put((x, data.operand((8, 256), "fp8", (128, 128))))
    expected = jq.scaled_matmul(jq.quantize(x, "fp8", group=(1, 128)), w, out_dtype="float32")
    assert_same_bits(on.get(jq.linear(x, w)), on.get(expected))
