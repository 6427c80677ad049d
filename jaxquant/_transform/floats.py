"""A float weight in training, which each product quantises for itself."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._api.dot_general import dot_general
from jaxquant._api.ragged import train_ragged_linear
from jaxquant._api.training import Recipe
from jaxquant._basics.types import Array
from jaxquant._jax.flatten import as_matrix
from jaxquant._transform import arrays, shards
from jaxquant._transform.calls import bind
from jaxquant._transform.multiply import labelled, result_labels
from jaxquant._transform.products import Product
from jaxquant._transform.views import View

_ARITHMETIC = "convert_element_type", "mul", "div", "neg"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Floats:
    """The source of a view that is carried out. Both arrays have the view's own shape.

    Its gradient then takes the float program's way back, and the view still knows the leaf's order
    of axes. So its codes are those that `quantize_params` would make.
    """

    value: Array  # as the program has it
    uncast: Array  # with no cast and no factor
    # The results of its products with other parameters, which stay in floats.
    plain: frozenset[Any] = dataclasses.field(metadata={"static": True})

    def holding(self, value: Array, uncast: Array) -> "Floats":
        return Floats(value, uncast, self.plain)


def is_float(view: Any) -> bool:
    return isinstance(view, View) and isinstance(view.source, Floats)


def carry_out(eqn: Any, operands: Sequence[Any], views: Sequence[View]) -> list[View]:
    """`views` are the results of the equation, whose source is yet to go through it."""
    source: Floats = views[0].source

    def run(array: Array) -> Sequence[Array]:
        return bind(eqn, [array if isinstance(each, View) else each for each in operands])

    values = run(source.value)
    uncast = [source.uncast] if eqn.primitive.name in _ARITHMETIC else run(source.uncast)
    results = zip(views, values, uncast, strict=True)
    return [view.replace(source=source.holding(*both)) for view, *both in results]


class Crossing:
    """`sharded.Crossing` for floats, which are sharded as the program says."""

    def __init__(self, view: View, spec: Any, mesh: Any) -> None:
        self.view, self._changes = view, shards.sharded_digits(view, spec, mesh)
        self.specs = [spec, spec, *(jax.P() for _ in jax.tree.leaves(view)[2:])]

    def arrive(self, local: list[Array]) -> View:
        view: View = jax.tree.unflatten(jax.tree.structure(self.view), local)
        return view.with_digits(self._changes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _dense(recipe: Recipe, numbers: Any, dtype: Any, x: Array, w: Array) -> Array:
    return dot_general(x, w, numbers, None, dtype, **recipe._asdict())


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _ragged(recipe: Recipe, k_first: bool, dtype: Any, x: Array, w: Array, sizes: Array) -> Array:
    return train_ragged_linear(recipe, x, w, sizes, out_dtype=dtype, transposed=k_first)


def multiply(
    recipe: Recipe, product: Product, aval: Any, view: View, x: Array, *group_sizes: Array
) -> Array:
    """`aval` is the type of the float product."""
    # Each digit becomes an axis, which is labelled by its place in the leaf's memory.
    view = view.with_digits({d: d._replace(axis=i, stride=1) for i, d in enumerate(view.digits)})
    digits = [[digit for digit in own if digit.size > 1] for own in view.axes]
    w = arrays.split_axes(view.source.uncast, [tuple(d.size for d in own) for own in digits])
    w_labels = [digit.axis for own in digits for digit in own]
    batch = [digit.axis for axis in product.w_batch for digit in digits[axis]]
    k = sorted(digit.axis for axis in product.w_contract for digit in digits[axis])
    n = sorted(set(w_labels) - {*batch, *k})
    k_first = k < n
    order = batch + (k + n if k_first else n + k)
    w = arrays.arrange(w, w_labels, order)

    x, labels = labelled(x, view, product)
    rows = [label for label in labels if label < 0]
    dtype = aval.dtype if view.factor is None else jnp.dtype("float32")
    if product.is_ragged:
        sizes = tuple(w.shape[order.index(label)] for label in n)
        w = as_matrix(jax.lax.collapse(w, 0, len(batch)), len(k if k_first else n), batch_axes=1)
        x = as_matrix(arrays.arrange(x, labels, rows + k), 1)
        out = _ragged(recipe, k_first, dtype, x, w, *group_sizes)
        out, batch = arrays.split_axes(out, [out.shape[:1], sizes]), []
    else:
        numbers = tuple(
            tuple(tuple(map(own.index, axes)) for own in (labels, order)) for axes in (k, batch)
        )
        out = _dense(recipe, numbers, dtype, x, w)
    out = out if view.factor is None else out * view.factor
    wanted = result_labels(view, product, rows)
    return arrays.conform(arrays.arrange(out, batch + rows + n, wanted), aval)
