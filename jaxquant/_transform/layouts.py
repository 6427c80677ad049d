"""How a weight's codes and scales are laid out, and which views of them can be multiplied."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxquant._api.weights import SCHEMES
from jaxquant._basics.groups import BLOCK, WEIGHT_BLOCK
from jaxquant._basics.types import Shape, ceil_div
from jaxquant._transform.products import Product, Role
from jaxquant._transform.views import Digit, View

Axes = tuple[tuple[int, ...], ...]  # for each axis of a float weight, the axes of its codes


def _block_counts(sizes: Shape) -> Shape:
    """Spreads the blocks along N, or along K, over its axes. The inner ones lie within a block."""
    for axis in reversed(range(len(sizes))):
        run = math.prod(sizes[axis:])
        if run % BLOCK == 0 or run == math.prod(sizes):
            return *sizes[:axis], ceil_div(run, BLOCK), *(1 for _ in sizes[axis + 1 :])
    return ()


class Layout(NamedTuple):
    """Codes are `[*stack, *outputs, *inputs]`. N and K stay apart, so each axis can be sharded."""

    scheme: str
    sizes: Shape
    outputs: int
    inputs: int

    @property
    def stack(self) -> int:
        return len(self.sizes) - self.outputs - self.inputs

    @property
    def output_axes(self) -> range:
        return range(self.stack, self.stack + self.outputs)

    @property
    def input_axes(self) -> range:
        return range(self.stack + self.outputs, len(self.sizes))

    @property
    def has_blocks(self) -> bool:
        return SCHEMES[self.scheme][1] == WEIGHT_BLOCK

    def parts(self) -> tuple[Shape, Shape, Shape]:
        """The sizes of the stack, of the outputs and of the inputs."""
        first, second = self.stack, self.stack + self.outputs
        return self.sizes[:first], self.sizes[first:second], self.sizes[second:]

    @property
    def matrix_shape(self) -> Shape:
        stack, outputs, inputs = self.parts()
        return *stack, math.prod(outputs), math.prod(inputs)

    @property
    def scale_shape(self) -> Shape:
        """It has the rank of the codes, so that it is cut and sharded along the same axes."""
        stack, outputs, inputs = self.parts()
        if self.has_blocks:
            return stack + _block_counts(outputs) + _block_counts(inputs)
        return stack + outputs + (1,) * self.inputs

    def run(self, axis: int) -> int:
        """How many of N, or of K, one index of this axis stands for."""
        stop = (self.output_axes if axis in self.output_axes else self.input_axes).stop
        return math.prod(self.sizes[axis + 1 : stop])

    def keeps_blocks(self, digit: Digit) -> bool:
        """Whether the digit's window holds only whole blocks."""
        if not self.has_blocks or digit.is_whole or digit.axis < self.stack:
            return True
        step = digit.stride * self.run(digit.axis)
        length = self.matrix_shape[-2 if digit.axis in self.output_axes else -1]
        edges = [digit.start, digit.start + digit.size, digit.extent, *([1] * digit.moves)]
        return all(edge * step % BLOCK == 0 or edge * step == length for edge in edges)

    def can_shard(self, axis: int, count: int) -> bool:
        """Whether the shards of an axis hold only whole blocks."""
        size = self.sizes[axis]
        return self.keeps_blocks(Digit(axis, 1, size, size // count))

    def cuts_blocks(self, view: View) -> bool:
        return self.has_blocks and not all(map(self.keeps_blocks, view.digits))

    def suits(self, view: View, product: Product) -> bool:
        """Whether the product contracts what the scales were made for, and no more."""
        for digit, role in product.roles(view).items():
            is_stacked, is_input = digit.axis < self.stack, digit.axis in self.input_axes
            fits = is_stacked if role == Role.BATCH else is_input == (role == Role.INPUT)
            if digit.size > 1 and not fits:
                return False
        if not product.is_ragged:
            return True
        # Its experts are all the matrices that it takes, in the order in which they lie.
        experts = [digit for digit in view.axes[product.w_batch[0]] if digit.size > 1]
        return experts == [d for d in view.digits if d.axis < self.stack and d.size > 1]


def _factors(size: int, roles: Sequence[tuple[Digit, Role]]) -> list[tuple[int, Role]] | None:
    """Splits one axis of a weight into parts that have one role each, outermost first."""
    if size == 1:
        return [(1, min(role for _, role in roles))]
    edges = sorted({size, *(digit.stride for digit, _ in roles)}, reverse=True)
    factors: list[tuple[int, Role]] = []
    for outer, inner in itertools.pairwise(edges):
        found = {role for d, role in roles if d.stride <= inner < d.stride * d.extent}
        if outer % inner or (Role.INPUT in found and len(found) > 1):
            return None
        extent, role = outer // inner, min(found)
        if factors and factors[-1][1] == role:
            extent *= factors.pop()[0]
        factors.append((extent, role))
    return factors


def choose_layout(
    scheme: str, shape: Shape, products: Iterable[tuple[View, Product]]
) -> tuple[Layout, Axes] | None:
    """A layout that serves all these products of a float weight, if there is one."""
    roles = {
        (Digit(digit.axis, digit.stride, digit.extent, digit.extent), role)
        for view, product in products
        for digit, role in product.roles(view).items()
    }
    factors = []
    for axis, size in enumerate(shape):
        if (own := _factors(size, [pair for pair in roles if pair[0].axis == axis])) is None:
            return None
        factors += [(role, axis, place, extent) for place, (extent, role) in enumerate(own)]
    stored = sorted(factors)
    counts = (sum(role == own for own, *_ in stored) for role in (Role.OUTPUT, Role.INPUT))
    axes = tuple(
        tuple(stored.index(factor) for factor in factors if factor[1] == axis)
        for axis in range(len(shape))
    )
    return Layout(scheme, tuple(extent for *_, extent in stored), *counts), axes
