"""Finds the codes of a view: in place if it can, and else by copying them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._api.quantized import Quantized
from jaxquant._basics.types import Array
from jaxquant._jax.flatten import spec_of
from jaxquant._transform import arrays
from jaxquant._transform.codes import Codes, Matrices
from jaxquant._transform.views import Digit, View


def refined(view: View) -> View:
    """The same view, of codes that have an axis for each digit."""
    digits = view.digits
    if len(digits) == len(view.source.layout.sizes):
        return view
    pieces = [
        tuple(d.extent for d in own) for _, own in itertools.groupby(digits, lambda d: d.axis)
    ]
    changes = {digit: digit._replace(axis=axis, stride=1) for axis, digit in enumerate(digits)}
    offsets = {changes[d].key: view.offsets[d.key] for d in digits if d.moves}
    return view.with_digits(changes).replace(source=view.source.split(pieces), offsets=offsets)


def start_of(view: View, digit: Digit) -> Any:
    if not digit.moves:
        return digit.start
    offset = view.offsets[digit.key]
    return offset + digit.start if digit.start else offset


def with_traced_layers(view: View) -> View:
    """Makes operands of the layers' numbers, so that one trace of a product serves them all."""
    codes: Codes = view.source
    layers = [
        digit
        for digit in view.digits
        if digit.size == 1 < digit.extent and digit.axis < codes.layout.stack
        if not digit.moves and codes.shards[digit.axis] == 1
    ]
    if not layers:
        return view
    offsets = view.offsets | {digit.key: np.int32(digit.start) for digit in layers}
    changes = {digit: digit._replace(start=0, moves=True) for digit in layers}
    return view.with_digits(changes).replace(offsets=offsets)


def copied(view: View, axes: Iterable[int]) -> View:
    """Of a refined view: copies out what it takes of these axes."""
    codes, digits, offsets, changes = view.source, view.digits, dict(view.offsets), {}
    for digit in (digits[axis] for axis in axes):
        if not digit.is_whole:
            codes = codes.cut(digit.axis, start_of(view, digit), digit.size)
            changes[digit] = Digit(digit.axis, 1, digit.size, digit.size, over=digit.over)
            offsets.pop(digit.key, None)
    return view.with_digits(changes).replace(source=codes, offsets=offsets)


def dequantized(view: View, aval: Any) -> Array:
    if not isinstance(view.source, Codes):  # a weight in training
        return view.source.value
    view = refined(view)
    view = copied(view, range(view.source.layout.stack))
    floats = view.source.dequantize()
    for digit in view.digits:
        if not digit.is_whole:
            floats = arrays.window(floats, digit.axis, start_of(view, digit), digit.size)
    floats = arrays.arrange(floats, range(floats.ndim), [d.axis for own in view.axes for d in own])
    return arrays.conform(floats if view.factor is None else floats * view.factor, aval)


def as_arrays(values: Sequence[Any], atoms: Sequence[Any]) -> list[Array]:
    """The values of these variables of a jaxpr, with the views dequantised."""
    pairs = zip(values, atoms, strict=True)
    return [dequantized(own, atom.aval) if isinstance(own, View) else own for own, atom in pairs]


class Selection(NamedTuple):
    """`weight` is `[*mapped, N, K]`, or a stack of those from which `layer` picks."""

    weight: Quantized
    layer: Array | int | None
    how: Matrices  # how N and K were flattened


def _equal_part(view: View) -> Digit | None:
    """The one digit of N or K that is not whole, if it takes one of several equal runs of rows."""
    codes: Codes = view.source
    layout = codes.layout
    partial = [digit for digit in view.digits[layout.stack :] if not digit.is_whole]
    if len(partial) != 1 or any(codes.shards[axis] > 1 for axis in layout.output_axes):
        return None
    (digit,) = partial
    is_outermost = digit.axis == next((a for a in layout.output_axes if layout.sizes[a] > 1), None)
    is_equal = digit.extent % digit.size == digit.start % digit.size == 0
    is_aligned = (digit.size == 1 or not digit.moves) and layout.can_shard(
        digit.axis, digit.extent // digit.size
    )
    return digit if is_outermost and is_equal and is_aligned else None


def select(view: View, mapped: list[int]) -> Selection:
    """The matrices of a refined view. `mapped` are the axes of the stack that it has several of."""
    codes: Codes = view.source
    layout, digits = codes.layout, view.digits
    layers = [d for d in digits[: layout.stack] if d.axis not in mapped and not d.is_whole]
    part = None if mapped else _equal_part(view)
    is_scattered = any(not d.is_whole and d not in layers and d != part for d in digits)
    is_interleaved = any(layer.axis > axis for layer in layers for axis in mapped)
    if is_scattered or is_interleaved or any(codes.shards[layer.axis] > 1 for layer in layers):
        codes, layers, part = copied(view, range(len(digits))).source, [], None

    weight, how = codes.matrices()
    steps = [(start_of(view, digit), digit.extent) for digit in layers]
    if part:
        start = start_of(view, part)
        steps.append((start // part.size if part.size > 1 else start, part.extent // part.size))
        sizes = tuple(digit.size for digit in digits[layout.stack :])
        part_layout = layout._replace(sizes=layout.sizes[: layout.stack] + sizes)
        how = Matrices(part_layout, how.n._replace(sizes=part_layout.parts()[1]), how.k)

    index: Any = steps[0][0] if steps else None
    for start, count in steps[1:]:
        index = index * count + start
    leading = (math.prod(count for _, count in steps),) if steps else ()

    def stacked(table: Array) -> Array:
        *_, n, k = table.shape
        shape = (*leading, *(table.shape[a] for a in mapped), n // steps[-1][1] if part else n, k)
        spec = spec_of(table)
        return arrays.reshape(
            table, shape, (*(() for _ in leading), *(spec[a] for a in (*mapped, -2, -1)))
        )

    return Selection(jax.tree.map(stacked, weight), index, how)
