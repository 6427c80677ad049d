"""Each operation on one device, as a call of its XLA FFI handler.

This primitive appears only while those of primitives.py are lowered.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxquant import _core
from jaxquant._basics.types import Array
from jaxquant._jax.call import Call, Inputs, Results, Runner, as_call, present, with_absent
from jaxquant._jax.rules.common import RULES
from jaxquant._ops.framework import NO_CUDA_MESSAGE
from jaxquant._ops.operation import Operation, Spec

_NATIVE = {each.name: each for each in _core.operations()}
_XLA_NAMES = {"cpu": "cpu", "cuda": "CUDA"}
TARGETS = {name: f"jaxquant_{name}_v{each.version}" for name, each in _NATIVE.items()}

KERNEL = Primitive("jaxquant_kernel")
KERNEL.multiple_results = True


class NativeCall(NamedTuple):
    name: str
    attributes: dict[str, Any]
    written: list[Any]  # the types of the results, and then of the scratch arrays
    aliases: dict[int, int]  # from an input to the result that takes over its memory


def run_kernel(operation: Operation, options: Any, **inputs: Array | None) -> Results:
    call, arrays = as_call(operation, options, inputs)
    return with_absent(KERNEL.bind(*arrays, call=call), call.outputs(arrays))


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts this package's kernels."""
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS.values()]


def _avals(specs: Sequence[Spec | None]) -> list[Any]:
    return [jax.core.ShapedArray(spec.shape, jnp.dtype(spec.dtype)) for spec in present(specs)]


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    return _avals(call.outputs(avals).results)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> Any:
    batched: Inputs = {}
    shared: Inputs = {}
    for name, array, axis in zip(call.names, arrays, axes, strict=True):
        if axis is None:
            shared[name] = array
        else:
            batched[name] = jnp.moveaxis(array, axis, 0)
    runner = Runner(run_kernel, call.operation, call.options)
    results = present(RULES[call.operation].batch(runner, batched, shared))
    return results, [0] * len(results)


def _attribute(value: bool | int | float | str) -> Any:
    if isinstance(value, str):
        return value
    return np.float64(value) if isinstance(value, float) else np.int64(value)


def native_call(call: Call, avals: Sequence[Any], platform: str) -> NativeCall:
    """`platform` is JAX's name for it: "cpu" or "cuda"."""
    native = _NATIVE[call.operation.name]
    RULES[call.operation].check_platform(call.options, platform)
    outputs = call.outputs(avals)
    written = outputs.results + outputs.scratch
    bits = [bit for name, bit in native.inputs if name in call.names]
    bits += [bit for (_, bit), spec in zip(native.outputs, written, strict=False) if spec]
    options = {**call.options._asdict(), "present": sum(1 << bit for bit in bits)}
    attributes = {name: _attribute(value) for name, value in options.items()}
    return NativeCall(native.name, attributes, _avals(written), {})


def _lower(platform: str, ctx: Any, *operands: Any, call: Call) -> Any:
    name, attributes, written, _ = native_call(call, ctx.avals_in, platform)
    if _XLA_NAMES[platform] not in _NATIVE[name].xla_handlers():
        raise ValueError(NO_CUDA_MESSAGE)
    lower = jax.ffi.ffi_lowering(TARGETS[name])
    return lower(ctx.replace(avals_out=written), *operands, **attributes)[: len(ctx.avals_out)]


for _name, _target in TARGETS.items():
    for _platform, _handler in _NATIVE[_name].xla_handlers().items():
        jax.ffi.register_ffi_target(_target, _handler, platform=_platform)

KERNEL.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[KERNEL] = _batch
for _platform in _XLA_NAMES:
    mlir.register_lowering(KERNEL, functools.partial(_lower, _platform), platform=_platform)
