"""Quantisation and its inverse."""

import math
from typing import Any, NamedTuple, TypedDict

from jaxquant._api.frameworks import framework_of
from jaxquant._api.quantized import Quantized, check_quantized
from jaxquant._api.scales import as_scales, for_kernels
from jaxquant._basics.arguments import as_flag, in_float32_range, is_number, unless_number
from jaxquant._basics.groups import PER_ROW, Group, as_group, stored_group
from jaxquant._basics.types import CODES, FLOATS, FP8, INT8, Array, DTypeLike, check_dtype
from jaxquant._ops.framework import Framework
from jaxquant._ops.operation import spec_of
from jaxquant._ops.quantize import (
    DEQUANTIZE,
    QUANTIZE,
    DequantizeOptions,
    QuantizeOptions,
    choose_rule,
    codes_shape,
)

_SMALLEST_NORMAL = 2.0**-126


class QuantizeKeywords(TypedDict, total=False):
    """The keyword arguments of `quantize`."""

    group: Group | None
    scale: Array | float | None
    zero_point: Array | int | None
    symmetric: bool
    amax_limit: Array | float | None
    power_of_two: bool | None


def check_keywords(function: str, as_quantize: QuantizeKeywords) -> None:
    """Without this, Python's own error would name a private function."""
    if unknown := [name for name in as_quantize if name not in QuantizeKeywords.__annotations__]:
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")


class Producer(NamedTuple):
    """The operation that is fused in front of a quantiser, and its inputs. "plain" gives `x`."""

    x: Array
    name: str = "plain"
    second: Array | None = None
    weight: Array | None = None
    eps: float = 0.0
    transposed: bool = False


class Request(NamedTuple):
    """A checked call of the `quantize` operation."""

    framework: Framework
    options: QuantizeOptions
    inputs: dict[str, Array | None]
    scale: Array | None  # static ones, as the result holds them
    zero_point: Array | None

    @property
    def group(self) -> Group:
        return self.options.group_rows, self.options.group_columns

    def run(self) -> tuple[Quantized, Array | None]:
        """Returns the quantised array, and x + residual if the producer makes it."""
        values: Array
        values, scale, zero_point, total = self.framework.run(QUANTIZE, self.options, **self.inputs)
        if self.scale is not None:
            scale, zero_point = self.scale, self.zero_point
        group = stored_group(values.shape, self.group)
        return Quantized._unflatten((group,), (values, scale, zero_point)), total


def _check_options(
    dtype: str, scale: Any, zero_point: Any, symmetric: bool, amax_limit: Any
) -> None:
    if not symmetric and dtype != INT8:
        raise ValueError(f"symmetric=False is for int8 only, but dtype is {dtype}")
    if scale is None and zero_point is not None:
        raise ValueError("zero_point needs a scale; to have both computed, pass symmetric=False")
    if scale is not None and zero_point is None and not symmetric:
        raise ValueError("symmetric=False with a static scale needs a zero_point too")
    if amax_limit is not None and (scale is not None or not symmetric):
        raise ValueError(
            "amax_limit caps a dynamic symmetric scale: it cannot go with scale or symmetric=False"
        )


def check_amax_limit(name: str, limit: Any) -> None:
    if is_number(limit):
        if not limit > 0:
            raise ValueError(f"{name} must be positive, got {limit}")
    elif limit is not None:
        check_dtype(name, limit.dtype, FLOATS)
        if math.prod(limit.shape) != 1:
            raise ValueError(f"{name} must have one element, got shape {tuple(limit.shape)}")


def _split_amax_limit(
    framework: Framework, amax_limit: Any, x: Array
) -> tuple[float, Array | None]:
    """The option `amax_cap` and the operand `amax_limit`, of which one carries the limit."""
    check_amax_limit("amax_limit", amax_limit)
    if amax_limit is None:
        return math.inf, None
    if is_number(amax_limit):
        if (operand := framework.scalar_operand(amax_limit, _SMALLEST_NORMAL, x)) is not None:
            return math.inf, operand
        return max(in_float32_range(amax_limit), _SMALLEST_NORMAL), None
    return math.inf, framework.astype(amax_limit.reshape(()), "float32")


def prepare(
    producer: Producer,
    dtype: DTypeLike,
    group: Group | None = None,
    scale: Array | float | None = None,
    zero_point: Array | int | None = None,
    symmetric: bool = True,
    amax_limit: Array | float | None = None,
    power_of_two: bool | None = False,
    zero_point_name: str = "zero_point",
) -> Request:
    """Checks the arguments of any quantiser, and turns them into a call of the one operation."""
    x, name, second, weight, eps, transposed = producer
    framework = framework_of("x", x, amax_limit=unless_number(amax_limit))
    dtype = check_dtype("dtype", dtype, CODES)
    symmetric = as_flag("symmetric", symmetric, may_be_none=False)
    _check_options(dtype, scale, zero_point, symmetric, amax_limit)
    power_of_two = as_flag("power_of_two", power_of_two)
    if power_of_two and (dtype != FP8 or scale is not None):
        raise ValueError("power_of_two rounds a dynamic fp8 scale: it cannot go with scale or int8")
    group = None if group is None else as_group(group)
    amax_cap, amax_limit = _split_amax_limit(framework, amax_limit, x)
    inputs = {"x": x, "second": second, "weight": weight, "amax_limit": amax_limit}

    if scale is not None:
        second_spec = None if second is None else spec_of(second)
        shape = codes_shape(name, transposed, spec_of(x), second_spec)
        scale, zero_point, group = as_scales(
            "x", x, shape, dtype, scale, zero_point, group, zero_point_name
        )
        inputs["scale"] = for_kernels(framework, scale, shape, group)
        inputs["zero_point"] = for_kernels(framework, zero_point, shape, group)
    group = group or PER_ROW
    shifted = zero_point is not None or not symmetric
    rule = choose_rule(dtype, group, static=scale is not None, zero_point=shifted)
    options = QuantizeOptions(
        rule, *group, name, eps, amax_cap=amax_cap, transposed=transposed, power_of_two=power_of_two
    )
    return Request(framework, options, inputs, scale, zero_point)


def quantize(
    x: Array,
    dtype: DTypeLike,
    *,
    group: Group | None = None,
    scale: Array | float | None = None,
    zero_point: Array | int | None = None,
    symmetric: bool = True,
    amax_limit: Array | float | None = None,
    power_of_two: bool | None = False,
) -> Quantized:
    """Quantises a float array to int8 or fp8, by vLLM's rules.

    Args:
        x: float32, float16 or bfloat16, of any rank from 1.
        dtype: `"int8"` or `"fp8"`.
        group: the `(rows, columns)` that share a scale. A dynamic scale defaults to `PER_ROW`.
        scale: a static scale. Without it, each group's scale is computed from its values.
        zero_point: a static zero point, for int8 with `scale`.
        symmetric: `False` computes a zero point too.
        amax_limit: caps the largest magnitude that a dynamic symmetric scale is made from.
        power_of_two: rounds each dynamic fp8 scale up to a power of two (vLLM's `use_ue8m0`).
    """
    keywords = group, scale, zero_point, symmetric, amax_limit, power_of_two
    return prepare(Producer(x), dtype, *keywords).run()[0]


def dequantize(q: Quantized, dtype: DTypeLike = "float32") -> Array:
    """Returns `(values - zero_point) * scale`, computed in float32 and rounded to `dtype`."""
    framework = check_quantized("q", q)
    (out,) = framework.run(
        DEQUANTIZE,
        DequantizeOptions(check_dtype("dtype", dtype, FLOATS), *q.group),
        values=q.values,
        scale=for_kernels(framework, q.scale, q.shape, q.group),
        zero_point=for_kernels(framework, q.zero_point, q.shape, q.group),
    )
    return out
