"""Brings the scales and zero points that callers pass into the one form that is stored."""

import math
from typing import Any

from jaxquant._api.frameworks import framework_of
from jaxquant._basics import groups
from jaxquant._basics.arguments import as_int32, in_float32_range, is_number, unless_number
from jaxquant._basics.groups import Group
from jaxquant._basics.types import FLOATS, INT8, Array, Shape, check_dtype
from jaxquant._ops.framework import Framework


def _fit(framework: Framework, name: str, array: Array, shape: Shape, group: Group) -> Array:
    counts = groups.group_counts(shape, group)
    shared_shape = (1,) * len(shape[:-2]) + counts
    own = tuple(array.shape)
    if own == shared_shape:
        return array
    if math.prod(own) == 1 and (len(own) != len(shape) or own[-2:] != counts):
        return framework.broadcast_to(array.reshape(()), shared_shape)
    if len(own) == 1 and 1 in counts and own[0] == math.prod(counts):
        return array.reshape(shared_shape)
    groups.check_scale_shape(name, own, shape, group)
    return array


def _as_zero_point(
    framework: Framework, name: str, zero_point: Any, scale: Array, shape: Shape, group: Group
) -> Array:
    if is_number(zero_point):
        return framework.full(scale.shape, as_int32(name, zero_point), "int32", scale)
    check_dtype(name, zero_point.dtype, ["int32"])
    return _fit(framework, name, framework.asarray(zero_point), shape, group)


def as_scales(
    name: str,
    like: Array,
    shape: Shape,
    dtype: str,
    scale: Any,
    zero_point: Any,
    group: Group | None,
    zero_point_name: str = "zero_point",
) -> tuple[Array, Array | None, Group]:
    """The scale, zero point and group of codes with this shape and dtype, on `like`'s device."""
    if scale is None:
        raise TypeError("scale must be an array or a number, got None")
    framework = framework_of(
        name, like, scale=unless_number(scale), zero_point=unless_number(zero_point)
    )
    if is_number(scale):
        scale = framework.full((), in_float32_range(scale), "float32", like)
    check_dtype("scale", scale.dtype, FLOATS)
    group = groups.stored_group(shape, group or groups.infer_group(tuple(scale.shape), shape))
    scale = _fit(framework, "scale", framework.astype(scale, "float32"), shape, group)
    if zero_point is None:
        return scale, None, group

    if dtype != INT8:
        raise ValueError(f"zero_point is for int8 only, but the codes are {dtype}")
    zero_point = _as_zero_point(framework, zero_point_name, zero_point, scale, shape, group)
    if zero_point.shape != scale.shape:  # one of them is shared over a leading axis
        both = tuple(b if a == 1 else a for a, b in zip(scale.shape, zero_point.shape, strict=True))
        scale, zero_point = (framework.broadcast_to(array, both) for array in (scale, zero_point))
    return scale, zero_point, group


def for_kernels(framework: Framework, scale: Array | None, shape: Shape, group: Group) -> Array:
    """Kernels share a scale only between consecutive matrices, in groups of whole columns."""
    if scale is None:
        return None
    own, leading = tuple(scale.shape[:-2]), shape[:-2]
    separate = max([0] + [axis + 1 for axis, size in enumerate(own) if size != 1])
    if own == leading or (group[0] == -1 and own[:separate] == leading[:separate]):
        return scale
    return framework.broadcast_to(scale, leading + tuple(scale.shape[-2:]))
