"""Makes an 8-bit weight, from floats or from a checkpoint's codes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._api.quantized import Quantized
from jaxquant._api.weights import quantize_weight
from jaxquant._basics.types import Array, Shape
from jaxquant._jax.axes import AxisSpec
from jaxquant._jax.sharding import partition_spec
from jaxquant._transform import arrays, shards
from jaxquant._transform.codes import Matrices, scale_spec
from jaxquant._transform.weight import Form, QuantizedWeight, named_sharding, shard_counts


def _in_codes_order(form: Form, values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(values[form.order.index(axis)] for axis in range(len(values)))


def _spelled_as_by_jit(sharding: jax.NamedSharding, spec: AxisSpec) -> jax.NamedSharding:
    """So that a jitted `requantize` gives an equal one, and `jit` finds it in its cache."""
    while spec and not spec[-1] and not sharding.mesh.explicit_axes:
        spec = spec[:-1]
    return sharding.update(spec=partition_spec(spec))


def _shardings(form: Form, floats: Any) -> tuple[Any, Any]:
    """Of the codes and the scales: each axis is sharded as in the floats."""
    if (sharding := named_sharding(floats)) is None:
        return None, None
    spec = shards.axis_spec(sharding.spec, floats.ndim)
    spec = _in_codes_order(form, arrays.to_outermost(spec, shard_counts(floats), form.pieces, ()))
    specs = spec, scale_spec(form.layout, spec, arrays.shard_counts(spec, sharding.mesh))
    return _spelled_as_by_jit(sharding, specs[0]), _spelled_as_by_jit(sharding, specs[1])


def _from_floats(form: Form, counts: Shape, floats: Array) -> tuple[Array, Array]:
    layout = form.layout
    floats = arrays.split_axes(jax.lax.stop_gradient(floats), form.pieces)
    floats = arrays.arrange(floats, form.order, range(floats.ndim))
    how = Matrices.of(layout, floats, counts)
    matrices, stack = how.flatten(floats), range(layout.stack)
    # Where K comes first, XLA cancels the two transposes, and the quantiser does the only one.
    if form.order.index(layout.input_axes[-1]) < form.order.index(layout.output_axes[0]):
        q = quantize_weight(matrices.mT, layout.scheme, contract_axes=-2, batch_axes=stack)
    else:
        q = quantize_weight(matrices, layout.scheme, contract_axes=-1, batch_axes=stack)
    return how.unflatten(q.values, layout.sizes), how.unflatten(q.scale, layout.scale_shape)


def _from_codes(form: Form, q: Quantized) -> tuple[Array, Array]:
    layout = form.layout
    order = [axis for axis in form.order if axis < layout.stack]
    stack, outputs, inputs = layout._replace(sizes=layout.scale_shape).parts()
    tables = []
    for table, parts in ((q.values, layout.parts()), (q.scale, (stack, outputs, inputs))):
        counts = map(math.prod, parts[1:])
        table = jnp.broadcast_to(table, (*q.shape[:-2], *counts))  # one scale may serve many
        table = table.reshape(*(stack[axis] for axis in order), *table.shape[-2:])
        table = arrays.arrange(table, [*order, -2, -1], [*range(layout.stack), -2, -1])
        tables.append(arrays.split_axes(table, [*((size,) for size in stack), *parts[1:]]))
    return tables[0], tables[1]


def _encode(form: Form, counts: Shape, source: Array | Quantized) -> tuple[Array, Array]:
    """The codes and the scales. `counts` are of the shards along each axis of the codes."""
    if isinstance(source, Quantized):
        return _from_codes(form, source)
    return _from_floats(form, counts, source)


@functools.cache
def _encoder(shardings: tuple[Any, Any]) -> Any:
    return jax.jit(_encode, static_argnums=(0, 1), out_shardings=shardings)


def encode(form: Form, source: Any, counts: Shape = ()) -> QuantizedWeight:
    """Keeps the sharding of a float `source`. In a trace, `counts` may tell its automatic part."""
    shardings = (None, None) if isinstance(source, Quantized) else _shardings(form, source)
    if shardings[0] is not None and any(shardings[0].spec):
        spec = shards.axis_spec(shardings[0].spec, len(form.order))
        counts = arrays.shard_counts(spec, shardings[0].mesh)
    counts = counts or (1,) * len(form.order)
    if any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(source)):
        tables = _encoder((None, None))(form, counts, source)
        if shardings[0] is not None and shardings[0].mesh.explicit_axes:
            tables = jax.sharding.reshard(tables, shardings)
    elif isinstance(source, jax.ShapeDtypeStruct):
        shapes = _encoder((None, None)).eval_shape(form, counts, source)
        tables = (
            a.update(sharding=own or source.sharding)
            for a, own in zip(shapes, shardings, strict=True)
        )
    else:
        tables = _encoder(shardings)(form, counts, source)
    codes, scale = tables
    return QuantizedWeight(form, codes, scale)
