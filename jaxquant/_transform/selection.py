"""Decides which leaves are weights, and says why the others are not."""

import collections
from collections.abc import Iterable

from jaxquant._basics.types import FLOATS
from jaxquant._ops.matmul import MAX_INT8_DEPTH
from jaxquant._transform.layouts import Axes, Layout, choose_layout
from jaxquant._transform.program import Program
from jaxquant._transform.uses import Use
from jaxquant._transform.views import View

_NARROWEST = 32  # below this, N or K is an adapter's rank
_MOST_EXPERTS = 1024

NOT_REACHED = "the example never reaches it"
_OTHER_AXES = "its products contract different axes"
_CUTS_BLOCKS = "its parts would cut through a 128 x 128 block"


def objection(use: Use, layout: Layout) -> str | None:
    """Why codes in this layout cannot serve a use of them."""
    if use.other:
        return f"it goes to {use.other}"
    if use.product and not layout.suits(use.view, use.product):
        return _OTHER_AXES
    return _CUTS_BLOCKS if layout.cuts_blocks(use.view) else None


def _looks_up_rows(use: Use, layout: Layout) -> bool:
    """As an embedding does. One row alone is a view, of which a traced offset picks the row."""
    picks = any(digit.moves and digit.axis >= layout.stack for digit in use.view.digits)
    return bool(use.other) and (use.other == "gather" or picks)


def _reason_in_uses(uses: list[Use], trains: bool) -> str | None:
    others = " and ".join(dict.fromkeys(use.other for use in uses if use.other))
    if not any(use.product for use in uses):
        return f"it is not a product's weight: it goes to {others}" if others else NOT_REACHED
    if others and not trains:
        return f"it is also used in another way, by {others}"
    return None


def _reason_in_shape(layout: Layout, is_ranked: bool) -> str | None:
    n, k = layout.matrix_shape[-2:]
    if is_ranked and n <= _MOST_EXPERTS:
        return "it is a router: its product leads to a top-k"
    if min(n, k) < _NARROWEST:
        return f"it is as narrow as an adapter, with N = {n} and K = {k}"
    if layout.scheme == "int8" and k > MAX_INT8_DEPTH:
        return f"int8 products take K up to {MAX_INT8_DEPTH}, and it has {k}"
    return None


def _low_rank_factors(uses: Iterable[Use], layouts: dict[int, Layout]) -> set[int]:
    """Both factors of each `(x @ A) @ B` whose inner width is less than either outer one."""
    factors = set()
    for use in uses:
        first, second = use.after.bit_length() - 1, use.view.source
        if first in layouts and second in layouts:
            (rank, k), (n, depth) = (layouts[i].matrix_shape[-2:] for i in (first, second))
            if rank == depth < min(k, n):
                factors |= {first, second}
    return factors


def select_weights(
    program: Program, scheme: str, leaves: Iterable[int], trains: bool = False
) -> tuple[dict[int, tuple[Layout, Axes]], dict[int, str]]:
    """The layout of each of these inputs that is a weight, and the reason for each other matrix.

    In training the floats are at hand, so a weight may have other uses.
    """
    avals, leaves = program.jaxpr.in_avals, list(leaves)
    views = {
        leaf: View.of(leaf, aval.shape, ([axis] for axis in range(aval.ndim)))
        for leaf in leaves
        if (aval := avals[leaf]).dtype.name in FLOATS and aval.size > 1
    }
    left = {
        leaf: f"it is {aval.dtype.name}{list(aval.shape)}"
        for leaf in leaves
        if leaf not in views and (aval := avals[leaf]).ndim > 1
    }
    walker, _ = program.walk(views)
    uses = collections.defaultdict(list)
    for use in walker.uses:
        uses[use.view.source].append(use)

    chosen, layouts = {}, {}
    for leaf in views:
        products = [(use.view, use.product) for use in uses[leaf] if use.product]
        found = choose_layout(scheme, avals[leaf].shape, products) if products else None
        reason = _reason_in_uses(uses[leaf], trains)
        if found:
            layouts[leaf] = found[0]
            reason = reason or _reason_in_shape(found[0], bool(walker.ranked >> leaf & 1))
        if found and not reason:
            chosen[leaf] = found
        elif products or avals[leaf].ndim > 1:
            left[leaf] = reason or _OTHER_AXES
    for leaf in _low_rank_factors(walker.uses, layouts) & chosen.keys():
        left[leaf] = "it is an adapter: a factor of a low-rank pair"

    # Read again, on the codes, as `quantize_fn` will read it.
    coded = {leaf: View.of(leaf, own.sizes, axes) for leaf, (own, axes) in chosen.items()}
    for use in program.walk(coded)[0].uses:
        layout = layouts[use.view.source]
        if trains and use.other:
            reason = "it is a tied embedding" if _looks_up_rows(use, layout) else None
        else:
            reason = objection(use, layout)
        if reason:
            left.setdefault(use.view.source, reason)
    return {leaf: found for leaf, found in chosen.items() if leaf not in left}, left
