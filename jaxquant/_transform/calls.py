"""The primitives that run another jaxpr, and which of their operands they only hand back."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxquant._basics.types import Array
from jaxquant._jax import private
from jaxquant._transform.views import View

JIT, REMAT = "jit", "remat2"
CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"
PLAIN_CALLS = JIT, REMAT, "closed_call", *CUSTOM_DERIVATIVES

Forwards = list[int | None]  # for each result, the operand that it is, if any


def bind(eqn: Any, arrays: Sequence[Array]) -> Sequence[Array]:
    """Runs an equation as it stands."""
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr that may be closed, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def body_of(eqn: Any) -> Any:
    return eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]


def kind_of(eqn: Any) -> str:
    """The primitive's name. The branches of a choice of platform must stay as they are."""
    name: str = eqn.primitive.name
    return "platform_dependent" if name == "cond" and eqn.params.get("branches_platforms") else name


def while_operands(eqn: Any) -> tuple[int, int]:
    """Where the body's constants start, and where the carry does."""
    first = eqn.params["cond_nconsts"]
    return first, first + eqn.params["body_nconsts"]


def needs_its_rule(eqn: Any, operands: Sequence[Any]) -> bool:
    """Whether this is a function with a custom derivative, and takes more than frozen weights."""
    return eqn.primitive.name in CUSTOM_DERIVATIVES and any(
        operand.factor is not None
        if isinstance(operand, View)
        else jnp.issubdtype(atom.aval.dtype, jnp.inexact)
        for operand, atom in zip(operands, eqn.invars, strict=True)
    )


_FORWARDS: weakref.WeakKeyDictionary[Any, Forwards] = weakref.WeakKeyDictionary()


def _jaxpr_forwards(closed: Any) -> Forwards:
    jaxpr, _ = open_jaxpr(closed)
    if jaxpr not in _FORWARDS:
        origins = {var: position for position, var in enumerate(jaxpr.invars)}

        def origin(atom: Any) -> int | None:
            return None if isinstance(atom, Literal) else origins.get(atom)

        for eqn in jaxpr.eqns:
            for var, operand in zip(eqn.outvars, forwards(eqn), strict=True):
                if operand is not None and (found := origin(eqn.invars[operand])) is not None:
                    origins[var] = found
        _FORWARDS[jaxpr] = [origin(atom) for atom in jaxpr.outvars]
    return _FORWARDS[jaxpr]


def forwards(eqn: Any) -> Forwards:
    """Flax's transformations return all of a module's weights, and loops may carry them."""
    kind = kind_of(eqn)
    if kind in (JIT, REMAT):
        return _jaxpr_forwards(body_of(eqn))
    if kind == "scan":
        consts, carried = private.scan_counts(eqn)
        return [
            own
            if own is not None and (own == consts + i if i < carried else own >= consts + carried)
            else None
            for i, own in enumerate(_jaxpr_forwards(body_of(eqn)))
        ]
    if kind == "while":
        first, carry = while_operands(eqn)
        found = _jaxpr_forwards(eqn.params["body_jaxpr"])
        return [carry + i if own == carry - first + i else None for i, own in enumerate(found)]
    if kind == "cond":
        results = zip(*map(_jaxpr_forwards, eqn.params["branches"]), strict=True)
        return [
            own[0] + 1 if own[0] is not None and len(set(own)) == 1 else None for own in results
        ]
    if kind == "shard_map":
        given, returned = eqn.params["in_specs"], eqn.params["out_specs"]
        results = zip(_jaxpr_forwards(body_of(eqn)), returned, strict=True)
        return [own if own is not None and given[own] == spec else None for own, spec in results]
    return [None] * len(eqn.outvars)


def handed_back(eqn: Any, operands: Sequence[Any]) -> dict[int, int]:
    """For each result that is a view among the operands, which operand."""
    pairs = enumerate(forwards(eqn))
    return {i: own for i, own in pairs if own is not None and isinstance(operands[own], View)}
