"""Traces a function of pytrees, whose leaves may be 8-bit weights or no arrays at all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._transform.uses import Flow, Walker
from jaxquant._transform.views import View
from jaxquant._transform.weight import QuantizedWeight


def is_weight(node: Any) -> bool:
    return isinstance(node, QuantizedWeight)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def dotted(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def _filled(leaves: Sequence[Any], places: Sequence[int], arrays: Sequence[Any]) -> list[Any]:
    found = dict(zip(places, arrays, strict=True))
    return [found.get(place, leaf) for place, leaf in enumerate(leaves)]


class Program(NamedTuple):
    """`fn(params, *args, **kwargs)` on floats. Its inputs are the arrays among the leaves."""

    jaxpr: Any
    inputs: list[Any]  # arrays and weights, with those of `params` first
    parameters: int  # how many are of `params`
    places: list[int]  # of the inputs, among all the leaves
    build_result: Callable[[Sequence[Any]], Any]  # from the jaxpr's results

    def walk(self, views: dict[int, View]) -> tuple[Walker, dict[int, int]]:
        """Follows these inputs. Also gives, for each result that is one of them, which."""
        walker, count = Walker(), self.parameters
        flows = [Flow(views.get(i), i < count, i >= count) for i in range(len(self.inputs))]
        returned = {}
        for position, flow in enumerate(walker.walk(self.jaxpr, flows)):
            if (
                flow.view
                and flow.view == views[flow.view.source]
                and (
                    self.jaxpr.out_avals[position].dtype
                    == self.jaxpr.in_avals[flow.view.source].dtype
                )
            ):
                returned[position] = flow.view.source
            else:
                walker.consume(flow, "the function's result")
        return walker, returned


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")


def trace(fn: Callable[..., Any], params: Any, args: Any, kwargs: Any) -> Program:
    leaves, structure = jax.tree.flatten((params, args, kwargs), is_weight)
    places = [place for place, leaf in enumerate(leaves) if is_array(leaf) or is_weight(leaf)]
    builders = []

    def flat(*arrays: Any) -> list[Any]:
        params, args, kwargs = jax.tree.unflatten(structure, _filled(leaves, places, arrays))
        results, tree = jax.tree.flatten(fn(params, *args, **kwargs))
        traced = [place for place, result in enumerate(results) if isinstance(result, jax.Array)]
        fill = functools.partial(_filled, _filled(results, traced, [None] * len(traced)), traced)
        builders.append(lambda arrays: jax.tree.unflatten(tree, fill(arrays)))
        return [results[place] for place in traced]

    flat.__name__ = getattr(fn, "__name__", type(fn).__name__)  # for JAX's error messages
    inputs = [leaves[place] for place in places]
    jaxpr = jax.make_jaxpr(flat)(
        *(leaf.as_floats() if is_weight(leaf) else leaf for leaf in inputs)
    )
    count = len(jax.tree.leaves(params, is_weight))
    return Program(jaxpr, inputs, sum(place < count for place in places), places, builders[0])
