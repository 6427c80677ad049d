"""How each kernel takes a batch: as more rows of one call if it can, and otherwise in a loop.

A rule gets the inputs that have the batch's axis in front, and those that all examples share.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.call import Inputs, Results, Run
from jaxquant._ops import (
    DEQUANTIZE,
    LINEAR,
    PANEL_MATMUL,
    QUANTIZE,
    SCALED_MATMUL,
    SUM_ROWS,
    TRANSPOSE,
)
from jaxquant._ops.operation import Operation


def _size(batched: Inputs) -> int:
    size: int = next(iter(batched.values())).shape[0]
    return size


def _all_batched(batched: Inputs, shared: Inputs) -> Inputs:
    size = _size(batched)
    return batched | {name: lax.broadcast(array, (size,)) for name, array in shared.items()}


def _loop(run: Run, operation: Operation, options: Any, batched: Inputs, shared: Inputs) -> Results:
    results: Results = lax.map(lambda own: run(operation, options, **own, **shared), batched)
    return results


def _stack(
    run: Run, operation: Operation, options: Any, batched: Inputs, shared: Inputs
) -> Results:
    """Each example becomes one or more matrices of a stack, with scales of their own."""
    whole = [name for name in ("weight", "amax_limit") if name in batched or name in shared]
    if any(name in batched for name in whole):
        return _loop(run, operation, options, batched, shared)
    inputs = _all_batched(batched, {n: array for n, array in shared.items() if n not in whole})
    if operation is QUANTIZE:
        if options.transposed:
            inputs["x"] = inputs["x"].mT
        options = options._replace(transposed=False, stack_axes=options.stack_axes + 1)
    single_rows = inputs[operation.inputs[0]].ndim == 2
    if single_rows:
        inputs = {name: array[:, None] for name, array in inputs.items()}
    results = run(operation, options, **inputs, **{name: shared[name] for name in whole})
    return tuple(r[:, 0] if single_rows and r is not None else r for r in results)


def _loop_over_stack(
    run: Run, operation: Operation, options: Any, batched: Inputs, shared: Inputs
) -> Results:
    """A batch of weights is one stack, and each example's matrix is read from it in place."""
    name = {SUM_ROWS: "values", PANEL_MATMUL: "panels"}.get(operation, "b")
    rank = 3 if operation is PANEL_MATMUL else 2  # of one matrix
    if name not in batched:
        return _loop(run, operation, options, batched, shared)
    batched, shared = dict(batched), dict(shared)
    weights = batched.pop(name)
    size, layers = weights.shape[0], weights.shape[1] if weights.ndim == rank + 2 else 1
    if size == 0:  # nothing runs, but an empty stack would be refused
        return _loop(run, operation, options, batched | {name: weights}, shared)
    index = batched.pop("index", shared.pop("index", 0))
    layer = jnp.clip(index, 0, layers - 1).astype("int32")
    batched["index"] = jnp.arange(size, dtype="int32") * layers + layer
    shared[name] = lax.collapse(weights, 0, -rank)

    for table in ("b_scale", "b_sums"):
        if table in batched or table in shared:
            own = batched.pop(table) if table in batched else shared[table][None]
            own = own[:, None] if own.ndim == 3 else own
            shared[table] = lax.collapse(
                jnp.broadcast_to(own, (size, layers, *own.shape[2:])), 0, 2
            )
    return _loop(run, operation, options, batched, shared)


def _product(
    run: Run, operation: Operation, options: Any, batched: Inputs, shared: Inputs
) -> Results:
    by_row = ("x", "a", "a_scale", "a_zero_point")
    if any(name not in by_row for name in batched):
        return _loop_over_stack(run, operation, options, batched, shared)
    rows = _all_batched(batched, {n: array for n, array in shared.items() if n in by_row})
    leading = rows[operation.inputs[0]].shape[:-1]

    def for_each_row(array: Array) -> Array:
        return jnp.broadcast_to(array, (*leading, array.shape[-1]))

    return run(operation, options, **shared | {n: for_each_row(a) for n, a in rows.items()})


def _sum_rows(
    run: Run, operation: Operation, options: Any, batched: Inputs, shared: Inputs
) -> Results:
    if "index" in batched or "index" in shared:
        return _loop_over_stack(run, operation, options, batched, shared)
    return run(operation, options, **batched)


BATCH_RULES: dict[Operation, Callable[[Run, Operation, Any, Inputs, Inputs], Results]] = {
    QUANTIZE: _stack,
    DEQUANTIZE: _stack,
    SCALED_MATMUL: _product,
    LINEAR: _product,
    PANEL_MATMUL: _product,
    SUM_ROWS: _sum_rows,
    TRANSPOSE: _loop,
}
