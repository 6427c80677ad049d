"""Quantisation of a layer's kernel, whatever its layout."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from jaxquant._api.frameworks import framework_of
from jaxquant._api.quantize import Producer, prepare
from jaxquant._api.quantized import Quantized
from jaxquant._basics.groups import PER_ROW, WEIGHT_BLOCK
from jaxquant._basics.types import FLOATS, FP8, INT8, Array, check_dtype
from jaxquant._ops.operation import Spec, check_matrix

SCHEMES = {"int8": (INT8, PER_ROW), "fp8": (FP8, PER_ROW), "fp8-block": (FP8, WEIGHT_BLOCK)}


def check_scheme(scheme: Any, name: str = "scheme") -> None:
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, SCHEMES))}, got {scheme!r}")


def _as_axes(name: str, given: Any, rank: int, least: int) -> list[int]:
    try:
        listed = given if isinstance(given, Sequence) else [given]
        axes = [operator.index(axis) for axis in listed]
    except TypeError:
        axes = [rank]  # out of range
    in_range = [axis % rank for axis in axes if -rank <= axis < rank]
    if len(axes) < least or isinstance(given, bytes) or len(set(in_range)) != len(axes):
        raise ValueError(
            f"{name} must be {'one or more ' if least else ''}different axes of a kernel of rank "
            f"{rank}, got {given!r}"
        )
    return in_range


def quantize_weight(
    kernel: Array,
    scheme: str,
    *,
    contract_axes: int | Sequence[int],
    batch_axes: int | Sequence[int] = (),
) -> Quantized:
    """Quantises a layer's kernel into the `[N, K]` weight that `linear` takes.

    Args:
        kernel: a float array of any layout, such as `[in, out]` or `[in, heads, head_dim]`.
        scheme: `"int8"` or `"fp8"` for a scale per output channel, or `"fp8-block"` for one per
            128 x 128 block.
        contract_axes: the axes that become K, in this order. The others become N.
        batch_axes: axes that count layers or experts. They lead the result, `[*batch, N, K]`, in
            this order, and each matrix is quantised on its own.
    """
    framework = framework_of("kernel", kernel)
    float_dtype = check_dtype("kernel", kernel.dtype, FLOATS)
    check_scheme(scheme)
    k_axes = _as_axes("contract_axes", contract_axes, kernel.ndim, least=1)
    batch = _as_axes("batch_axes", batch_axes, kernel.ndim, least=0)
    if any(axis in k_axes for axis in batch):
        raise ValueError(
            f"batch_axes {batch_axes!r} and contract_axes {contract_axes!r} must have no axis in "
            "common"
        )
    n_axes = [axis for axis in range(kernel.ndim) if axis not in batch + k_axes]
    n, k = (math.prod([kernel.shape[axis] for axis in axes]) for axes in (n_axes, k_axes))
    shape = (*[kernel.shape[axis] for axis in batch], n, k)
    check_matrix("kernel, as [N, K],", Spec(shape, float_dtype), FLOATS)  # before it is copied

    # Where K comes first in the memory of each matrix, the quantiser transposes as it goes.
    in_order = list(range(kernel.ndim))
    transposed = batch + k_axes + n_axes == in_order
    if transposed:
        matrix = framework.as_matrix(kernel, len(k_axes), len(batch))
    else:
        if batch + n_axes + k_axes != in_order:
            kernel = framework.permute(kernel, batch + n_axes + k_axes)
        matrix = framework.as_matrix(kernel, len(n_axes), len(batch))
    if framework.is_column_major(matrix):
        matrix, transposed = matrix.T, not transposed

    dtype, group = SCHEMES[scheme]
    return prepare(Producer(matrix, transposed=transposed), dtype, group=group).run()[0]
