"""The native entry points check again what Python has checked."""

import sys
import threading

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._ops.operation import OPERATIONS

from support import data, model
from support.checks import case


def every_operation(**inputs):
    model.run(**inputs)
    codes = inputs["stack"].values[0]
    jq.dequantize(jq.Quantized(codes.T, 1.0, zero_point=1))
    model.train(inputs["kernel"].requires_grad_(), inputs["stack"]).backward()


def halve(tensor, axis):
    if tensor.ndim < -axis:
        return tensor.new_empty(0)
    return tensor.narrow(axis, 0, tensor.shape[axis] // 2).contiguous()


def one_element_over_and_over(tensor):
    return tensor.as_strided(tensor.shape, [0] * tensor.ndim) if tensor.numel() > 1 else None


SPOILERS = {
    "too_few_columns": lambda tensor: halve(tensor, -1),
    "too_few_rows": lambda tensor: halve(tensor, -2),
    "wrong_dtype": lambda tensor: tensor.new_empty(tensor.shape).bool(),
    "no_strides": one_element_over_and_over,
}
# Nothing else fixes the width of these operations' first operand, so a narrower one is valid.
FREE_WIDTH = ("scaled_matmul", "linear", "sum_rows", "ragged_matmul")


@pytest.mark.only("torch")
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_each_buffer_of_each_operation_is_checked(on, record, spoiler):
    bridge, calls = record(every_operation, **on.put(model.inputs()))
    assert {name for name, _, _ in calls} == set(OPERATIONS)
    for name, operands, options in calls:
        for slot, tensor in enumerate(operands):
            spoilt = None if tensor is None else SPOILERS[spoiler](tensor)
            if spoilt is None or (
                spoiler == "too_few_columns" and slot == 0 and name in FREE_WIDTH
            ):
                continue
            with case((name, slot)), pytest.raises(ValueError, match=f"jaxquant {name}"):
                bridge.run(name, (*operands[:slot], spoilt, *operands[slot + 1 :]), options)


@pytest.mark.only("torch", "cpu")
def test_malformed_calls(on, record):
    bridge, [(name, operands, options)] = record(jq.quantize, on.put(data.floats((4, 8))), "int8")
    for call, message in (
        (("sort", operands, options), "unknown operation"),
        ((name, operands[:8], options), "codes is missing"),
        ((name, operands * 2, options), "too many operands"),
        ((name, operands, options | {"from_a_later_release": 1}), "unknown option from_a_later"),
        ((name, operands, options | {"eps": "small"}), "eps has the wrong type"),
        ((name, operands, options | {"producer": "gelu"}), "unknown producer gelu"),
        ((name, operands, options | {"rule": "int4"}), "unknown rule int4"),
        ((name, operands, options | {"group_columns": 0}), "out of range"),
        ((name, operands, options | {"group_columns": 2}), "one entry for each group"),
    ):
        with pytest.raises(ValueError, match=message):
            bridge.run(*call)
    for value in (None, b"int8"):
        with pytest.raises(TypeError, match="an option is no string"):
            bridge.run(name, operands, options | {"rule": value})
    with pytest.raises(TypeError, match="no tensor"):
        bridge.run(name, (np.ones((4, 8), np.float32), *operands[1:]), options)


@pytest.mark.parametrize("name", OPERATIONS)
def test_python_declares_what_the_native_operation_does(name):
    ours, [native] = OPERATIONS[name], [each for each in jq._core.operations() if each.name == name]
    assert list(ours.inputs) == list(dict(native.inputs))
    assert [*ours.results, *ours.scratch] == list(dict(native.outputs))
    defaults = dict(native.options)
    for option, kind in ours.options.__annotations__.items():
        assert issubclass(kind, type(defaults[option])), option
    assert ours.options._field_defaults.items() <= defaults.items()


@pytest.mark.only("jax")
def test_options_that_a_program_lacks_take_their_defaults(on):
    x = on.put(data.floats((4, 8)))
    shapes = jax.ShapeDtypeStruct((4, 8), "int8"), jax.ShapeDtypeStruct((4, 1), "float32")
    call = jax.ffi.ffi_call("jaxquant_quantize_v1", shapes)
    codes, scale = call(x, present=np.int64(0b11_0000_0001))
    expected = jq.quantize(x, "int8")
    np.testing.assert_array_equal(codes, expected.values)
    np.testing.assert_array_equal(scale, expected.scale)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="unknown option later"):
        jax.block_until_ready(call(x, present=np.int64(0b11_0000_0001), later=np.int64(1)))


@pytest.mark.only("torch", "cuda")
def test_operands_on_two_devices(on, record):
    bridge, [(name, operands, options)] = record(jq.quantize, on.put(data.floats((4, 8))), "int8")
    with pytest.raises(ValueError, match="different devices"):
        bridge.run(name, (operands[0].cpu(), *operands[1:]), options)


@pytest.mark.only("jax")
def test_xla_handler_checks_its_buffers(on):
    codes = on.put(np.ones((4, 8), np.int8))
    for shape, present, message in (((8, 3), 0b11, "8 rows of 4"), ((8, 4), 0b01, "too many")):
        call = jax.ffi.ffi_call("jaxquant_transpose_v1", jax.ShapeDtypeStruct(shape, "int8"))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            jax.block_until_ready(call(codes, present=np.int64(present)))


@pytest.mark.only("torch", "cpu")
def test_cpu_work_releases_the_gil(on, record):
    bridge, [call] = record(jq.quantize, on.put(data.floats((1024, 1024))), "int8")
    asked, answered = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: asked.wait() and answered.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread can now run only if the GIL is given up
    try:
        thread.start()
        asked.set()
        ran_meanwhile = any(bridge.run(*call) or answered.is_set() for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert ran_meanwhile
