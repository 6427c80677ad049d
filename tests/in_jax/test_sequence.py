"""Several kernels as one XLA call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._jax.sequence import TARGET, in_sequence

from support import data
from support.checks import assert_same_bits

pytestmark = pytest.mark.only("jax")


def mlp(x, gate_up, down):
    codes, total = jq.add_rms_norm_quantize(x, x, x[0, 0], "int8")
    hidden = jq.gated_linear(codes, gate_up, out_dtype=x.dtype)
    return jq.linear(hidden.reshape(-1, hidden.shape[-1]), down), total


def with_xla_between(x, gate_up, down):
    return jq.linear(jnp.flip(jq.gated_linear(x, gate_up), 1), down), -x


def weight_from_the_step_before(x, gate_up, down):
    codes = jq.quantize(x, "int8")
    return jq.linear(codes, jq.quantize(jq.dequantize(gate_up), "int8"), out_dtype=x.dtype), x


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize(
    ("function", "calls"), [(mlp, 1), (with_xla_between, 2), (weight_from_the_step_before, 1)]
)
def test_a_sequence_has_the_bits_of_its_steps(on, function, calls, tokens):
    weights = data.operand((1200, 1024), "int8"), data.operand((1024, 600), "int8")
    arguments = on.put((data.floats((2, tokens, 1024), "bfloat16"), *weights))
    merged = jax.jit(in_sequence(function, on.platform))
    text = merged.lower(*arguments).as_text()
    assert text.count("@jaxquant_") == text.count(f"@{TARGET}") == calls
    for got, expected in zip(merged(*arguments), jax.jit(function)(*arguments), strict=True):
        assert_same_bits(np.asarray(got), np.asarray(expected))


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    ("name", "operands", "message"),
    [
        ("divide", [0, 2, 4, 8, 1, 2, 8, 4], "unknown operation"),
        ("transpose", [0, 2, 4, 8], "lacks an operand"),
        ("transpose", [0, 2, 4, 8, 2, 2, 8, 4], "lacks an operand"),
        ("transpose", [0, 9, 4, 8], "lacks an operand"),
        ("transpose", [0, 2, 4, 9, 1, 2, 9, 4], "does not fit its buffer"),
        ("transpose", [0, 2, -4, -8, 1, 2, -8, -4], "does not fit its buffer"),
    ],
)
def test_no_step_reaches_outside_the_buffers(on, name, operands, message):
    call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct((8, 4), "int8"))
    step = {"name0": name, "attributes0": {"present": np.int64(3)}, "operands0": np.array(operands)}
    with pytest.raises(Exception, match=message):
        call(jnp.zeros((4, 8), "int8"), steps=np.int64(1), **step).block_until_ready()
