"""The rules of a gated layer's product and activation."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.axes import Labels, LogicalAxes, MeshAxes, Specs, broadcast_labels, numbered
from jaxquant._jax.call import Call, Inputs, Results, Run, Runner
from jaxquant._jax.rules.batched_weights import as_ragged_product, suits_ragged_product
from jaxquant._jax.rules.common import RULES, Rules, run_reference, with_batch_axis
from jaxquant._jax.rules.matmul import batch_product, check_platform, matmul_axes
from jaxquant._jax.rules.quantize import silu
from jaxquant._ops.gated import (
    GATED_ACTIVATION,
    GATED_MATMUL,
    UP_NAMES,
    ActivationOptions,
    GatedOptions,
)
from jaxquant._ops.matmul import MatmulOptions, run_matmul
from jaxquant._ops.operation import Operation, Spec

_F32 = np.float32

# GELU's tanh form is `gate * sigmoid(gate * (_GELU_LINEAR + _GELU_CUBIC * gate**2))`.
_GELU_LINEAR = 1.5957691216057308
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _activation_axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    labels = numbered(len(results[0].shape))
    if "up" not in inputs:  # the halves of a row would be on different devices
        labels = (*labels[:-1], None)
    own = {name: broadcast_labels(labels, spec) for name, spec in inputs.items()}
    return LogicalAxes(own, [broadcast_labels(labels, results[0])], {})


def _matmul_axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    axes = matmul_axes(call, inputs, results)
    if "up" in inputs:
        return axes

    def whole_n(labels: Labels) -> Labels:  # or gate and up would be on different devices
        return tuple(None if label == "n" else label for label in labels)

    own = {name: whole_n(labels) for name, labels in axes.inputs.items()}
    return axes._replace(inputs=own, results=[whole_n(axes.results[0])])


def _batch_activation(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    return op(**with_batch_axis(mapped, shared))


@functools.cache
def _gelu_table(dtype: Any) -> np.ndarray:
    """Of every 16-bit gate, as for SiLU."""
    with np.errstate(all="ignore"):
        gates = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)
        gelu: np.ndarray = gates / (1 + np.exp(-gates * (_GELU_LINEAR + _GELU_CUBIC * gates**2)))
        return gelu.astype(_F32).astype(dtype)


def _gelu_tanh(gate: Array) -> Array:
    if gate.dtype == _F32:
        return gate / (1 + jnp.exp(-gate * (_GELU_LINEAR + _GELU_CUBIC * gate * gate)))
    bits = lax.bitcast_convert_type(gate, "uint16").astype("int32")
    return jnp.asarray(_gelu_table(gate.dtype))[bits].astype(_F32)


def _activation(options: ActivationOptions, gate: Array, up: Array = None) -> tuple[Array]:
    gate, up = lax.optimization_barrier((gate, up))  # or XLA would skip their rounding
    if up is None:
        gate, up = jnp.split(gate, 2, axis=-1)
    activated = {"silu": silu, "gelu_tanh": _gelu_tanh}[options.activation](gate)
    return (lax.optimization_barrier((activated * up.astype(_F32)).astype(up.dtype)),)


def _products(run: Run, options: GatedOptions, inputs: Inputs) -> Inputs:
    """The plain products that a gated one stands for, as the inputs of its activation."""
    multiply = functools.partial(run_matmul, run, MatmulOptions(*options[1:]))
    gate = {name: array for name, array in inputs.items() if name not in UP_NAMES.values()}
    if "up" not in inputs:
        return {"gate": multiply(**gate)}
    up = {name: array for name, array in gate.items() if name not in UP_NAMES}
    up |= {name: inputs[up_name] for name, up_name in UP_NAMES.items() if up_name in inputs}
    return {"gate": multiply(**gate), "up": multiply(**up)}


def _matmul(options: GatedOptions, **inputs: Array) -> Results:
    products = _products(run_reference, options, inputs)
    return _activation(ActivationOptions(options.activation), **products)


def _batch_matmul(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    """A batch of weights takes ragged products, and the activation follows them."""
    if not suits_ragged_product(op, mapped, shared):
        return batch_product(op, mapped, shared)

    def run(operation: Operation, options: Any, **inputs: Array) -> Results:
        return as_ragged_product(Runner(op.run, operation, options), inputs, {})

    products = _products(run, op.options, with_batch_axis(mapped, shared))
    return op.run(GATED_ACTIVATION, ActivationOptions(op.options.activation), **products)


def _activate_after_the_sum(op: Runner, inputs: Inputs, over: MeshAxes) -> Results:
    def run(operation: Operation, options: Any, **inputs: Array) -> Results:
        reduce = RULES[operation].reduce
        assert reduce is not None
        return reduce(Runner(op.run, operation, options), inputs, over)

    products = _products(run, op.options, inputs)
    return op.run(GATED_ACTIVATION, ActivationOptions(op.options.activation), **products)


RULES[GATED_ACTIVATION] = Rules(_activation_axes, _batch_activation, _activation)
RULES[GATED_MATMUL] = Rules(
    _matmul_axes, _batch_matmul, _matmul, _activate_after_the_sum, check_platform
)
