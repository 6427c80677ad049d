"""Passes the traced arrays in some pytrees as operands, and closes over all the rest."""

from collections.abc import Callable
from typing import Any

import jax

from jaxquant._basics.types import Array

Traced = dict[int, Array]  # by the place among the leaves


def split_traced(trees: Any) -> tuple[Traced, Callable[[Traced], Any]]:
    """The traced leaves, and the function that rebuilds the trees around such arrays."""
    leaves, structure = jax.tree.flatten(trees)
    traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
    fixed = [None if i in traced else leaf for i, leaf in enumerate(leaves)]
    return traced, lambda arrays: jax.tree.unflatten(
        structure, [arrays.get(*each) for each in enumerate(fixed)]
    )


def jvp_of_moving(function: Callable[[Any], Array], primals: Any, tangents: Any) -> Any:
    """`jax.jvp` of a function of a dict, whose entries stay constant unless they have a tangent."""
    start = {key: primals[key] for key in tangents}
    return jax.jvp(lambda moved: function(primals | moved), [start], [tangents])
