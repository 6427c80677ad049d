"""Runs a jaxpr some of whose inputs are views of 8-bit codes."""

from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxquant._transform import calls, nested, parts, sharded, view_rules
from jaxquant._transform.multiply import multiply
from jaxquant._transform.products import as_product
from jaxquant._transform.views import View


def evaluate(closed: Any, inputs: Sequence[Any]) -> list[Any]:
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
            values.update(zip(eqn.outvars, _step(eqn, read(eqn.invars)), strict=True))
        for atom in eqn.invars:
            if not isinstance(atom, Literal) and last_use[atom] is eqn:
                values.pop(atom, None)
    return read(jaxpr.outvars)


def _step(eqn: Any, operands: list[Any]) -> Sequence[Any]:
    if not any(isinstance(operand, View) for operand in operands):
        return nested.bind(eqn, operands)
    kind = calls.kind_of(eqn)
    if kind in nested.RULES:
        return nested.run(eqn, operands, evaluate)
    for side, view in enumerate(operands[:2]):
        if isinstance(view, View) and (product := as_product(eqn, side)):
            x, layout = operands[1 - side], view.source.layout
            if (
                not isinstance(x, View)
                and layout.suits(view, product)
                and not layout.cuts_blocks(view)
            ):
                return [multiply(product, eqn.outvars[0].aval, view, x, *operands[2:])]
    if kind in view_rules.SHARDING_CONSTRAINTS:
        sharding = eqn.params["sharding" if kind == "sharding_constraint" else "dst_sharding"]
        return [sharded.constrain(operands[0], sharding)]
    if kind.startswith("all_gather") and (whole := sharded.all_gather(eqn, operands[0])):
        return [whole]
    return view_rules.follow(eqn, operands) or nested.bind(
        eqn, parts.as_arrays(operands, eqn.invars)
    )
