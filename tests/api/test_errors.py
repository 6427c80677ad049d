"""Bad input is refused in Python, by name, before anything is launched."""

import re

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._api.frameworks import framework_of

from support import data
from support.oracle import F32

X = data.floats((4, 256))
VECTOR = data.floats((256,))
ONE = np.ones(1, F32)
A, B = data.operands("int8", 4, 8, 256)
SHIFTED = data.operand((8, 256), "int8", zero_point=True)
A8, B8 = data.operands("fp8", 4, 8, 256)
A_BLOCKS, B_BLOCKS = data.operands("fp8_block", 4, 8, 256)
STACK = data.operand((3, 8, 256), "int8")
LONG = data.operand((1, 131_072), "int8")


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


def refused(error, message, function, /, *args, **kwargs):
    name = f"{function.__name__}-{re.sub(r'[^A-Za-z0-9_]+', ' ', message).strip()}"
    return pytest.param(error, message, function, args, kwargs, id=name)


def bad_type(*args, **kwargs):
    return refused(TypeError, *args, **kwargs)


def bad_value(*args, **kwargs):
    return refused(ValueError, *args, **kwargs)


QUANTIZERS = [
    bad_type("x must be float32, float16 or bfloat16, got int8", jq.quantize, A.values, "int8"),
    bad_type("x must be a JAX array.*got list", jq.quantize, [1.0], "int8"),
    bad_type("dtype must be int8 or float8_e4m3fn, got int4", jq.quantize, X, "int4"),
    bad_type("dtype must be .* got float8_e5m2", jq.quantize, X, "float8_e5m2"),
    bad_value("x must have at least one axis", jq.quantize, ones(), "int8"),
    bad_value(r"group must be .* got \(0, 1\)", jq.quantize, X, "int8", group=(0, 1)),
    bad_value(r"group must be .* got \(1, -2\)", jq.quantize, X, "int8", group=(1, -2)),
    bad_value("group must be .* got 128", jq.quantize, X, "int8", group=128),
    bad_value(r"group must be .* got \(1, 1.5\)", jq.quantize, X, "int8", group=(1, 1.5)),
    bad_type("scale must be .* got int32", jq.quantize, X, "int8", scale=ones(1, dtype="int32")),
    bad_type("scale must be .* got str", jq.quantize, X, "int8", scale="1"),
    bad_value(r"scale has shape \(4,\).*group", jq.quantize, X, "int8", scale=ones(4)),
    bad_value(r"scale has shape \(4, 2\).*pass group", jq.quantize, X, "int8", scale=ones(4, 2)),
    bad_value(r"scale .* need \(4, 2\)", jq.quantize, X, "fp8", scale=ones(4, 3), group=(1, 128)),
    bad_value(r"scale has shape \(8,\)", jq.quantize, X, "fp8", scale=ones(8), group=(1, 128)),
    bad_value("zero_point needs a scale", jq.quantize, X, "int8", zero_point=1),
    bad_value("zero_point is for int8", jq.quantize, X, "fp8", scale=1, zero_point=1),
    bad_type("zero_point must be int32", jq.quantize, X, "int8", scale=1, zero_point=ONE),
    bad_type("zero_point must be an integer", jq.quantize, X, "int8", scale=1, zero_point=0.5),
    bad_value("zero_point must fit", jq.quantize, X, "int8", scale=1, zero_point=2**31),
    bad_value(
        r"zero_point has shape \(3, 1\)",
        *(jq.quantize, X, "int8"),
        scale=ones(4, 1),
        zero_point=ones(3, 1, dtype="int32"),
    ),
    bad_value("symmetric=False is for int8", jq.quantize, X, "fp8", symmetric=False),
    bad_value("symmetric=False .* zero_point", jq.quantize, X, "int8", scale=1, symmetric=False),
    bad_value("symmetric must be True or False", jq.quantize, X, "int8", symmetric="no"),
    bad_value("symmetric must be True or False", jq.quantize, X, "int8", symmetric=ones(2)),
    bad_value("group must be .* got {", jq.quantize, X, "int8", group={1, -1}),
    bad_type("dtype must be .* got floating", jq.quantize, X, np.floating),
    bad_value("eps must be .* got 1000", jq.rms_norm_quantize, X, VECTOR, "fp8", eps=10**400),
    bad_value("amax_limit must be positive, got 0", jq.quantize, X, "int8", amax_limit=0),
    bad_value("amax_limit must be positive, got nan", jq.quantize, X, "int8", amax_limit=np.nan),
    bad_value("amax_limit must have one element", jq.quantize, X, "int8", amax_limit=ones(2)),
    bad_type("amax_limit must be .* got int8", jq.quantize, X, "int8", amax_limit=A.values),
    bad_value("power_of_two .* int8", jq.quantize, X, "int8", power_of_two=True),
    bad_value("power_of_two .* scale", jq.quantize, X, "fp8", scale=1, power_of_two=True),
    bad_value("power_of_two must be True or False", jq.quantize, X, "fp8", power_of_two="no"),
    bad_value("amax_limit .* scale", jq.quantize, X, "int8", scale=1, amax_limit=1),
    bad_value("amax_limit .* symmetric", jq.quantize, X, "int8", symmetric=False, amax_limit=1),
    bad_value("x .* must be even", jq.silu_mul_quantize, ones(2, 3), "fp8"),
    bad_value(r"up must have shape \(4, 256\)", jq.silu_mul_quantize, X, "fp8", up=X[:2]),
    bad_type("up must be bfloat16, got float32", jq.silu_mul_quantize, X, "fp8", up=ones(4, 256)),
    bad_type("silu_mul_quantize.*'grup'", jq.silu_mul_quantize, X, "fp8", grup=(1, 8)),
    bad_value(r"weight must have shape \(256,\)", jq.rms_norm_quantize, X, VECTOR[:9], "fp8"),
    bad_type("weight must be .* got NoneType", jq.rms_norm_quantize, X, None, "fp8"),
    bad_type("weight must be .* got int8", jq.rms_norm_quantize, X, A.values[0], "fp8"),
    bad_value("eps must be .* got -1", jq.rms_norm_quantize, X, VECTOR, "fp8", eps=-1),
    bad_type("rms_norm_quantize.*'epsilon'", jq.rms_norm_quantize, X, VECTOR, "fp8", epsilon=1),
    bad_value("residual must have shape", jq.add_rms_norm_quantize, X, X[:1], VECTOR, "fp8"),
    bad_type("residual must be bfloat16", jq.add_rms_norm_quantize, X, ones(4, 256), VECTOR, "fp8"),
    bad_type("residual must be .* got NoneType", jq.add_rms_norm_quantize, X, None, VECTOR, "fp8"),
    bad_type("contract_axes", jq.quantize_weight, X, "fp8"),
    bad_value("contract_axes .* rank 2, got 2", jq.quantize_weight, X, "fp8", contract_axes=2),
    bad_value("contract_axes .* different", jq.quantize_weight, X, "fp8", contract_axes=(0, -2)),
    bad_value("scheme must be .*'fp8-block'", jq.quantize_weight, X, "int4", contract_axes=0),
    bad_type("kernel must be .* got int8", jq.quantize_weight, A.values, "fp8", contract_axes=0),
    bad_type("values must be int8 or float8_e4m3fn", jq.Quantized, X, 1.0),
    bad_type("scale must be an array or a number", jq.Quantized, A.values, None),
    bad_value("pass group", jq.Quantized, ones(2, 960, dtype="int8"), ones(2, 8)),
    bad_type("q must be a Quantized", jq.dequantize, A.values),
    bad_type("dtype must be float32, .* got int8", jq.dequantize, A, "int8"),
]

PRODUCTS = [
    bad_type("a must be a Quantized", jq.scaled_matmul, X, B),
    bad_type("b must be a Quantized", jq.scaled_matmul, A, B.values),
    bad_type("a is int8 but b is float8_e4m3fn: both must be", jq.scaled_matmul, A, B8),
    bad_value("same K", jq.scaled_matmul, A, data.operand((8, 128), "int8")),
    bad_value("131071.*split K, or use fp8", jq.scaled_matmul, LONG, LONG),
    bad_value("K is 131072", jq.scaled_matmul, LONG._replace(zero_point=np.int32([[1]])), LONG),
    bad_value("b has a zero point", jq.scaled_matmul, A, SHIFTED),
    bad_value("a has group .* PER_TENSOR or PER_ROW", jq.scaled_matmul, A_BLOCKS, B8),
    bad_value(r"b has group .* a \(1, 128\) and b \(128, 128\)", jq.scaled_matmul, A8, B_BLOCKS),
    bad_value(
        r"a has group \(-1, 1\)", jq.scaled_matmul, data.operand((4, 256), "int8", (-1, 1)), B
    ),
    bad_value(
        "in int8. Each must be",
        jq.scaled_matmul,
        data.operand((4, 256), "int8", (1, 128)),
        data.operand((8, 256), "int8", (128, 128)),
    ),
    bad_value(r"bias must have shape \(8,\)", jq.scaled_matmul, SHIFTED, B, ones(1, 8)),
    bad_type("bias must be .* got int32", jq.scaled_matmul, SHIFTED, B, ones(8, dtype="int32")),
    bad_type("out_dtype must be .* got int32", jq.scaled_matmul, A, B, out_dtype="int32"),
    bad_value(r"b must be \[N, K\], or a stack .* with index", jq.scaled_matmul, A, STACK),
    bad_value("index needs b to be a stack", jq.scaled_matmul, A, B, index=0),
    bad_value("index must be a scalar", jq.scaled_matmul, A, STACK, index=ones(2, dtype="int32")),
    bad_type("index must be an integer", jq.scaled_matmul, A, STACK, index=1.0),
    bad_type("index must be .* got float32", jq.scaled_matmul, A, STACK, index=ones()),
    bad_value("fast_accum must be True or False", jq.scaled_matmul, SHIFTED, B, fast_accum="no"),
    bad_value("fast_accum must be True or False, got 'no'", jq.linear, X, B, fast_accum="no"),
    bad_type("x must be .* got int8", jq.linear, A.values, B),
    bad_value("x .* and w .* same K", jq.linear, X[:, :100], B),
    bad_value("K is 131072", jq.linear, ones(1, 131_072), LONG),
    bad_value("int8 sums are exact only", jq.linear, ones(1, 131_072), LONG, symmetric=False),
    bad_value("w has a zero point", jq.linear, X, SHIFTED),
    bad_value(r"w has group \(1, 128\)", jq.linear, X, A_BLOCKS),
    bad_value(r"x has group \(1, 64\)", jq.linear, X, B, group=(1, 64)),
    bad_value("bias must have shape", jq.linear, X, B, ones(9), symmetric=False),
    bad_type("index must be an integer", jq.linear, X, STACK, index=0.5, symmetric=False),
    bad_value("already Quantized, so group would be ignored", jq.linear, A, B, group=jq.PER_ROW),
    bad_value("float weight, so scale would be ignored", jq.linear, X, X, scale=1.0),
    bad_type("x is Quantized but w is not", jq.linear, A, X),
    bad_type("w must be float32, .* got int8", jq.linear, X, B.values),
    bad_type("linear.*'schema'", jq.linear, X, B, schema="fp8"),
    bad_value("w has a zero point", jq.pack, SHIFTED),
    bad_value(r"w must be \[N, K\] or a stack", jq.pack, VECTOR),
    bad_type("made by jaxquant.pack", jq.Packed),
]


@pytest.fixture
def launches(on, monkeypatch):
    """The native operations that have been run."""
    adapter = framework_of("x", on.put(ONE))
    launched, run = [], adapter.run

    def record(operation, options, **inputs):
        results = run(operation, options, **inputs)
        launched.append(operation.name)
        return results

    monkeypatch.setitem(vars(adapter), "run", record)
    return launched


@pytest.mark.only("cpu")
@pytest.mark.parametrize(("error", "message", "function", "args", "kwargs"), QUANTIZERS + PRODUCTS)
def test_bad_argument(on, launches, error, message, function, args, kwargs):
    with pytest.raises(error, match=message):
        on.call(function, *args, **kwargs)
    assert launches == []


def test_errors_come_while_tracing():
    with pytest.raises(ValueError, match="same K"):
        jax.eval_shape(jq.linear, X[:, :100], jq.Quantized(B.values, B.scale))


def test_numpy_float64_is_refused_and_not_narrowed():
    with pytest.raises(TypeError, match=r"x must be .* got float64"):
        jq.quantize(np.ones(4), "int8")
    with pytest.raises(TypeError, match=r"scale must be .* got float64"):
        jq.quantize(X, "int8", scale=np.ones(1))


def test_consumer_checks_an_unflattened_quantized():
    q = jq.Quantized(A.values, A.scale)
    with pytest.raises(ValueError, match=r"a\.scale has shape \(2, 1\)"):
        jq.scaled_matmul(jax.tree.map(lambda x: x[:2] if x.dtype == F32 else x, q), q)
    with pytest.raises(TypeError, match=r"q\.values must be int8"):
        jq.dequantize(jax.tree.map(lambda x: x.astype(F32), q))


MIXED = {
    "scale": lambda own, other: jq.quantize(own(X), "int8", scale=other(ONE)),
    "zero_point": lambda own, other: jq.Quantized(
        own(A.values), 1, zero_point=other(np.int32([1]))
    ),
    "amax_limit": lambda own, other: jq.quantize(own(X), "int8", amax_limit=other(ONE)),
    "up": lambda own, other: jq.silu_mul_quantize(own(X), "int8", up=other(X)),
    "weight": lambda own, other: jq.rms_norm_quantize(own(X), other(VECTOR), "int8"),
    "residual": lambda own, other: jq.add_rms_norm_quantize(own(X), other(X), own(VECTOR), "int8"),
    "b": lambda own, other: jq.scaled_matmul(own(A), other(B)),
    "w": lambda own, other: jq.linear(own(X), other(B)),
    "bias": lambda own, other: jq.linear(own(X), own(B), other(ones(8))),
    "index": lambda own, other: jq.linear(own(X), own(STACK), index=other(ones(dtype="int32"))),
}


@pytest.mark.only("cpu")
@pytest.mark.parametrize("argument", MIXED)
def test_mix_of_frameworks(on, find_target, argument):
    other = find_target("torch-cpu" if on.framework == "jax" else "jax-cpu")
    with pytest.raises(TypeError, match=rf"\b{argument} is a .* one framework"):
        MIXED[argument](on.put, other.put)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("argument", MIXED)
def test_mix_of_devices(on, find_target, argument):
    with pytest.raises(ValueError, match=rf"\b{argument} is on .* one device"):
        MIXED[argument](on.put, find_target(f"{on.framework}-cpu").put)


@pytest.mark.only("jax", "cpu")
def test_consumer_checks_an_unflattened_packed(on):
    a, packed = on.put(SHIFTED), jq.pack(on.put(B))
    with pytest.raises(TypeError, match=r"b must be a JAX array.* got int"):
        jq.scaled_matmul(a, jax.tree.map(lambda _: 0, packed))
    with pytest.raises(ValueError, match=r"b was packed .* cut since"):
        jq.scaled_matmul(a, jax.tree.map(lambda x: x[:1] if x.dtype == "int32" else x, packed))
