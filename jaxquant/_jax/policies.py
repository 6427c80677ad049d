"""`jax.checkpoint` policies that know our products."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxquant._jax.primitives import PRIMITIVES
from jaxquant._jax.rowwise import ROWWISE
from jaxquant._ops.experts import MOE, RAGGED_MATMUL
from jaxquant._ops.gated import GATED_MATMUL
from jaxquant._ops.matmul import LINEAR, SCALED_MATMUL

_DENSE = {ROWWISE, *(PRIMITIVES[each] for each in (SCALED_MATMUL, LINEAR, GATED_MATMUL))}
_RAGGED = {PRIMITIVES[each] for each in (RAGGED_MATMUL, MOE)}


def products_saveable(primitive: Any, /, *avals: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint`: `dots_saveable`, and jaxquant's products too."""
    is_ours = primitive in _DENSE or primitive in _RAGGED
    return is_ours or bool(jax.checkpoint_policies.dots_saveable(primitive, *avals, **params))


@functools.cache
def _float_product(ragged: bool, batched: bool) -> Any:
    """An equation of JAX's own product of this kind."""
    matrix, stack = (jax.ShapeDtypeStruct((1,) * rank, "float32") for rank in (2, 3))
    if ragged:
        jaxpr = jax.make_jaxpr(lax.ragged_dot)(matrix, stack, jax.ShapeDtypeStruct((1,), "int32"))
    else:
        numbers = ((2,), (2,)), ((0,) * batched,) * 2
        jaxpr = jax.make_jaxpr(lambda a: lax.dot_general(a, a, numbers))(stack)
    return next(eqn for eqn in jaxpr.eqns if "dot_general" in eqn.primitive.name)


@dataclasses.dataclass(frozen=True)
class AsFloatProducts:
    """`policy`, which is asked about each of our products as the float one that it replaced."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Any, /, *avals: Any, **params: Any) -> Any:
        if primitive not in _DENSE and primitive not in _RAGGED:
            return self.policy(primitive, *avals, **params)
        batched = "call" in params and bool(params["call"].levels("b"))
        eqn = _float_product(primitive in _RAGGED, batched)
        return self.policy(eqn.primitive, *(atom.aval for atom in eqn.invars), **eqn.params)
