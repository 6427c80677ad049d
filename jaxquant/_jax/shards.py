"""What one device does with its shards of a call."""

from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.axes import AxisSpec, MeshAxes
from jaxquant._jax.call import Inputs, Results, Runner
from jaxquant._jax.rules.common import RULES, pick
from jaxquant._ops.operation import OF_WEIGHT, Operation, Role


def _all_gather(weight: Array, fsdp: AxisSpec) -> Array:
    """It goes as int8, since XLA would widen fp8."""
    codes = lax.bitcast_convert_type(weight, "int8")
    for axis, mesh_axes in enumerate(fsdp):
        if mesh_axes:
            codes = lax.all_gather(codes, mesh_axes, axis=axis, tiled=True)
    return lax.bitcast_convert_type(codes, weight.dtype)


def _gather_weights(operation: Operation, inputs: Inputs, fsdp: AxisSpec) -> Inputs:
    """Gathers one matrix and not its stack."""
    (index,) = operation.having(Role.INDEX)
    stacked = operation.having(*OF_WEIGHT)
    layer = inputs.pop(index, None)
    inputs |= {name: pick(inputs[name], layer) for name in stacked if name in inputs}
    weights = [name for name in operation.having(Role.WEIGHT) if name in inputs]
    return inputs | {name: _all_gather(inputs[name], fsdp) for name in weights}


def run_shard(op: Runner, reduced: MeshAxes, fsdp: AxisSpec, **inputs: Array) -> Results:
    """Runs one example.

    Args:
        reduced: the mesh axes that shard a sum, or a group whose scale is computed.
        fsdp: for the weight's N and K, the mesh axes to all-gather it over before the product.
    """
    if any(fsdp):
        inputs = _gather_weights(op.operation, inputs, fsdp)
    if not reduced:
        return op(**inputs)
    if (reduce := RULES[op.operation].reduce) is None:
        raise NotImplementedError(f"{op.operation.name} has no rule for a sharded reduction")
    return reduce(op, inputs, reduced)
