"""The primitives that take a view to another view, and so are never run on a weight."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxquant._basics.types import FLOATS, Array
from jaxquant._transform.views import Untrackable, View, compute

Rule = Callable[..., list[View]]  # takes the equation and its operands


def _same(eqn: JaxprEqn, view: View) -> list[View]:
    return [view]


def _transpose(eqn: JaxprEqn, view: View) -> list[View]:
    return [view.transpose(eqn.params["permutation"])]


def _reshape(eqn: JaxprEqn, view: View) -> list[View]:
    if (order := eqn.params.get("dimensions")) is not None:
        view = view.transpose(order)
    return [view.reshape(_shape(eqn))]


def _squeeze(eqn: JaxprEqn, view: View) -> list[View]:
    return [view.squeeze(eqn.params["dimensions"])]


def _add_unit_axes(eqn: JaxprEqn, view: View) -> list[View]:
    if math.prod(_shape(eqn)) != math.prod(view.shape):
        raise Untrackable
    kept = dict(zip(eqn.params["broadcast_dimensions"], view.axes, strict=True))
    return [view.replace(axes=tuple(kept.get(axis, ()) for axis in range(len(_shape(eqn)))))]


def _shape(eqn: JaxprEqn) -> tuple[int, ...]:
    shape: tuple[int, ...] = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    return shape


def _slice(eqn: JaxprEqn, view: View) -> list[View]:
    steps = eqn.params["strides"] or itertools.repeat(1)
    windows = zip(eqn.params["start_indices"], _shape(eqn), steps, strict=False)
    for axis, (start, size, step) in enumerate(windows):
        if step > 1 and size > 1:  # one column of the axis, when that is laid out in rows of `step`
            shape = view.shape
            if shape[axis] % step:
                raise Untrackable
            view = view.reshape((*shape[:axis], shape[axis] // step, int(step), *shape[axis + 1 :]))
            view, start = view.pick(axis + 1, int(start % step)), start // step
        view = view.narrow(axis, int(start), size)
    return [view]


def _split(eqn: JaxprEqn, view: View) -> list[View]:
    sizes = [int(size) for size in eqn.params["sizes"]]
    parts = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return [view.narrow(eqn.params["axis"], start, size) for start, size in parts]


def _unstack(eqn: JaxprEqn, view: View) -> list[View]:
    return [view.pick(eqn.params["axis"], index) for index in range(len(eqn.outvars))]


def _clamped(start: Array, last: int) -> Array:
    return jnp.clip(jnp.asarray(start, "int32"), 0, last)


def _dynamic_slice(eqn: JaxprEqn, view: View, *starts: Any) -> list[View]:
    for axis, (start, size) in enumerate(zip(starts, _shape(eqn), strict=True)):
        last, atom = view.shape[axis] - size, eqn.invars[1 + axis]
        if isinstance(atom, Literal):
            view = view.narrow(axis, min(max(int(atom.val), 0), last), size)
        elif last:
            view = view.narrow(axis, compute(_clamped, start, last), size)
    return [view]


def _gather(eqn: JaxprEqn, view: View, indices: Any) -> list[View]:
    """Of one slice, as in `take(stack, i)`."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill = eqn.params["fill_value"]
    if math.prod(_shape(eqn)) != math.prod(sizes) or (fills and fill and not math.isnan(fill)):
        raise Untrackable
    for position, axis in enumerate(numbers.start_index_map):
        start, last = compute(lambda a, i: a.ravel()[i], indices, position), view.shape[axis]
        inside = compute(_clamped, start, last - sizes[axis])
        view = view.narrow(axis, inside, sizes[axis])
        if fills:  # a slice that is out of range holds NaN or zeros
            view = view.times(compute(_one_if_equal, start, inside, fill))
    return [view.reshape(_shape(eqn))]


def _one_if_equal(first: Array, second: Array, otherwise: float) -> Array:
    return jnp.where(first == second, jnp.float32(1), jnp.float32(otherwise))


def _scalar(eqn: JaxprEqn, position: int, operand: Any) -> Any:
    if math.prod(eqn.invars[position].aval.shape) != 1:  # type: ignore[attr-defined]
        raise Untrackable
    return compute(lambda value: jnp.asarray(value, "float32").reshape(()), operand)


def _mul(eqn: JaxprEqn, *operands: Any) -> list[View]:
    side = int(isinstance(operands[1], View))
    return [operands[side].times(_scalar(eqn, 1 - side, operands[1 - side]))]


def _div(eqn: JaxprEqn, view: View, divisor: Any) -> list[View]:
    return [view.times(compute(jnp.reciprocal, _scalar(eqn, 1, divisor)))]


def _neg(eqn: JaxprEqn, view: View) -> list[View]:
    return [view.times(-1.0)]


# The interpreter also carries these out, on the codes.
SHARDING_CONSTRAINTS = "sharding_constraint", "reshard"
# These keep every value, but for rounding.
IDENTITIES = (
    *("convert_element_type", "copy", "name", "pvary", "stop_gradient"),
    *SHARDING_CONSTRAINTS,
)


def _stop_gradient(eqn: JaxprEqn, view: View) -> list[View]:
    if view.factor is None:
        return [view]
    return [view.replace(factor=compute(lax.stop_gradient, view.factor))]


RULES: dict[str, Rule] = dict.fromkeys(IDENTITIES, _same) | {
    "broadcast_in_dim": _add_unit_axes,
    "div": _div,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "mul": _mul,
    "neg": _neg,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stop_gradient": _stop_gradient,
    "transpose": _transpose,
    "unstack": _unstack,
}


def follow(eqn: JaxprEqn, operands: Sequence[Any]) -> list[View] | None:
    """The results of an equation, if one operand is a view and so are they."""
    name = eqn.primitive.name
    sides = [side for side, operand in enumerate(operands) if isinstance(operand, View)]
    if name not in RULES or not (sides == [0] or (sides == [1] and name == "mul")):
        return None
    if eqn.outvars[0].aval.dtype.name not in FLOATS:  # type: ignore[attr-defined]
        return None
    try:
        views = RULES[name](eqn, *operands)
    except Untrackable:
        return None
    return views if views[0].shape == _shape(eqn) else None  # a product may broadcast
