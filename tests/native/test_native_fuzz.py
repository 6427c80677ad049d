"""Damaged calls of the native entry points are refused, or stay inside their arrays.

The calls are those that random public calls make. Each runs among zeros and again among bytes of
0xff: a stray write shows in the surroundings, and a stray read makes the two results differ.
"""

import itertools
import math
from typing import NamedTuple

import jax
import numpy as np
import pytest

from jaxquant import _core
from jaxquant._jax.kernels import TARGETS
from jaxquant._ops.operation import OPERATIONS

from support import data
from support.checks import assert_same_bits, case
from support.fuzz.calls import describe
from support.fuzz.draws import EXPERTS, Draws
from support.fuzz.running import Placed, random_layout, run
from support.fuzz.spoilers import other_dtype, other_shape
from support.oracle import FP8

FUNCTIONS = (*data.PRODUCERS, "quantize_weight", "dequantize", "scaled_matmul", "linear")
FUNCTIONS += ("gated_linear", "cutlass_scaled_mm", "onednn_mm", *EXPERTS)
NATIVE = {each.name: each for each in _core.operations()}
DTYPES = ("bool", "uint8", "int8", "int16", "int32", FP8, *data.FLOATS)
INTEGERS = (-(2**63), -2, -1, 0, 1, 2, 8, 64, 127, 128, 2**31 - 2**20, 2**31, 2**63 - 1)
REALS = (0.0, -1.0, 1e300, math.inf, math.nan)
CHOICES = {
    "producer": ("plain", "silu_mul", "rms_norm", "add_rms_norm", ""),
    "rule": (
        *(f"int8_{mode}{end}" for mode in ("static", "dynamic") for end in ("", "_zero_point")),
        *(f"fp8_{mode}" for mode in ("static", "tensor", "row", "group")),
    ),
    "activation": ("silu", "gelu_tanh", ""),
    "layout": ("rows", "panels", ""),
    "down_layout": ("rows", "panels", ""),
    "plan": (
        "portable",
        "portable m=7",
        "hopper",
        "hopper m=128 n=128 split=0",
        "portable n=-1",
        "?",
    ),
}
MARGIN = 1024  # elements, on each side of an array


class NativeCall(NamedTuple):
    name: str
    operands: list  # NumPy arrays; those that are written give only their shape and dtype
    options: dict

    @property
    def inputs(self):
        return len(OPERATIONS[self.name].inputs)

    def __str__(self):
        return f"{self.name}({', '.join(map(describe, self.operands))}) with {self.options}"


def spoil_option(dice, call):
    name = dice.pick(*call.options)
    options = {key: value for key, value in call.options.items() if key != name}
    usual = CHOICES.get(name, REALS if isinstance(call.options[name], float) else INTEGERS)
    if dice.chance(0.95):
        options[name] = dice.pick(*usual) if dice.chance(0.9) else dice.pick(1, 1.0, "1")
    return call._replace(options=options)


def spoil_operand(dice, call):
    operands = list(call.operands)
    slots = [slot for slot, operand in enumerate(operands) if operand is not None]
    if not slots:
        return call
    slot, anywhere = dice.pick(*slots), dice.between(0, len(operands) - 1)
    match dice.pick("shape", "shape", "shape", "dtype", "drop", "copy", "copy", "swap"):
        case "shape":
            operands[slot] = other_shape(dice, operands[slot])
        case "dtype":
            operands[slot] = other_dtype(dice, operands[slot], DTYPES)
        case "drop":
            operands[slot] = None
        case "copy":
            operands[anywhere] = operands[slot]
        case "swap":
            operands[anywhere], operands[slot] = operands[slot], operands[anywhere]
    return call._replace(operands=operands)


def spoil(dice, call):
    for _ in range(dice.pick(1, 1, 2, 3)):
        call = (spoil_option if call.options and dice.chance(0.35) else spoil_operand)(dice, call)
    return call


def dense_layout(array):
    return [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)], 0


def any_layout(dice, array):
    if dice.chance(0.85):
        return dense_layout(array)
    strides, start = random_layout(dice, np.ascontiguousarray(array).reshape(array.shape))
    if array.ndim > 1 and dice.chance(0.3):  # rows that overlap
        strides[-2] = dice.pick(0, 1, 16)
    return strides, start


def run_bridge(on, bridge, call, layouts, fill):
    """The outputs as they are afterwards, or `None` if the call is refused."""
    placed = {}
    for slot, array in enumerate(call.operands):
        if array is not None:
            if slot >= call.inputs:
                array = np.full(array.nbytes, fill, np.uint8).view(array.dtype).reshape(array.shape)
            strides, start = layouts[slot]
            placed[slot] = Placed(array, strides, MARGIN + start, after=MARGIN, fill=fill)
    tensors = [placed[i].tensor(on) if i in placed else None for i in range(len(call.operands))]
    refusal = None
    try:
        bridge.run(call.name, tuple(tensors), call.options)
    except ValueError as error:
        refusal = str(error)
    after = {slot: each.read_back(on, written=slot >= call.inputs) for slot, each in placed.items()}
    if refusal is not None:
        assert refusal.startswith(f"jaxquant {call.name}: ") or not placed
        return None
    return {slot: array for slot, array in after.items() if slot >= call.inputs}


def as_bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checked_results(on, bridge, call, layouts):
    """The results that the call wrote, which must not depend on what lies around its arrays."""
    first = run_bridge(on, bridge, call, layouts, 0)
    if first is None:
        return None
    second = run_bridge(on, bridge, call, layouts, 0xFF)
    results = {}
    for slot in first if call.name == "quantize" else [call.inputs]:  # the others are scratch
        among_zeros, among_ones = as_bytes(first[slot]), as_bytes(second[slot])
        if among_zeros.any() or (among_ones != 0xFF).any():
            assert_same_bits(among_ones, among_zeros, f"operand {slot}")
            results[slot] = among_zeros
    return results


def native_calls(on, dice, record, function):
    """Yields the bridge, and each call that it gets from random calls of `function`."""
    for _ in range(100):
        drawn = Draws(dice, "torch", small=True)(function)
        bridge, calls = record(run, on, dice, drawn)
        for name, tensors, options in calls:
            operands = [None if t is None else on.get(t.contiguous()) for t in tensors]
            yield bridge, NativeCall(name, operands, options)


@pytest.fixture(params=FUNCTIONS)
def function(request, on):
    """A float product is native only on the CPU."""
    return "linear" if request.param == "onednn_mm" and on.platform != "cpu" else request.param


def check_bridge(on, dice, record, function, count):
    refused = set()
    for bridge, call in itertools.islice(native_calls(on, dice, record, function), count):
        dense = [None if x is None else dense_layout(x) for x in call.operands]
        before = checked_results(on, bridge, call, dense)
        for _ in range(20):
            spoilt = spoil(dice, call) if dice.chance(0.85) else call
            layouts = [None if x is None else any_layout(dice, x) for x in spoilt.operands]
            with case(f"{spoilt} in layouts {layouts}"):
                refused.add(checked_results(on, bridge, spoilt, layouts) is None)
        with case(f"{call}, after the others"):
            assert before is not None
            np.testing.assert_equal(checked_results(on, bridge, call, dense), before)
    assert True in refused


@pytest.mark.only("torch")
def test_bridge(on, dice, record, function):
    check_bridge(on, dice, record, function, 6)


@pytest.mark.sanitize
@pytest.mark.only("torch", "cuda")
def test_a_few_calls_of_the_bridge(on, dice, record):
    for function in ("add_rms_norm_quantize", "dequantize", "scaled_matmul", "linear", *EXPERTS):
        check_bridge(on, dice, record, function, 2)


def run_handler(on, call, present):
    """The outputs of a raw `ffi_call`, or `None` if it is refused."""
    slots = [slot for slot, array in enumerate(call.operands) if array is not None]
    inputs = [call.operands[slot] for slot in slots if slot < call.inputs]
    outputs = {slot: call.operands[slot] for slot in slots if slot >= call.inputs}
    types = {str: str, float: np.float64, int: np.int64, bool: np.int64}
    attributes = {name: types[type(value)](value) for name, value in call.options.items()}
    handler = jax.ffi.ffi_call(
        TARGETS[call.name],
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in outputs.values()],
    )
    try:
        results = on.call(handler, *inputs, present=np.int64(present), **attributes)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if f"jaxquant {call.name}: " not in str(error):
            raise
        return None
    return dict(zip(outputs, map(as_bytes, results), strict=True))


@pytest.mark.only("jax")
def test_xla_handlers_do_what_the_bridge_does(on, dice, record, function, find_target):
    on_torch = find_target(f"torch-{on.platform}")
    for bridge, call in itertools.islice(native_calls(on_torch, dice, record, function), 5):
        call = spoil(dice, call) if dice.chance(0.8) else call
        # JAX narrows 64-bit arrays, and XLA drops a call that has nothing to write.
        narrowed = [x if x is None or x.itemsize < 8 else x.astype("i4") for x in call.operands]
        call = call._replace(operands=narrowed)
        if not any(x is not None and x.size for x in call.operands[call.inputs :]):
            continue
        bits = [bit for _, bit in NATIVE[call.name].inputs + NATIVE[call.name].outputs]
        present = sum(1 << bits[slot] for slot, x in enumerate(call.operands) if x is not None)
        dense = [None if x is None else dense_layout(x) for x in call.operands]
        with case(call):
            expected = checked_results(on_torch, bridge, call, dense)
            got = run_handler(on, call, present)
            assert (got is None) == (expected is None)
            for slot in expected or ():
                assert_same_bits(got[slot], expected[slot], f"operand {slot}")
            if dice.chance(0.2):  # the count of buffers no longer fits
                assert run_handler(on, call, present ^ 1 << dice.between(0, 15)) is None
