"""The checks that experts' weights and their routing go through."""

import math
from typing import Any

import numpy as np

from jaxquant._api.operands import Weight, as_weight, is_8_bit
from jaxquant._api.packed import Packed
from jaxquant._basics.groups import MAX_EXTENT
from jaxquant._basics.types import INTEGERS, Array, check_dtype
from jaxquant._ops.framework import Framework
from jaxquant._ops.matmul import check_weight_and_bias
from jaxquant._ops.operation import NoOptions, Spec
from jaxquant._ops.weights import SUM_ROWS

_INT32_MAX = 2**31 - 1


def as_experts(name: str, w: Any, index: Any) -> Weight:
    """`w` must be `[E, N, K]`, or `[L, E, N, K]` with `index`."""
    if not is_8_bit(w):
        found = "a packed float weight" if isinstance(w, Packed) else type(w).__name__
        raise TypeError(
            f"{name} must be a Quantized, or a Packed one, got {found}: make it with "
            "quantize_weight(..., batch_axes=...), or pass a scheme to have that done at each call"
        )
    weight = as_weight(name, w)
    shape = weight.shape
    if len(shape) != (3 if index is None else 4) or 0 in shape[:-2]:
        wanted = "[E, N, K] with E > 0, or [L, E, N, K] with index"
        if index is not None:
            wanted = "a stack [L, E, N, K] with L, E > 0, since index is given"
        raise ValueError(f"{name} must be {wanted}; got shape {shape}")
    check_weight_and_bias(shape[-1], Spec(shape, weight.dtype), None)
    return weight


def scale_of(framework: Framework, w: Weight) -> Array:
    """Kernels take scales for each matrix, or the same for all."""
    leading = tuple(w.scale.shape[:-2])
    if leading == w.shape[:-2] or math.prod(leading) == 1:
        return w.scale
    return framework.broadcast_to(w.scale, (*w.shape[:-2], *w.scale.shape[-2:]))


def sums_of(framework: Framework, w: Weight, index: Array | None) -> Array:
    """The sum of each row of int8 codes, for activations with a zero point."""
    if w.sums is not None:
        return w.sums
    (sums,) = framework.run(SUM_ROWS, NoOptions(), values=w.values, index=index)
    return sums if index is None else framework.broadcast_to(sums, (*w.shape[:-1], 1))


def as_integers(framework: Framework, name: str, array: Array) -> Array:
    """In int32 or int64. A value that would wrap around in int32 becomes the nearest that fits."""
    dtype = check_dtype(name, array.dtype, INTEGERS)
    if isinstance(array, (np.ndarray, np.generic)):  # JAX would wrap 64 bits around to 32
        return np.asarray(array, np.float64).clip(-_INT32_MAX - 1, _INT32_MAX).astype(np.int32)
    if dtype in ("int32", "int64"):
        return array
    narrow = framework.astype(array, "int32")
    if dtype not in ("uint32", "uint64"):
        return narrow
    is_large = framework.astype(framework.astype(array, "float32") > MAX_EXTENT, "int32")
    return narrow * (1 - is_large) + is_large * _INT32_MAX
