"""Reads the scales and zero points that are stored beside an 8-bit weight."""

import math

import numpy as np

from jaxquant._basics.groups import PER_ROW, PER_TENSOR, Group, group_counts
from jaxquant._basics.types import FLOATS, Array, Shape
from jaxquant.checkpoint._rules import Scheme
from jaxquant.checkpoint._shards import E8M0, Entry
from jaxquant.checkpoint._source import CONFIG


def _check_shape(entry: Entry, shape: Shape) -> None:
    """One scale, or one for each row, is stored with various axes of length 1."""
    unpadded = [shape[:end] for end in range(len(shape) + 1) if set(shape[end:]) <= {1}]
    if entry.shape not in unpadded:
        raise entry.error(f"has shape {list(entry.shape)}, but {CONFIG} implies {list(shape)}")


def _read_scale(entry: Entry, shape: Shape) -> Array:
    if entry.dtype not in (*FLOATS, E8M0):
        raise entry.error(f"is {entry.dtype}, but a scale must be a float")
    _check_shape(entry, shape)
    scale = entry.read().astype(np.float32).reshape(shape)
    if not np.isfinite(scale).all():
        raise entry.error("holds a NaN or an infinity")
    return scale


def read_weight_scale(
    entry: Entry, shape: Shape, scheme: Scheme, *, transposed: bool
) -> tuple[Array, Group]:
    """For a weight `[*E, N, K]` of this shape. `transposed` says that it is stored `[E, K, N]`."""
    if scheme.power_of_two and entry.dtype == "uint8":  # from before safetensors had the dtype
        entry = entry._replace(dtype=E8M0)
    stack, size = shape[:-2], math.prod(entry.shape)
    group = scheme.weight_group
    if group in (None, PER_TENSOR):
        if size == 1:
            one = _read_scale(entry, (1,) * len(shape))
            return np.tile(one, (*stack, 1, 1)), PER_TENSOR
        if stack and size == 2 * stack[0] and "gate_up" in entry.name and shape[1] % 2 == 0:
            halves = _read_scale(entry, (*stack, 2, 1))  # the gate's and the up's
            return halves.repeat(shape[1] // 2, axis=1), PER_ROW
        group = group or (PER_TENSOR if size == math.prod(stack) else PER_ROW)
    rows, columns = group_counts(shape, group)
    # fbgemm leaves the row scales of `down_proj` as they were before it was transposed.
    if transposed and len(entry.shape) == 3 and not (group == PER_ROW and entry.shape[2] == 1):
        return _read_scale(entry, (*stack, columns, rows)).swapaxes(1, 2).copy(), group
    return _read_scale(entry, (*stack, rows, columns)), group


def read_input_scale(entry: Entry) -> Array:
    scale = _read_scale(entry, (1, 1)).reshape(())
    if scale <= 0:
        raise entry.error(f"is {float(scale):g}, but must be positive")
    return scale


def read_input_zero_point(entry: Entry) -> Array:
    if entry.dtype not in ("int8", "int16", "int32"):
        raise entry.error(f"is {entry.dtype}, but must be int8, int16 or int32")
    _check_shape(entry, (1, 1))
    return entry.read().astype(np.int32).reshape(())
