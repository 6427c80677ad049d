"""What a program has made of an array by reshaping, transposing and slicing it."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxquant._basics.types import Shape

UNKNOWN: Any = object()  # stands for an array while a program is only being read


class Untrackable(Exception):
    """The result of this operation is not a view."""


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    return UNKNOWN if any(each is UNKNOWN for each in operands) else function(*operands)


class Digit(NamedTuple):
    """One digit of an index into the array, such as the head in `head * head_dim + i`.

    Of its `extent` values, a view takes `size`, from `start`.
    """

    axis: int
    stride: int
    extent: int
    size: int
    start: int = 0
    moves: bool = False  # whether a traced offset is added to `start`
    over: tuple[Any, ...] = ()  # the mesh axes by which `shard_map` has divided `size`

    @property
    def key(self) -> tuple[int, int]:
        return self.axis, self.stride

    @property
    def is_whole(self) -> bool:
        return self.size == self.extent

    def window(self, start: int, size: int) -> "Digit":
        return self._replace(start=self.start + start, size=size)

    def split(self, inner: int) -> tuple["Digit", "Digit"]:
        if self.moves or self.start % inner or self.size % inner or self.extent % inner:
            raise Untrackable
        stride, extent, size = self.stride * inner, self.extent // inner, self.size // inner
        outer = Digit(self.axis, stride, extent, size, self.start // inner, over=self.over)
        return outer, Digit(self.axis, self.stride, inner, inner)


def size_of(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def _joined(digits: Iterable[Digit]) -> list[Digit]:
    """Undoes splits, so that a reshape may split elsewhere."""
    joined: list[Digit] = []
    for digit in digits:
        outer, count = joined[-1] if joined else None, digit.extent
        adjacent = outer is not None and outer.key == (digit.axis, digit.stride * count)
        if outer and adjacent and digit.is_whole and not (outer.moves or digit.over):
            extent, size, start = outer.extent * count, outer.size * count, outer.start * count
            joined[-1] = Digit(digit.axis, digit.stride, extent, size, start, over=outer.over)
        else:
            joined.append(digit)
    return joined


def _narrowed(digits: Sequence[Digit], start: int, size: int) -> tuple[Digit, ...]:
    if size == size_of(digits):
        return tuple(digits)
    outer, *inner = digits
    step = size_of(inner)
    first, rest = divmod(start, step)
    if rest + size <= step:
        return outer.window(first, 1), *_narrowed(inner, rest, size)
    if rest or size % step:
        raise Untrackable
    return outer.window(first, size // step), *inner


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """`factor` times some elements of `source`. Each axis is a list of digits, outermost first."""

    source: Any
    axes: tuple[tuple[Digit, ...], ...] = dataclasses.field(metadata={"static": True})
    # The digits of size 1 that have lost their axis, such as the layer in `stack[i]`.
    dropped: tuple[Digit, ...] = dataclasses.field(default=(), metadata={"static": True})
    offsets: dict[tuple[int, int], Any] = dataclasses.field(default_factory=dict)  # by digit's key
    factor: Any = None

    @classmethod
    def of(cls, source: Any, sizes: Shape, axes: Iterable[Iterable[int]]) -> "View":
        """All of an array of shape `sizes`. Each axis of the view is made of some of its axes."""
        return cls(
            source, tuple(tuple(Digit(a, 1, sizes[a], sizes[a]) for a in own) for own in axes)
        )

    def replace(self, **changes: Any) -> "View":
        return View(**vars(self) | changes)

    @property
    def shape(self) -> Shape:
        return tuple(map(size_of, self.axes))

    @property
    def digits(self) -> list[Digit]:
        """All of them, in the order of the source's memory."""
        digits = (digit for own in (*self.axes, self.dropped) for digit in own)
        return sorted(digits, key=lambda digit: (digit.axis, -digit.stride))

    def with_digits(self, changes: dict[Digit, Digit]) -> "View":
        *axes, dropped = (
            tuple(changes.get(d, d) for d in own) for own in (*self.axes, self.dropped)
        )
        return self.replace(axes=tuple(axes), dropped=dropped)

    def transpose(self, order: Iterable[int]) -> "View":
        return self.replace(axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Shape) -> "View":
        digits = [digit for own in self.axes for digit in own]
        rest = _joined(digit for digit in digits if digit.size != 1)
        axes = []
        for size in shape:
            own: list[Digit] = []
            while (missing := size // size_of(own)) > 1:
                if missing % rest[0].size:
                    if rest[0].size % missing:
                        raise Untrackable
                    rest[:1] = rest[0].split(rest[0].size // missing)
                own.append(rest.pop(0))
            axes.append(tuple(own))
        dropped = self.dropped + tuple(digit for digit in digits if digit.size == 1)
        return self.replace(axes=tuple(axes), dropped=dropped)

    def squeeze(self, axes: Sequence[int]) -> "View":
        kept = tuple(own for axis, own in enumerate(self.axes) if axis not in axes)
        return self.replace(axes=kept, dropped=sum((self.axes[a] for a in axes), self.dropped))

    def narrow(self, axis: int, start: Any, size: int) -> "View":
        """Takes `size` indices of an axis. `start` is in range, and may be traced."""
        digits, offsets = self.axes[axis], self.offsets
        if size == 0:
            raise Untrackable
        if size == size_of(digits):
            return self
        if isinstance(start, int):
            digits = _narrowed(digits, start, size)
            return self.replace(axes=(*self.axes[:axis], digits, *self.axes[axis + 1 :]))

        outer, *inner = moving = [digit for digit in digits if digit.size > 1]
        if inner and size > 1:
            raise Untrackable
        for digit in reversed(moving):
            own = start
            if digit is not outer:
                own = compute(jax.numpy.remainder, start, digit.size)
                start = compute(jax.numpy.floor_divide, start, digit.size)
            if digit.moves:
                own = compute(jax.numpy.add, offsets[digit.key], own)
            offsets = offsets | {digit.key: own}
        changes = {digit: digit._replace(size=size, moves=True) for digit in moving}
        return self.with_digits(changes).replace(offsets=offsets)

    def pick(self, axis: int, index: Any) -> "View":
        return self.narrow(axis, index, 1).squeeze([axis])

    def times(self, factor: Any) -> "View":
        """`factor` is a float32 scalar."""
        if self.factor is not None:
            factor = compute(jax.numpy.multiply, self.factor, factor)
        return self.replace(factor=factor)
