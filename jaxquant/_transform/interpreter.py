"""Runs a jaxpr some of whose inputs are views of weights, with their products in 8 bits."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxquant._api.training import Recipe
from jaxquant._basics.types import FLOATS
from jaxquant._transform import calls, floats, nested, parts, sharded, shards, view_rules
from jaxquant._transform.multiply import multiply
from jaxquant._transform.products import Product, as_product
from jaxquant._transform.views import View


@functools.cache
def evaluator(recipe: Recipe) -> nested.Evaluate:
    """One function for each recipe, so that `jit` knows it again."""
    return functools.partial(_evaluate, recipe)


def _evaluate(recipe: Recipe, closed: Any, inputs: Sequence[Any]) -> list[Any]:
    """The results may be views too."""
    jaxpr, consts = calls.open_jaxpr(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
    # Outside `jit`, each array is freed after its last use.
    last_use = {
        atom: step
        for step in (*jaxpr.eqns, jaxpr)
        for atom in (step.outvars if step is jaxpr else step.invars)
        if not isinstance(atom, Literal)
    }

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    scope = source_info_util.current_name_stack()
    for eqn in jaxpr.eqns:
        source = eqn.source_info
        origin = source_info_util.user_context(
            source.traceback, name_stack=scope + source.name_stack
        )
        with origin, eqn.ctx.manager:
            values.update(zip(eqn.outvars, _step(recipe, eqn, read(eqn.invars)), strict=True))
        for atom in eqn.invars:
            if not isinstance(atom, Literal) and last_use[atom] is eqn:
                values.pop(atom, None)
    return read(jaxpr.outvars)


def _step(recipe: Recipe, eqn: Any, operands: list[Any]) -> Sequence[Any]:
    if not any(isinstance(operand, View) for operand in operands):
        return calls.bind(eqn, operands)
    if calls.kind_of(eqn) in nested.RULES:
        return nested.run(eqn, operands, evaluator(recipe))
    rule = _on_codes if recipe.scheme is None else _on_floats
    return rule(recipe, eqn, operands) or calls.bind(eqn, parts.as_arrays(operands, eqn.invars))


def _products(eqn: Any, operands: list[Any]) -> Iterator[tuple[Product, Any, View, Any]]:
    """The equation's arguments for `multiply`, if it multiplies a view and an array."""
    for side, view in enumerate(operands[:2]):
        product = as_product(eqn, side) if isinstance(view, View) else None
        if product and not isinstance(operands[1 - side], View):
            x, aval = operands[1 - side], eqn.outvars[0].aval
            if eqn.invars[1 - side].aval.dtype.name not in FLOATS:  # such as counts or a mask
                x = lax.convert_element_type(x, aval.dtype)
            yield product, aval, view, x


def _on_codes(recipe: Recipe, eqn: Any, operands: list[Any]) -> Sequence[Any] | None:
    for product, aval, view, x in _products(eqn, operands):
        if view.source.layout.suits(view, product) and not view.source.layout.cuts_blocks(view):
            return [multiply(recipe.backward, product, aval, view, x, *operands[2:])]
    kind = eqn.primitive.name
    if kind in view_rules.SHARDING_CONSTRAINTS:
        sharding = eqn.params["sharding" if kind == "sharding_constraint" else "dst_sharding"]
        return [sharded.constrain(operands[0], sharding)]
    if kind.startswith("all_gather") and (whole := sharded.all_gather(eqn, operands[0])):
        return [whole]
    return view_rules.follow(eqn, operands)


def _on_floats(recipe: Recipe, eqn: Any, operands: list[Any]) -> Sequence[Any] | None:
    for product, aval, view, x in _products(eqn, operands):
        if eqn.outvars[0] not in view.source.plain:
            return [floats.multiply(recipe, product, aval, view, x, *operands[2:])]
    if eqn.primitive.name.startswith("all_gather"):
        views = shards.gathered(eqn, operands[0])
    else:
        views = view_rules.follow(eqn, operands)
    return views and floats.carry_out(eqn, operands, views)
