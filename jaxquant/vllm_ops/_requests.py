"""Reads the arguments of vLLM's quantisers, which see every input as a matrix of tokens."""

import math
from typing import Any

from jaxquant._api.frameworks import framework_of
from jaxquant._api.quantize import Producer, Request, check_amax_limit, prepare
from jaxquant._basics.arguments import is_number, unless_number
from jaxquant._basics.groups import Group, as_group
from jaxquant._basics.types import FLOATS, Array, Shape
from jaxquant._ops.operation import check_matrix, spec_of


def _as_tokens(input: Array, **others: Array | float | None) -> Array:
    framework_of("input", input, **{name: unless_number(x) for name, x in others.items()})
    check_matrix("input", spec_of(input), FLOATS)
    return input if input.ndim == 2 else input.reshape(math.prod(input.shape[:-1]), input.shape[-1])


def _even_tiles(scale_shape: Shape, shape: Shape) -> Group:
    if len(scale_shape) != 2 or any(
        size % count if count else size for size, count in zip(shape, scale_shape, strict=True)
    ):
        raise ValueError(
            f"scale has shape {scale_shape}: it must have one element, or two axes that divide "
            f"the input's {shape} evenly, or come with group_shape"
        )
    rows, columns = (
        -1 if count == 1 else size // count if size else 1
        for size, count in zip(shape, scale_shape, strict=True)
    )
    return rows, columns


def static_request(
    input: Array,
    dtype: str,
    scale: Any,
    *,
    azp: Any = None,
    group_shape: Any = None,
    producer: str = "plain",
) -> Request:
    tokens = _as_tokens(input, scale=scale, azp=azp)
    scale_shape = () if is_number(scale) else tuple(scale.shape)
    group = None
    if group_shape is not None:
        group = as_group(group_shape, "group_shape")
    elif math.prod(scale_shape) != 1:
        rows, columns = tokens.shape
        group = _even_tiles(
            scale_shape, (rows, columns // 2 if producer == "silu_mul" else columns)
        )
    fused = Producer(tokens, producer)
    return prepare(fused, dtype, scale=scale, zero_point=azp, group=group, zero_point_name="azp")


def dynamic_request(
    input: Array, dtype: str, group: Group, *, symmetric: bool = True, scale_ub: Any = None
) -> Request:
    tokens = _as_tokens(input, scale_ub=scale_ub)
    check_amax_limit("scale_ub", scale_ub)
    return prepare(Producer(tokens), dtype, group=group, symmetric=symmetric, amax_limit=scale_ub)
