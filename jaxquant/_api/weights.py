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


def check_scheme(scheme: Any) -> None:
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(map(repr, SCHEMES))}, got {scheme!r}")


def _as_axes(contract_axes: Any, rank: int) -> list[int]:
    try:
        listed = contract_axes if isinstance(contract_axes, Sequence) else [contract_axes]
        axes = [operator.index(axis) for axis in listed]
    except TypeError:
        axes = []
    in_range = [axis % rank for axis in axes if -rank <= axis < rank]
    if not axes or isinstance(contract_axes, bytes) or len(set(in_range)) != len(axes):
        raise ValueError(
            f"contract_axes must be one or more different axes of a kernel of rank {rank}, "
            f"got {contract_axes!r}"
        )
    return in_range


def quantize_weight(kernel: Array, scheme: str, *, contract_axes: int | Sequence[int]) -> Quantized:
    """Quantises a layer's kernel into the `[N, K]` weight that `linear` takes.

    Args:
        kernel: a float array of any layout, such as `[in, out]` or `[in, heads, head_dim]`.
        scheme: `"int8"` or `"fp8"` for a scale per output channel, or `"fp8-block"` for one per
            128 x 128 block.
        contract_axes: the axes that become K, in this order. The others become N.
    """
    framework = framework_of("kernel", kernel)
    float_dtype = check_dtype("kernel", kernel.dtype, FLOATS)
    check_scheme(scheme)
    k_axes = _as_axes(contract_axes, kernel.ndim)
    n_axes = [axis for axis in range(kernel.ndim) if axis not in k_axes]
    n, k = (math.prod([kernel.shape[axis] for axis in axes]) for axes in (n_axes, k_axes))
    check_matrix("kernel, as [N, K],", Spec((n, k), float_dtype), FLOATS)  # before it is copied

    # Where K comes first in memory, the quantiser transposes as it goes.
    transposed = k_axes + n_axes == list(range(kernel.ndim))
    if transposed:
        matrix = framework.as_matrix(kernel, len(k_axes))
    elif n_axes + k_axes == list(range(kernel.ndim)):
        matrix = framework.as_matrix(kernel, len(n_axes))
    else:
        matrix = framework.as_matrix(framework.permute(kernel, n_axes + k_axes), len(n_axes))
    if framework.is_column_major(matrix):
        matrix, transposed = matrix.T, not transposed

    dtype, group = SCHEMES[scheme]
    return prepare(Producer(matrix, transposed=transposed), dtype, group=group).run()[0]
