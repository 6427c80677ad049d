"""Groups: the tiles of an array's last two axes that share one scale."""

import operator
from typing import Any, TypeAlias

from jaxquant._basics.types import Shape, ceil_div

Group: TypeAlias = tuple[int, int]

PER_TENSOR: Group = (-1, -1)
PER_ROW: Group = (1, -1)
PER_COLUMN: Group = (-1, 1)

BLOCK = 128
ACTIVATION_BLOCK: Group = (1, BLOCK)
WEIGHT_BLOCK: Group = (BLOCK, BLOCK)

# Kernels count rows and columns in 32 bits, with room to round up to a tile.
MAX_EXTENT = 2**31 - 2**20


def as_group(group: Any, name: str = "group") -> Group:
    try:
        rows, columns = (operator.index(side) for side in group)
    except (TypeError, ValueError):
        rows = columns = 0
    in_range = all(side == -1 or 0 < side <= MAX_EXTENT for side in (rows, columns))
    if not in_range or isinstance(group, (set, frozenset, dict, bytes)):
        raise ValueError(
            f"{name} must be (rows, columns), each -1 for the whole axis or an integer from 1 to "
            f"{MAX_EXTENT}, got {group!r}"
        )
    return rows, columns


def stored_group(shape: Shape, group: Group) -> Group:
    """A rank-1 array is one row, so that a batch of them keeps one set of scales for each."""
    return (1, group[1]) if len(shape) == 1 else group


def group_counts(shape: Shape, group: Group) -> Shape:
    """The number of groups along the last two axes, or along the only one."""
    sides = zip(shape[-2:], group[-len(shape) :], strict=True)
    return tuple(1 if tile == -1 else ceil_div(size, tile) for size, tile in sides)


def tiles_alike(shape: Shape, first: Group, second: Group) -> bool:
    if first == second:
        return True
    counts = group_counts(shape, first)
    return counts == group_counts(shape, second) and all(
        count in (0, 1) or a == b
        for count, a, b in zip(counts[::-1], first[::-1], second[::-1], strict=False)
    )


def dynamic_scale_shape(shape: Shape, group: Group, stack_axes: int = 0) -> Shape:
    """A group of whole columns also spans the leading axes, apart from the first `stack_axes`."""
    leading = shape[:-2]
    if group[0] == -1:
        leading = leading[:stack_axes] + (1,) * len(leading[stack_axes:])
    return leading + group_counts(shape, group)


def check_scale_shape(name: str, scale_shape: Shape, shape: Shape, group: Group) -> None:
    counts = group_counts(shape, group)
    if (
        len(scale_shape) != len(shape)
        or scale_shape[-2:] != counts
        or any(own not in (1, size) for own, size in zip(scale_shape[:-2], shape, strict=False))
    ):
        shared = " (or 1 on a leading axis)" if len(shape) > 2 else ""
        raise ValueError(
            f"{name} has shape {scale_shape}, but values of shape {shape} in groups of {group} "
            f"need {shape[:-2] + counts}{shared}"
        )


def infer_group(scale_shape: Shape, shape: Shape) -> Group:
    """The group of a scale that came without one, where only one is possible."""
    if all(size == 1 for size in scale_shape):
        return PER_TENSOR
    if len(scale_shape) != len(shape):
        raise ValueError(
            f"scale has shape {scale_shape} for values of shape {shape}: give it the same rank, "
            "or pass a 1-D scale together with group"
        )
    if any(own not in (1, size) for own, size in zip(scale_shape[-2:], shape[-2:], strict=True)):
        raise ValueError(
            f"scale has shape {scale_shape} for values of shape {shape}, which does not say how "
            "large a tile is: pass group=(rows, columns)"
        )
    one_for_each_row = len(shape) == 1 or scale_shape[-2] == shape[-2]
    return 1 if one_for_each_row else -1, -1 if scale_shape[-1] == 1 else 1
