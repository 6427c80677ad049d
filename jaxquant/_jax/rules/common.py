"""What an operation's rules consist of, and the pieces that several of them use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.axes import AxisMap, LogicalAxes, MeshAxes, Specs
from jaxquant._jax.call import Call, Inputs, Results, Run, Runner
from jaxquant._ops.operation import Operation, Role, Spec


class Rules(NamedTuple):
    # Names the axes of one example's inputs and results.
    axes: Callable[[Call, Specs, list[Spec]], LogicalAxes]
    # Runs a batch, as more rows of one call if it can. It gets the inputs that are mapped, with the
    # batch in front, and those that all examples share.
    batch: Callable[[Runner, Inputs, Inputs], Results]
    # The operation in plain jax.numpy, for platforms with no kernels: (options, **inputs).
    reference: Callable[..., Results] | None
    # What a device does when these mesh axes shard an axis that some result lacks.
    reduce: Callable[[Runner, Inputs, MeshAxes], Results] | None = None
    # Raises if the kernels of this platform cannot take these options.
    check_platform: Callable[[Any, str], None] = lambda options, platform: None
    # For an operation that is not native: its lowering on one device of a platform.
    expand: Callable[[Run, Call, str | None], Callable[..., list[Array]]] | None = None
    # In place of `reduce`, what a device does given the mesh axes that shard each logical axis.
    shard: Callable[[Runner, Inputs, AxisMap], Results] | None = None


RULES: dict[Operation, Rules] = {}


def run_reference(operation: Operation, options: Any, **inputs: Array | None) -> Results:
    if (reference := RULES[operation].reference) is None:
        raise NotImplementedError(f"{operation.name} has no jax.numpy form")
    return reference(options, **{name: a for name, a in inputs.items() if a is not None})


def pick(table: Array | None, index: Array | None) -> Array:
    """The matrix that `index` names, of a stack or of a table that goes with one."""
    if table is None or index is None or table.ndim == 2:
        return table
    position = jnp.clip(index, 0, len(table) - 1).astype("int32")
    return lax.dynamic_index_in_dim(table, position, keepdims=False)


def with_batch_axis(mapped: Inputs, shared: Inputs) -> Inputs:
    size = next(iter(mapped.values())).shape[0]
    return mapped | {name: lax.broadcast(array, (size,)) for name, array in shared.items()}


def loop(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    results: Results = lax.map(lambda own: op(**own, **shared), mapped)
    return results


def loop_over_stack(
    op: Runner, mapped: Inputs, shared: Inputs, rank: int = 2, table_rank: int = 2
) -> Results:
    """Reads each example's weights in place, from stacks of all.

    Apart from a layer axis, a weight has `rank` axes, and its scales and sums `table_rank`.
    """
    names = [name for name in op.operation.having(Role.WEIGHT) if name in mapped | shared]
    # One index serves all the weights, and an empty stack would be refused.
    if any(name not in mapped or mapped[name].shape[0] == 0 for name in names):
        return loop(op, mapped, shared)
    mapped, shared = dict(mapped), dict(shared)
    first, (index,) = mapped[names[0]], op.operation.having(Role.INDEX)
    size, layers = first.shape[0], first.shape[1] if first.ndim == rank + 2 else 1
    layer = jnp.clip(mapped.pop(index, shared.pop(index, 0)), 0, layers - 1).astype("int32")
    mapped[index] = jnp.arange(size, dtype="int32") * layers + layer
    shared |= {name: lax.collapse(mapped.pop(name), 0, -rank) for name in names}

    for table in op.operation.having(Role.WEIGHT_SCALE, Role.WEIGHT_SUMS):
        if table in mapped or table in shared:
            own = mapped.pop(table) if table in mapped else shared[table][None]
            own = own[:, None] if own.ndim == table_rank + 1 else own
            experts = first.shape[-rank : -rank + table_rank - 2]
            own = jnp.broadcast_to(own, (size, layers, *experts, *own.shape[-2:]))
            shared[table] = lax.collapse(own, 0, 2)
    return loop(op, mapped, shared)
