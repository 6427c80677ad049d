"""Carries a traced function's changes to NNX variables, such as a dropout's count, back to them."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxquant._transform.program import is_weight


def _variables(tree: Any) -> list[Any]:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, nnx.Variable))
    return [n for n in nodes if isinstance(n, nnx.Variable) and not isinstance(n, nnx.Param)]


def with_changes(
    fn: Callable[..., Any], *trees: Any
) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """`fn`, which also returns its changes; and what makes those in `trees`, and gives the result.

    Weights are left out, since NNX's transformations write them back unchanged.
    """
    own = {i: v for i, v in enumerate(_variables(trees)) if not is_weight(v.get_raw_value())}

    @functools.wraps(fn, updated=())
    def call(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        copies = _variables((params, args, kwargs))
        before = {i: copies[i].get_raw_value() for i in own}
        result = fn(params, *args, **kwargs)
        after = {i: copies[i].get_raw_value() for i in own}
        return result, {i: value for i, value in after.items() if value is not before[i]}

    def finish(results: Any) -> Any:
        for i, value in results[1].items():
            own[i].set_raw_value(value)
        return results[0]

    return call, finish
