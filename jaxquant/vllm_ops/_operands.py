"""Reads the forms in which vLLM passes scales, zero points, biases and outputs."""

import math
from typing import Any

from jaxquant._api.frameworks import framework_of
from jaxquant._api.quantized import Quantized
from jaxquant._basics.arguments import as_int32, is_number, unless_number
from jaxquant._basics.groups import ACTIVATION_BLOCK, BLOCK, PER_ROW, PER_TENSOR, Group
from jaxquant._basics.types import FLOATS, Array, Shape, ceil_div, check_dtype
from jaxquant._jax.adapter import JAX


def shape_of(name: str, value: Any, dtypes: tuple[str, ...]) -> Shape:
    if is_number(value):
        return ()
    framework_of(name, value)
    check_dtype(name, value.dtype, dtypes)
    return tuple(value.shape)


def is_vector(shape: Shape, size: int) -> bool:
    return shape in ((size,), (size, 1), (1, size))


def _per_token(
    name: str, value: Any, dtypes: tuple[str, ...], a: Array, *, blocks: bool
) -> tuple[Any, Group]:
    """Reshapes a scale or zero point of `a` to suit its leading axes."""
    shape = shape_of(name, value, dtypes)
    *leading, k = a.shape
    m, count = math.prod(leading), ceil_div(k, BLOCK)
    if math.prod(shape) == 1:
        return value, PER_TENSOR
    if shape in ((m,), (m, 1), (*leading, 1)):
        return value.reshape(*leading, 1), PER_ROW
    if blocks and shape in ((m, count), (*leading, count)):
        return value.reshape(*leading, count), ACTIVATION_BLOCK
    with_blocks = f", or {(m, count)} with block scales" if blocks else ""
    raise ValueError(f"{name} must have one element or shape {(m, 1)}{with_blocks}, got {shape}")


def as_activations(
    names: tuple[str, str, str], a: Array, scale: Any, zero_point: Any, *, blocks: bool
) -> Quantized:
    """`names` are the caller's for the three arrays."""
    name, scale_name, zero_point_name = names
    others = {scale_name: unless_number(scale), zero_point_name: unless_number(zero_point)}
    framework_of(name, a, **others)
    scale, group = _per_token(scale_name, scale, FLOATS, a, blocks=blocks)
    if is_number(zero_point):
        zero_point = as_int32(zero_point_name, zero_point)
    elif zero_point is not None:
        zero_point, own_group = _per_token(zero_point_name, zero_point, ("int32",), a, blocks=False)
        group = own_group if group == PER_TENSOR else group
    return Quantized(a, scale, zero_point=zero_point, group=group)


def as_bias(bias: Array | None, n: int) -> Array | None:
    return bias.reshape(n) if bias is not None and getattr(bias, "shape", ()) == (1, n) else bias


def check_output(name: str, array: Array, output: Array, output_name: str = "output") -> None:
    if framework_of(name, array, **{output_name: output}) is JAX:
        raise TypeError(f"{output_name} is for torch only: with JAX, pass None and use the result")
