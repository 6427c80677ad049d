"""A product of the float program, in 8 bits."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._api.linear import linear
from jaxquant._api.quantized import Quantized
from jaxquant._api.ragged import ragged_linear
from jaxquant._basics.types import Array
from jaxquant._jax.flatten import shard_batch_alike
from jaxquant._transform import arrays, parts
from jaxquant._transform.products import Product
from jaxquant._transform.views import View


def labelled(x: Array, view: View, product: Product) -> tuple[Array, list[int]]:
    """Splits the axes of `x` as the weight's are. Each has its label, or else a negative one."""
    partners = dict(zip(product.x_contract, product.w_contract, strict=True))
    partners |= zip(product.x_batch, product.w_batch, strict=False)
    pieces, labels = [], list[int]()
    for axis, size in enumerate(x.shape):
        if axis in partners:
            digits = [digit for digit in view.axes[partners[axis]] if digit.size > 1]
            pieces.append(tuple(digit.size for digit in digits))
            labels += (digit.axis for digit in digits)
        else:
            pieces.append((size,))
            labels.append(~axis)
    return arrays.split_axes(x, pieces), labels


def result_labels(view: View, product: Product, x_free: list[int]) -> list[int]:
    """In the order of the float product's axes."""
    others = product.w_batch + product.w_contract
    w_free = [d.axis for axis, own in enumerate(view.axes) if axis not in others for d in own]
    batch = [] if product.is_ragged else [d.axis for a in product.w_batch for d in view.axes[a]]
    return batch + (x_free + w_free if product.side else w_free + x_free)


def _dense(x: Array, weight: Quantized, index: Any, rank: int, **options: Any) -> Array:
    """`x` and the weight's matrices have `rank` axes in common."""
    batch = weight.shape[-2 - rank : -2]
    if x.shape[:rank] != batch:
        x = jnp.broadcast_to(x, batch + x.shape[rank:])

    def product(x: Array, weight: Quantized, index: Any) -> Array:
        return linear(x, weight, index=index, **options)

    axes: tuple[int | None, ...] = (0, 0, None)
    if rank and index is None:
        values, x, scale = shard_batch_alike(rank, weight.values, x, weight.scale)
        weight = Quantized._unflatten((weight.group,), (values, scale, None))
    elif rank:  # to map an inner axis of the stack would copy all of it
        weight = jax.tree.map(lambda table: jax.lax.collapse(table, 0, -2), weight)
        count = math.prod(batch)
        x, index = shard_batch_alike(rank, x, index * count + jnp.arange(count).reshape(batch))
        axes = (0, None, 0)
    for _ in range(rank):
        product = jax.vmap(product, axes)
    return product(x, weight, index)


def _ragged(x: Array, weight: Quantized, index: Any, group_sizes: Array, **options: Any) -> Array:
    def with_one_axis_of_experts(table: Array) -> Array:
        first = int(index is not None)
        return table.reshape(*table.shape[:first], -1, *table.shape[-2:])

    experts = jax.tree.map(with_one_axis_of_experts, weight)
    return ragged_linear(x, experts, group_sizes, index=index, **options)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _multiply(
    backward: str | None, product: Product, aval: Any, view: View, x: Array, *group_sizes: Array
) -> Array:
    view = parts.refined(view.replace(source=view.source.frozen()))
    codes = view.source
    stack = range(codes.layout.stack)
    mapped = [digit.axis for digit in view.digits if digit.axis in stack and digit.size > 1]
    if not product.is_ragged and any(codes.shards[axis] > 1 for axis in mapped):
        view = parts.copied(view, stack)
    weight, index, how = parts.select(view, mapped)

    x, labels = labelled(x, view, product)
    x_free = [label for label in labels if label < 0]
    leading = x_free if product.is_ragged else mapped + x_free
    x = how.k.flatten(arrays.arrange(x, labels, [*leading, *how.layout.input_axes]), len(leading))
    out_dtype = aval.dtype if view.factor is None else "float32"
    if product.is_ragged:
        out = _ragged(x, weight, index, group_sizes[0], out_dtype=out_dtype, backward=backward)
    else:
        out = _dense(x, weight, index, len(mapped), out_dtype=out_dtype, backward=backward)
    out = how.n.unflatten(out if view.factor is None else out * view.factor, len(leading))
    wanted = result_labels(view, product, x_free)
    return arrays.conform(arrays.arrange(out, [*leading, *how.layout.output_axes], wanted), aval)


def multiply(
    backward: str | None, product: Product, aval: Any, view: View, x: Array, *group_sizes: Array
) -> Array:
    """`aval` is the type of the float product. Like products share one trace."""
    return _multiply(backward, product, aval, parts.with_traced_layers(view), x, *group_sizes)
