"""A batch of products that each have their own weight, as one ragged product."""

import math

import jax.numpy as jnp
from jax import lax

from jaxquant._basics.types import CODES, Array
from jaxquant._jax.call import Inputs, Results, Runner
from jaxquant._jax.rules.common import with_batch_axis
from jaxquant._ops.experts import RAGGED_MATMUL
from jaxquant._ops.matmul import ALIGNMENT
from jaxquant._ops.operation import OF_DATA

_MOST_COPIED = 2**24  # elements; past that, a loop's launches cost less than the memory


def suits_ragged_product(op: Runner, mapped: Inputs, shared: Inputs) -> bool:
    """Whether each example has 8-bit weights of its own, and little has to be copied."""
    b = mapped.get("b")
    if b is None or b.dtype.name not in CODES or b.shape[0] == 0 or "up" in shared:
        return False
    if op.options.block_scaled and (mapped | shared)["b_scale"].shape[-2] == b.shape[-2]:
        return False  # scales for runs of each row, which experts do not take
    copies = [b.shape[0] * shared[name].size for name in ("x", "a") if name in shared]
    if op.options.b_layout.in_rows and b.shape[-1] % ALIGNMENT:
        copies.append(b.size)
    return all(isinstance(size, int) and size <= _MOST_COPIED for size in copies)


def as_ragged_product(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    """Each matrix is an expert, read in place. Layers that `index` passes over get no rows."""
    inputs = with_batch_axis(mapped, shared)
    a, b = inputs.pop("x") if "x" in inputs else inputs.pop("a"), inputs.pop("b")
    size, layers = b.shape[0], b.shape[1] if "index" in inputs else 1
    layer = jnp.clip(inputs.pop("index", jnp.zeros(size, "int32")), 0, layers - 1)
    m = math.prod(a.shape[1:-1])

    def by_row(array: Array) -> Array:
        whole = jnp.broadcast_to(array, (*a.shape[:-1], array.shape[-1]))
        return whole.reshape(size * m, array.shape[-1])

    def by_expert(table: Array, rank: int) -> Array:
        """`rank` is that of one matrix's table, in front of which a layer axis may be missing."""
        own = table.shape[-rank:]
        table = table[:, None] if table.ndim == rank + 1 else table
        return lax.collapse(jnp.broadcast_to(table, (size, layers, *own)), 0, 2)

    for name, array in inputs.items():
        is_by_row = name in RAGGED_MATMUL.having(*OF_DATA)
        inputs[name] = by_row(array) if is_by_row else by_expert(array, 1 if name == "bias" else 2)
    is_picked = layer.astype("int32")[:, None] == lax.broadcasted_iota("int32", (size, layers), 1)
    (out,) = op._replace(operation=RAGGED_MATMUL)(
        a=by_row(a),
        b=by_expert(b, 2 if op.options.b_layout.in_rows else 3),
        group_sizes=is_picked.astype("int32").ravel() * m,
        **inputs,
    )
    assert out is not None
    return (out.reshape(*a.shape[:-1], out.shape[-1]),)
