"""Each operation on one device, as a call of its XLA FFI handler.

This primitive appears only while those of primitives.py are lowered.
"""

import functools
from collections.abc import Sequence
from typing import Any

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
from jaxquant._ops.operation import OPERATIONS, Operation, Spec

TARGETS = {each: f"jaxquant_{name}_v{each.version}" for name, each in OPERATIONS.items()}

_KERNEL = Primitive("jaxquant_kernel")
_KERNEL.multiple_results = True


def run_kernel(operation: Operation, options: Any, **inputs: Array | None) -> Results:
    call, arrays = as_call(operation, options, inputs)
    return with_absent(_KERNEL.bind(*arrays, call=call), call.outputs(arrays))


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


def _lower(platform: str, ctx: Any, *operands: Any, call: Call) -> Any:
    if call.operation.gpu_error and platform != "cpu":
        raise ValueError(call.operation.gpu_error)
    if platform not in _HANDLERS[call.operation.name]:
        raise ValueError(NO_CUDA_MESSAGE)
    outputs = call.outputs(ctx.avals_in)
    written = outputs.results + outputs.scratch
    slots = [name in call.names for name in call.operation.inputs]
    slots += [spec is not None for spec in written]
    attributes = {**call.options._asdict(), "present": sum(bit << i for i, bit in enumerate(slots))}
    results = jax.ffi.ffi_lowering(TARGETS[call.operation])(
        ctx.replace(avals_out=_avals(written)),
        *operands,
        **{name: _attribute(value) for name, value in attributes.items()},
    )
    return results[: len(ctx.avals_out)]


_HANDLERS = _core.xla_handlers()
for _operation, _target in TARGETS.items():
    for _platform, _handler in _HANDLERS[_operation.name].items():
        jax.ffi.register_ffi_target(_target, _handler, platform=_platform)

_KERNEL.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[_KERNEL] = _batch
mlir.register_lowering(_KERNEL, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(_KERNEL, functools.partial(_lower, "CUDA"), platform="cuda")
