"""What one device does with its shards of a call."""

from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.axes import AxisMap, AxisSpec, MeshAxes
from jaxquant._jax.call import Inputs, Results, Runner
from jaxquant._jax.rules.common import RULES, pick
from jaxquant._ops.operation import OF_WEIGHT, Operation, Role


def _all_gather(weight: Array, fsdp: AxisSpec) -> Array:
    """It goes as int8, since XLA would widen fp8."""
    codes = lax.bitcast_convert_type(weight, "int8")
    for axis, mesh_axes in enumerate(fsdp, weight.ndim - 2):
        if mesh_axes:
            codes = lax.all_gather(codes, mesh_axes, axis=axis, tiled=True)
    return lax.bitcast_convert_type(codes, weight.dtype)


def _gather_weights(operation: Operation, inputs: Inputs, fsdp: dict[str, AxisSpec]) -> Inputs:
    """Gathers one layer and not its stack."""
    (index,) = operation.having(Role.INDEX)
    stacked = operation.having(*OF_WEIGHT)
    layer = inputs.pop(index, None)
    inputs |= {name: pick(inputs[name], layer) for name in stacked if name in inputs}
    return inputs | {name: _all_gather(inputs[name], own) for name, own in fsdp.items()}


def run_shard(
    op: Runner, axis_map: AxisMap, reduced: MeshAxes, fsdp: dict[str, AxisSpec], **inputs: Array
) -> Results:
    """Runs one example.

    Args:
        axis_map: the mesh axes, of several devices each, that shard each logical axis.
        reduced: those that shard a sum, or a group whose scale is computed.
        fsdp: for a weight's N and K, the mesh axes to all-gather it over before the product.
    """
    if fsdp:
        inputs = _gather_weights(op.operation, inputs, fsdp)
    if shard := RULES[op.operation].shard:
        return shard(op, inputs, axis_map)
    if not reduced:
        return op(**inputs)
    if (reduce := RULES[op.operation].reduce) is None:
        raise NotImplementedError(f"{op.operation.name} has no rule for a sharded reduction")
    return reduce(op, inputs, reduced)
