"""Arrays, shapes and dtypes, as both frameworks share them. Inside, a dtype is its name."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a JAX or NumPy array, or a torch tensor
DTypeLike: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

INT8 = "int8"
FP8 = "float8_e4m3fn"
CODES = (INT8, FP8)
FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


def dtype_name(dtype: DTypeLike) -> str:
    if isinstance(dtype, str):
        return FP8 if dtype == "fp8" else dtype
    if isinstance(dtype, np.dtype):
        return dtype.name if dtype.isnative else str(dtype)
    if isinstance(dtype, type):
        try:
            return np.dtype(dtype).name
        except TypeError:  # an abstract type, such as np.floating
            return dtype.__name__
    return str(dtype).removeprefix("torch.")


def check_dtype(name: str, dtype: DTypeLike, allowed: Sequence[str]) -> str:
    """Returns the dtype's name, if it is one of those allowed for the argument `name`."""
    found = dtype_name(dtype)
    if found not in allowed:
        *others, last = allowed
        choices = f"{', '.join(others)} or {last}" if others else last
        raise TypeError(f"{name} must be {choices}, got {found}")
    return found


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor
