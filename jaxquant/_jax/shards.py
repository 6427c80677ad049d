"""What one device does with its shards of a call, and what it exchanges with the others."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxquant._jax import numpy
from jaxquant._jax.axes import Cuts, MeshAxes
from jaxquant._jax.call import Inputs, Results, Run
from jaxquant._ops import LINEAR, QUANTIZE, SCALED_MATMUL, SUM_ROWS
from jaxquant._ops.matmul import activation_options
from jaxquant._ops.operation import Operation


def _gather_weight(inputs: Inputs, stored: Cuts) -> Inputs:
    """Gathers one matrix and not its stack, and as bytes, which XLA never widens to send."""
    inputs = dict(inputs)
    index = inputs.pop("index", None)
    for name in ("b", "b_scale", "b_sums"):
        if name in inputs:
            inputs[name] = numpy.pick(inputs[name], index)
    codes = lax.bitcast_convert_type(inputs["b"], "int8")
    for axis, mesh_axes in enumerate(stored):
        if mesh_axes:
            codes = lax.all_gather(codes, mesh_axes, axis=axis, tiled=True)
    return inputs | {"b": lax.bitcast_convert_type(codes, inputs["b"].dtype)}


def _quantize(run: Run, options: Any, inputs: Inputs, across: MeshAxes) -> Results:
    values, total = numpy.produce(options, *map(inputs.get, ("x", "second", "weight")))
    low, high = numpy.measure(options, values, across)
    plain = options._replace(producer="plain", transposed=False)
    limit = inputs.get("amax_limit")
    return *run(QUANTIZE, plain, x=values, amax_limit=limit, low=low, high=high)[:3], total


def _product(
    run: Run, operation: Operation, options: Any, inputs: Inputs, across: MeshAxes
) -> Results:
    inputs = dict(inputs)
    bias = inputs.pop("bias", None)
    if operation is LINEAR and not options.block_scaled:
        quantizer = activation_options(inputs["b"].dtype.name, block_scaled=False)
        inputs["a"], inputs["a_scale"], *_ = _quantize(
            run, quantizer, {"x": inputs.pop("x")}, across
        )
        operation = SCALED_MATMUL
    if "a_zero_point" in inputs:  # the sums are of whole rows, so one device subtracts them
        inputs["b_sums"] = jnp.where(lax.axis_index(across) == 0, inputs["b_sums"], 0)
    (partial,) = run(operation, options._replace(out_dtype="float32"), **inputs)
    return (numpy.add_bias(lax.psum(partial, across), bias, options.out_dtype),)


def run_shard(
    run: Run, operation: Operation, options: Any, across: MeshAxes, stored: Cuts, **inputs: Any
) -> Results:
    """Runs one example.

    Args:
        across: the mesh axes that cut a sum, or a group whose scale is computed.
        stored: those that cut the weight's last two axes only to store it.
    """
    if any(stored):
        inputs = _gather_weight(inputs, stored)
    if not across:
        return run(operation, options, **inputs)
    if operation is QUANTIZE:
        return _quantize(run, options, inputs, across)
    if operation is SUM_ROWS:
        sums: Results = lax.psum(run(operation, options, **inputs), across)
        return sums
    return _product(run, operation, options, inputs, across)
