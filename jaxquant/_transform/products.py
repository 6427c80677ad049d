"""Which axes of a weight a product contracts."""

import enum
from typing import Any, NamedTuple

from jaxquant._basics.types import FLOATS
from jaxquant._transform.views import Digit, View

PRODUCTS = "dot_general", "ragged_dot_general"


class Role(enum.IntEnum):
    """What a digit of a weight's index counts, in the order of the axes of its codes."""

    LAYER = 0  # matrices, of which a product takes one
    BATCH = 1  # matrices, of which a product takes all, such as experts
    OUTPUT = 2
    INPUT = 3


class Product(NamedTuple):
    """A product of a weight, `w`, and activations, `x`."""

    side: int  # 0 if the weight is the left operand
    w_contract: tuple[int, ...]
    x_contract: tuple[int, ...]
    w_batch: tuple[int, ...]  # in a ragged product, the axis of the experts
    x_batch: tuple[int, ...]
    is_ragged: bool

    def roles(self, view: View) -> dict[Digit, Role]:
        roles = dict.fromkeys(view.dropped, Role.LAYER)
        for axis, digits in enumerate(view.axes):
            role = Role.BATCH if axis in self.w_batch else Role.OUTPUT
            role = Role.INPUT if axis in self.w_contract else role
            for digit in digits:
                is_picked = digit.size == 1 and not (digit.is_whole or digit.over)
                roles[digit] = Role.LAYER if is_picked else role
        return roles


def as_product(eqn: Any, side: int) -> Product | None:
    """The equation as a product whose weight is this operand, if it has an 8-bit form."""
    if eqn.primitive.name not in PRODUCTS:
        return None
    x, out = eqn.invars[1 - side].aval, eqn.outvars[0].aval
    if out.dtype.name not in FLOATS or out.sharding.spec.unreduced:
        return None
    numbers, groups = eqn.params.get("dimension_numbers"), None
    if numbers is None:
        ragged = eqn.params["ragged_dot_dimension_numbers"]
        numbers, groups = ragged.dot_dimension_numbers, tuple(ragged.rhs_group_dimensions)
        is_plain = side == 1 and x.ndim == 2 and len(groups) == 1 and not numbers[1][0]
        if not is_plain or eqn.params["group_offset"] is not None:
            return None
    contract, batch = ([tuple(map(int, axes)) for axes in pair] for pair in numbers)
    own_batch = groups or batch[side]
    return Product(
        side, contract[side], contract[1 - side], own_batch, batch[1 - side], bool(groups)
    )
