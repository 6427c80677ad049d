"""Rebuilds each primitive that holds a jaxpr, by its public function, around the interpreter."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import subjaxprs

from jaxquant._basics.types import Array
from jaxquant._jax import private
from jaxquant._jax.policies import AsFloatProducts
from jaxquant._transform import calls, floats, parts, sharded
from jaxquant._transform.products import PRODUCTS
from jaxquant._transform.views import Untrackable, View

Evaluate = Callable[[Any, Sequence[Any]], list[Any]]


class Call:
    """One such equation. The results that it only hands back are `None` until it has run."""

    def __init__(self, eqn: Any, operands: list[Any], evaluate: Evaluate) -> None:
        self.eqn, self.operands, self.evaluate = eqn, operands, evaluate
        self.kept = calls.handed_back(eqn, operands)

    def without_kept(self, values: Sequence[Any]) -> list[Any]:
        return [None if i in self.kept else value for i, value in enumerate(values)]

    def arrays_of(self, body: Any, inputs: Sequence[Any]) -> list[Array | None]:
        results = self.without_kept(self.evaluate(body, inputs))
        return parts.as_arrays(results, calls.open_jaxpr(body)[0].outvars)

    def first_carry(self, start: int, stop: int | None) -> list[Array | None]:
        carry = self.without_kept(self.operands[start:stop])
        return parts.as_arrays(carry, self.eqn.invars[start:stop])

    def with_kept(self, values: Sequence[Any]) -> list[Any]:
        return [self.operands[self.kept[i]] if i in self.kept else v for i, v in enumerate(values)]


def _has_product(jaxpr: Any) -> bool:
    return any(e.primitive.name in PRODUCTS for e in jaxpr.eqns) or any(
        map(_has_product, subjaxprs(jaxpr))
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _jitted(
    evaluate: Evaluate, body: Any, dropped: tuple[int, ...], inputs: list[Any]
) -> list[Any]:
    return [None if i in dropped else result for i, result in enumerate(evaluate(body, inputs))]


def _constrained(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    def constrain(value: Any, sharding: Any) -> Any:
        if (
            value is None
            or not isinstance(sharding, jax.NamedSharding)
            or sharding.mesh.explicit_axes
        ):
            return value
        if floats.is_float(value):
            return value.replace(source=lax.with_sharding_constraint(value.source, sharding))
        return (sharded.constrain if isinstance(value, View) else lax.with_sharding_constraint)(
            value, sharding
        )

    return list(map(constrain, values, shardings))


def _jit(call: Call) -> list[Any]:
    body, parameters = calls.body_of(call.eqn), call.eqn.params
    inputs = _constrained(call.operands, parameters["in_shardings"])
    if _has_product(body.jaxpr):
        results = _jitted(call.evaluate, body, tuple(call.kept), inputs)
    else:  # such as `take`. Outside `jit`, returning its view would copy all the codes.
        results = call.evaluate(body, inputs)
    return _constrained(results, parameters["out_shardings"])


def _inline(call: Call) -> list[Any]:
    return call.evaluate(calls.body_of(call.eqn), call.operands)


def _remat(call: Call) -> list[Any]:
    parameters = call.eqn.params
    results: list[Any] = jax.checkpoint(
        lambda *inputs: call.without_kept(call.evaluate(parameters["jaxpr"], inputs)),
        prevent_cse=bool(np.any(parameters["prevent_cse"])),
        policy=parameters["policy"] and AsFloatProducts(parameters["policy"]),
    )(*call.operands)
    return results


def _of_trained_weights(call: Call) -> list[Any]:
    """A function of nothing else is run as it stands, so that their gradients meet its rule."""
    results = calls.bind(call.eqn, parts.as_arrays(call.operands, call.eqn.invars))
    return [
        view.replace(source=view.source.holding(array, array), factor=None)
        if isinstance(view, View)
        else array
        for view, array in zip(_inline(call), results, strict=True)
    ]


def _custom_derivative(call: Call) -> list[Any]:
    """Its results are those of 8-bit products. Its own rule gets dequantised weights."""
    eqn, trains = call.eqn, any(map(floats.is_float, call.operands))
    if not calls.needs_its_rule(eqn, call.operands):
        return _of_trained_weights(call) if trains else _inline(call)
    operands = [
        a.replace(source=a.source.frozen()) if isinstance(a, View) and not trains else a
        for a in call.operands
    ]
    leaves, structure = jax.tree.flatten(operands)

    @jax.custom_jvp
    def function(*arrays: Array) -> list[Any]:
        return call.arrays_of(calls.body_of(eqn), jax.tree.unflatten(structure, arrays))

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def with_floats(moved: dict[int, Array]) -> list[Array]:
            arrays = jax.tree.unflatten(
                structure, [moved.get(*pair) for pair in enumerate(primals)]
            )
            return list(calls.bind(eqn, parts.as_arrays(arrays, eqn.invars)))

        return function(*primals), jax.jvp(
            with_floats, [{i: primals[i] for i in moving}], [moving]
        )[1]

    function.defjvp(jvp, symbolic_zeros=True)
    return function(*leaves)


def _to_scan(stack: Any) -> Any:
    """A custom call cannot fuse with the slice that `scan` takes, so codes are read in place."""
    if not isinstance(stack, View):
        return stack
    return stack.source if floats.is_float(stack) else None


def _layer(stack: Any, scanned: Any, index: Array) -> Any:
    if not isinstance(stack, View):
        return scanned
    return stack.pick(0, index).replace(source=scanned or stack.source)


def _scan(call: Call) -> list[Any]:
    start, carried = private.scan_counts(call.eqn)
    consts, stacks = call.operands[:start], call.operands[start + carried :]
    parameters = call.eqn.params

    def step(carry: list[Any], scanned: tuple[Array, list[Any]]) -> tuple[list[Any], list[Any]]:
        index, slices = scanned
        layers = [_layer(*each, index) for each in zip(stacks, slices, strict=True)]
        results = call.arrays_of(parameters["jaxpr"], consts + call.with_kept(carry) + layers)
        return results[:carried], results[carried:]

    indices = jnp.arange(parameters["length"], dtype="int32")
    scanned = indices, list(map(_to_scan, stacks))
    options = {name: parameters[name] for name in ("reverse", "unroll")}
    carry, stacked = lax.scan(step, call.first_carry(start, start + carried), scanned, **options)
    return carry + stacked


def _while(call: Call) -> list[Any]:
    body, start = calls.while_operands(call.eqn)
    operands, parameters = call.operands, call.eqn.params
    return lax.while_loop(
        lambda carry: call.evaluate(
            parameters["cond_jaxpr"], operands[:body] + call.with_kept(carry)
        )[0],
        lambda carry: call.arrays_of(
            parameters["body_jaxpr"], operands[body:start] + call.with_kept(carry)
        ),
        call.first_carry(start, None),
    )


def _cond(call: Call) -> list[Any]:
    index, *inputs = call.operands
    branches = [
        functools.partial(call.arrays_of, own, inputs) for own in call.eqn.params["branches"]
    ]
    results: list[Any] = lax.switch(index, branches)
    return results


def _shard_map(call: Call) -> list[Any]:
    parameters, manual = call.eqn.params, private.manual_axes(call.eqn)
    crossings, arrays, specs = dict[int, Any](), [], []
    for i, (operand, spec) in enumerate(zip(call.operands, parameters["in_specs"], strict=True)):
        if isinstance(operand, View):
            try:
                cross = floats.Crossing if floats.is_float(operand) else sharded.Crossing
                crossings[i] = crossing = cross(operand, spec, parameters["mesh"])
            except Untrackable:
                operand = parts.dequantized(operand, call.eqn.invars[i].aval)
            else:
                own = jax.tree.leaves(crossing.view), crossing.specs
                operand, spec = (
                    list(map(sharded.reshard_for, *own, itertools.repeat(manual))),
                    own[1],
                )
        arrays.append(operand)
        specs.append(spec)

    def function(*shards: Any) -> list[Any]:
        inputs = [
            crossings[i].arrive(own) if i in crossings else own for i, own in enumerate(shards)
        ]
        return call.arrays_of(parameters["jaxpr"], inputs)

    results: list[Any] = jax.shard_map(
        function,
        mesh=parameters["mesh"],
        in_specs=tuple(specs),
        out_specs=call.without_kept(parameters["out_specs"]),
        axis_names=manual,
        check_vma=parameters["check_vma"],
    )(*arrays)
    return results


RULES: dict[str, Callable[[Call], list[Any]]] = {
    calls.JIT: _jit,
    calls.REMAT: _remat,
    "closed_call": _inline,
    **dict.fromkeys(calls.CUSTOM_DERIVATIVES, _custom_derivative),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}


def run(eqn: Any, operands: list[Any], evaluate: Evaluate) -> list[Any]:
    call = Call(eqn, operands, evaluate)
    return call.with_kept(RULES[eqn.primitive.name](call))
