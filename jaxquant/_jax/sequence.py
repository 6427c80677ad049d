"""Runs a function's consecutive kernels as one XLA call, within which they can overlap."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jaxquant import _core
from jaxquant._basics.types import Array, Shape
from jaxquant._jax.kernels import KERNEL, TARGETS, NativeCall, native_call
from jaxquant._jax.primitives import PRIMITIVES, on_one_device

TARGET = "jaxquant_sequence"  # never exported, so it has no version

_NAMES = {target: name for name, target in TARGETS.items()}
_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


@dataclass(eq=False)
class _Buffer:
    aval: Any
    array: Array = None  # until the call that writes it has been made


class _View(NamedTuple):
    buffer: _Buffer
    shape: Shape


class _Step(NamedTuple):
    call: NativeCall
    inputs: Sequence[_View]
    outputs: Sequence[_View]


def _view(array: Array) -> _View:
    return _View(_Buffer(jax.typeof(array), array), np.shape(array))


def _only_reshapes(eqn: Any) -> bool:
    """Whether the result has the first input's elements, in their order."""
    if eqn.primitive.name == "broadcast_in_dim":
        return bool(eqn.invars[0].aval.size == eqn.outvars[0].aval.size)
    if eqn.primitive.name == "reshape":
        return eqn.params["dimensions"] is None
    return eqn.primitive.name in ("squeeze", "stop_gradient", "jaxquant_straight_through")


def _call(steps: Sequence[_Step]) -> None:
    results = [view.buffer for step in steps for view in step.outputs]
    read = dict.fromkeys(view.buffer for step in steps for view in step.inputs)
    inputs = [buffer for buffer in read if buffer.array is not None]
    numbers = {buffer: number for number, buffer in enumerate(inputs + results)}

    attributes: dict[str, Any] = {"steps": np.int64(len(steps))}
    for i, step in enumerate(steps):
        views = (*step.inputs, *step.outputs)
        operands = [n for buffer, shape in views for n in (numbers[buffer], len(shape), *shape)]
        attributes[f"name{i}"] = step.call.name
        attributes[f"attributes{i}"] = step.call.attributes
        attributes[f"operands{i}"] = np.array(operands, "int64")
    aliases = {
        inputs.index(step.inputs[given].buffer): results.index(step.outputs[taken].buffer)
        for step in steps
        for given, taken in step.call.aliases.items()
    }
    call = jax.ffi.ffi_call(TARGET, [each.aval for each in results], input_output_aliases=aliases)
    arrays = call(*(buffer.array for buffer in inputs), **attributes)
    for buffer, array in zip(results, arrays, strict=True):
        buffer.array = array


class _Interpreter:
    """Holds kernels back until something other than a kernel needs one of their results."""

    def __init__(self, platform: str) -> None:
        self._platform = platform
        self._steps: list[_Step] = []

    def array(self, view: _View) -> Array:
        if view.buffer.array is None:
            _call(self._steps)
            self._steps = []
        array = view.buffer.array
        return array if np.shape(array) == view.shape else array.reshape(view.shape)

    def run(self, closed: Any, arguments: Sequence[_View]) -> list[_View]:
        jaxpr = closed.jaxpr
        names, values = (*jaxpr.constvars, *jaxpr.invars), (*map(_view, closed.consts), *arguments)
        views = dict(zip(names, values, strict=True))

        def read(variables: Sequence[Any]) -> list[_View]:
            return [_view(v.val) if isinstance(v, Literal) else views[v] for v in variables]

        for eqn in jaxpr.eqns:
            views.update(zip(eqn.outvars, self._run_equation(eqn, read(eqn.invars)), strict=False))
        return read(jaxpr.outvars)

    def _run_equation(self, eqn: Any, inputs: list[_View]) -> list[_View]:
        primitive, params = eqn.primitive, eqn.params
        avals, written = ([v.aval for v in each] for each in (eqn.invars, eqn.outvars))
        # An operation on empty arrays launches nothing, and so would wait for nothing.
        is_empty = not all(math.prod(aval.shape) for aval in avals + written)
        if primitive in PRIMITIVES.values():
            function = on_one_device(params["call"], self._platform)
            return self.run(jax.make_jaxpr(function)(*avals), inputs)
        if primitive.name in _BODIES:
            return self.run(params[_BODIES[primitive.name]], inputs)
        if _only_reshapes(eqn):
            return [inputs[0]._replace(shape=written[0].shape)]
        if primitive is KERNEL and not is_empty:
            return self._hold_back(native_call(params["call"], avals, self._platform), inputs)
        if primitive.name == "ffi_call" and params["target_name"] in _NAMES and not is_empty:
            attributes, aliases = dict(params["attributes"]), dict(params["input_output_aliases"])
            call = NativeCall(_NAMES[params["target_name"]], attributes, written, aliases)
            return self._hold_back(call, inputs)
        results = primitive.bind(*map(self.array, inputs), **params)
        return list(map(_view, results if primitive.multiple_results else [results]))

    def _hold_back(self, call: NativeCall, inputs: list[_View]) -> list[_View]:
        for given in call.aliases:  # XLA must see it, to copy it if anything else reads it
            inputs[given] = _view(self.array(inputs[given]))
        outputs = [_View(_Buffer(aval), aval.shape) for aval in call.written]
        self._steps.append(_Step(call, inputs, outputs))
        return outputs


def in_sequence(function: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """For one device of `platform`, and no transformation. `function` has no control flow."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        interpreter = _Interpreter(platform)
        results = interpreter.run(jaxpr, list(map(_view, jax.tree.leaves(arguments))))
        return jax.tree.unflatten(jax.tree.structure(shapes), map(interpreter.array, results))

    return run


for _platform, _handler in _core.xla_sequence_handlers().items():
    jax.ffi.register_ffi_target(TARGET, _handler, platform=_platform)
