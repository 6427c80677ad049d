"""Weights laid out ahead of time."""

from typing import Any

from jaxquant._api.frameworks import framework_of
from jaxquant._api.quantized import Quantized, check_quantized, describe
from jaxquant._basics.pytrees import Pytree
from jaxquant._basics.types import CODES, FLOATS, INT8, Array, Shape, check_dtype, dtype_name
from jaxquant._ops import layouts
from jaxquant._ops.matmul import aligned_depth
from jaxquant._ops.operation import NoOptions, check_matrix, spec_of
from jaxquant._ops.weights import SUM_ROWS


class Packed(Pytree):
    """A weight as `pack` lays it out. Its contents are private, and it is not a storage format."""

    __module__ = "jaxquant"  # so that pickles hold its public name
    _arrays = ("_weight", "_sums")
    _static = ("_depth", "_panel_rows", "_cache_size")

    _weight: Quantized | Array  # in panels for a CPU; else codes are padded with zeros past K
    _sums: Array | None  # of each row of int8 codes, for activations with a zero point
    _depth: int
    _panel_rows: int | None  # N, if the weight is in panels
    _cache_size: int  # of oneDNN primitives

    def __init__(self) -> None:
        raise TypeError("a Packed is made by jaxquant.pack")

    @property
    def _values(self) -> Array:
        return self._weight.values if isinstance(self._weight, Quantized) else self._weight

    @property
    def shape(self) -> Shape:
        if self._panel_rows is None:
            return (*self._weight.shape[:-1], self._depth)
        return (*self._weight.shape[:-3], self._panel_rows, self._depth)

    @property
    def dtype(self) -> Any:
        return self._weight.dtype

    def __repr__(self) -> str:
        leaf = self._values
        return f"Packed({describe(leaf, self.shape if hasattr(leaf, 'shape') else None)})"


def checked_layout(name: str, w: Packed | Array) -> layouts.Layout:
    """A packed weight may have been moved since, or unflattened from anything."""
    if not isinstance(w, Packed) or w._panel_rows is None:
        return layouts.ROWS
    framework = framework_of(name, w._values)
    dtype = check_dtype(name, w.dtype, CODES if isinstance(w._weight, Quantized) else FLOATS)
    n, k = w.shape[-2:]
    if tuple(w._values.shape[-3:]) != layouts.panel_shape(n, k, dtype):
        raise ValueError(
            f"{name} was packed with N = {n} and K = {k}, and has been cut or cast since"
        )
    if framework.is_off_cpu(w._values):
        raise ValueError(f"{name}: {layouts.WRONG_DEVICE_MESSAGE}")
    return layouts.Layout("panels", n, w._cache_size)


def pack(w: Quantized | Packed | Array) -> Packed:
    """Lays out a weight `[N, K]`, or a stack of layers, of experts or of both, for its device.

    Every product takes the result in place of the weight and gives the same answer.
    On a CPU they then read it as one stream. Everywhere, they are spared the copy that an odd K or
    a strided weight costs them, and summing an int8 weight for each zero point.

    Codes and scales are copied, so a later change to `w` does not reach the result.
    """
    return w if isinstance(w, Packed) else pack_with_cache(w, layouts.DEFAULT_CACHE_SIZE)


def pack_with_cache(w: Quantized | Array, cache_size: int) -> Packed:
    framework = check_quantized("w", w) if isinstance(w, Quantized) else framework_of("w", w)
    if len(w.shape) not in (2, 3, 4):
        raise ValueError(
            f"w must be [N, K] or a stack with one or two more axes, got shape {tuple(w.shape)}"
        )
    if not isinstance(w, Quantized):
        check_dtype("w", w.dtype, FLOATS)
    elif w.zero_point is not None:
        raise ValueError("w has a zero point, which only activations may have")
    else:
        check_matrix("w", spec_of(w), CODES)

    n, k = w.shape[-2:]
    values, sums = framework.asarray(w.values if isinstance(w, Quantized) else w), None
    in_panels = framework.is_on_one_cpu(values)  # only rows can be sharded
    if isinstance(w, Quantized) and not in_panels:
        if aligned_depth(k) != k:
            values = framework.pad(values, (*w.shape[:-1], aligned_depth(k)))
        values = framework.copy(values)  # as the scales are, or a change would reach only a part
    if dtype_name(w.dtype) == INT8:
        (sums,) = framework.run(SUM_ROWS, NoOptions(), values=values)
    if in_panels:
        values = framework.to_panels(values)
    if isinstance(w, Quantized):
        values = Quantized._unflatten((w.group,), (values, framework.copy(w.scale), None))
    return Packed._unflatten((k, n if in_panels else None, cache_size), (values, sums))
