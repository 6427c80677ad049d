"""Ways to damage one argument. Some leave it valid, with another meaning."""

import fractions

import numpy as np

from support.oracle import FP8, quiet

NUMBERS = (0, 1, -1, 3, 2**31, -(10**400), 10**400, 0.5, 1e300, np.nan, np.inf, True, 1j)
NUMBERS += (fractions.Fraction(10**400), np.float32(2), np.int64(1))
NAMES = ("", "no", "int8", "fp8", "float64", "float16", "fp8-block", b"\1\1", float, np.floating)
CONTAINERS = ([], (1,), (1, 1), [2, -1], (0, 1), (1, 2, 3), (1.0, 1.0), (None, 1), {-1, 1}, {1: 2})
CONTAINERS += ((((0,), (0,)), ((), ())), (((0.0,), (9,)), ((), ())), ((0, 0), (0, 0)))
# SiLU is exact for a float32 gate of 32.
ARRAYS = (*(np.full(shape, 32, np.float32) for shape in (2, 0, ())), np.ones(2, np.int32))
JUNK = (*NUMBERS, *NAMES, *CONTAINERS, *ARRAYS, None, None, None, object())
DTYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float64", FP8)


@quiet
def other_dtype(dice, array, dtypes=DTYPES):
    small = np.nan_to_num(array.astype(np.float64)).clip(0, 3).round()
    return np.asarray(small, dice.pick(*dtypes))


def other_shape(dice, array):
    shape = list(array.shape or (1,))
    axis = dice.between(0, len(shape) - 1)
    size = shape[axis]
    shape[axis] = dice.pick(0, 1, size // 2, max(size - 1, 0), size + 1, 2 * size)
    shape = dice.pick(
        *[shape] * 4,
        (),
        array.shape[::-1],
        array.shape[1:],
        (array.size,),
        (1, *array.shape),
        (2, *array.shape),
        (*array.shape, 1),
    )
    # Each row comes from one row, so that its squares still add up exactly.
    source = np.atleast_1d(array) if array.size else np.ones(1, array.dtype)
    rows = source.reshape(-1, source.shape[-1])
    picked = rows[np.arange(int(np.prod(shape[:-1]))) % len(rows)]
    return picked[:, np.arange(shape[-1] if shape else 1) % rows.shape[1]].reshape(shape)


def spoil(dice, call, *, arrays_only=False):
    """Returns the damaged call, and the names that lead to the argument."""
    leaves = call.leaves()
    arrays = [path for path, value in leaves.items() if isinstance(value, np.ndarray)]
    if arrays_only or dice.chance(0.5):
        path = dice.pick(*arrays)
        value = dice.pick(other_shape, other_shape, other_dtype)(dice, leaves[path])
    else:
        path = dice.pick(*leaves)
        path, value = path[: dice.pick(None, None, None, 1)], dice.pick(*JUNK)
    return call.replace({path: value}), path
