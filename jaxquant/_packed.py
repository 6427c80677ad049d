"""Weights laid out ahead of time."""

from typing import Any

from jaxquant._frameworks import framework_of
from jaxquant._ops.matmul import aligned_depth
from jaxquant._ops.operation import NoOptions
from jaxquant._ops.weights import SUM_ROWS
from jaxquant._pytrees import Pytree
from jaxquant._quantized import Quantized, check_quantized, describe
from jaxquant._types import FLOATS, INT8, Array, Shape, check_dtype, dtype_name


class Packed(Pytree):
    """A weight as `pack` lays it out. Its contents are private, and it is not a storage format."""

    _arrays = ("_weight", "_sums")
    _static = ("_depth",)

    _weight: Quantized | Array  # codes are padded with zeros past K
    _sums: Array | None  # of each row of int8 codes, for activations with a zero point
    _depth: int

    def __init__(self) -> None:
        raise TypeError("a Packed is made by jaxquant.pack")

    @property
    def shape(self) -> Shape:
        return (*self._weight.shape[:-1], self._depth)

    @property
    def dtype(self) -> Any:
        return self._weight.dtype

    def __repr__(self) -> str:
        leaf = self._weight.values if isinstance(self._weight, Quantized) else self._weight
        return f"Packed({describe(leaf, self.shape if hasattr(leaf, 'shape') else None)})"


def pack(w: Quantized | Packed | Array) -> Packed:
    """Lays out a weight `[N, K]`, or a stack `[L, N, K]`, for its device.

    `scaled_matmul` and `linear` take the result in place of the weight and give the same answer,
    without the copy that an odd K or a strided weight costs them, and without summing an int8
    weight for each zero point.
    """
    if isinstance(w, Packed):
        return w
    framework = check_quantized("w", w) if isinstance(w, Quantized) else framework_of("w", w)
    if len(w.shape) not in (2, 3):
        raise ValueError(f"w must be [N, K] or a stack [L, N, K], got shape {tuple(w.shape)}")
    k = w.shape[-1]
    if not isinstance(w, Quantized):
        check_dtype("w", w.dtype, FLOATS)
        return Packed._unflatten((k,), (framework.asarray(w), None))
    if w.zero_point is not None:
        raise ValueError("w has a zero point, which only activations may have")

    values, sums = w.values, None
    if aligned_depth(k) != k:
        values = framework.pad(values, (*w.shape[:-1], aligned_depth(k)))
    values = framework.lay_out(values)
    if dtype_name(w.dtype) == INT8:
        (sums,) = framework.run(SUM_ROWS, NoOptions(), values=values)
    padded = Quantized._unflatten((w.group,), (values, w.scale, None))
    return Packed._unflatten((k,), (padded, sums))
