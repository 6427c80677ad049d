"""Checks of the arguments that are plain Python values, and not arrays."""

import math
import numbers
from typing import Any

from jaxquant._basics.types import Array

_FLOAT32_MAX = 2.0**128 - 2.0**104


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def unless_number(value: Any) -> Array | None:
    return None if is_number(value) else value


def in_float32_range(value: Any) -> float:
    """What float32 would round an overflow to. Both frameworks object to doing so themselves."""
    try:
        magnitude = abs(float(value))
    except OverflowError:
        magnitude = math.inf
    if magnitude > _FLOAT32_MAX:
        rounded = math.inf if magnitude >= 2.0**128 - 2.0**103 else _FLOAT32_MAX
        return rounded if value > 0 else -rounded
    return float(value)


def as_flag(name: str, value: Any, *, may_be_none: bool = True) -> bool:
    """Plain truth would read the string "no" as `True`."""
    if value is None and may_be_none:
        return False
    if getattr(value, "shape", ()) not in ((), (1,)) or value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_count(name: str, value: Any, least: int, most: int) -> int:
    if not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        raise ValueError(f"{name} must be an integer from {least} to {most}, got {value!r}")
    return int(value)


def as_int32(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer or an int32 array, got {value!r}")
    if not -(2**31) <= int(value) < 2**31:
        raise ValueError(f"{name} must fit in an int32, got {value}")
    return int(value)


def as_eps(eps: Any) -> float:
    if not (is_number(eps) and 0 <= in_float32_range(eps) < math.inf):
        raise ValueError(f"eps must be a Python number from 0 to float32's largest, got {eps!r}")
    return in_float32_range(eps)
