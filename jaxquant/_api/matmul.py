"""The product of two quantised arrays."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxquant._api.frameworks import framework_of
from jaxquant._api.operands import (
    Weight,
    are_in_runs,
    as_index,
    as_weight,
    check_product,
    is_block_scaled,
)
from jaxquant._api.packed import Packed
from jaxquant._api.quantized import Quantized, check_quantized
from jaxquant._basics.arguments import as_flag, unless_number
from jaxquant._basics.types import FLOATS, Array, DTypeLike, check_dtype, dtype_name
from jaxquant._ops.framework import Framework
from jaxquant._ops.matmul import MatmulOptions, run_matmul
from jaxquant._ops.operation import NoOptions
from jaxquant._ops.weights import SUM_ROWS


def for_rows(framework: Framework, scale: Array | None, a: Quantized, block_scaled: bool) -> Array:
    """Gives each row of `a` its own scales, unless one scale serves them all."""
    if scale is None or (math.prod(scale.shape) == 1 and not block_scaled):
        return scale
    shape = (*a.shape[:-1], scale.shape[-1])
    return scale if tuple(scale.shape) == shape else framework.broadcast_to(scale, shape)


def check_same_codes(name: str, a: Quantized, b: Weight) -> None:
    if dtype_name(a.dtype) != b.dtype:
        raise TypeError(
            f"{name} is {dtype_name(a.dtype)} but {b.name} is {b.dtype}: both must be int8, or "
            "both fp8"
        )


class Product(NamedTuple):
    """A checked product, which is yet to be launched."""

    framework: Framework
    options: MatmulOptions
    a: Quantized | Array  # floats are quantised by the product
    b: Weight
    inputs: dict[str, Array | None]  # by the names of `SCALED_MATMUL`

    def run(self) -> Array:
        return run_matmul(self.framework.run, self.options, **self.inputs)


def prepare_product(
    name: str,
    a: Quantized,
    b: Weight,
    bias: Array | None = None,
    out_dtype: DTypeLike = "bfloat16",
    fast_accum: bool = False,
    index: Array | int | None = None,
    plan: str = "",
    *,
    takes_runs: bool = False,
) -> Product:
    """`scaled_matmul`, whose errors call the first operand `name`. Layers take no runs in `b`."""
    check_quantized(name, a)
    framework = framework_of(
        name, a.values, **{b.name: b.values}, bias=bias, index=unless_number(index)
    )
    check_same_codes(name, a, b)
    check_product(name, a.shape, b, bias, index)
    in_runs = takes_runs and are_in_runs(a, b)
    block_scaled = in_runs or is_block_scaled(name, a.shape, a.group, b)
    out_dtype = check_dtype("out_dtype", out_dtype, FLOATS)
    fast_accum = as_flag("fast_accum", fast_accum)
    index = as_index(framework, index, b.values)

    sums = None if a.zero_point is None else b.sums
    if a.zero_point is not None and sums is None:
        (sums,) = framework.run(SUM_ROWS, NoOptions(), values=b.values, index=index)
    inputs = {
        "a": a.values,
        "a_scale": for_rows(framework, a.scale, a, block_scaled),
        "a_zero_point": for_rows(framework, a.zero_point, a, block_scaled),
        "b": b.values,
        "b_scale": b.scale,
        "b_sums": sums,
        "bias": bias,
        "index": index,
    }
    options = MatmulOptions(out_dtype, block_scaled, fast_accum, plan, *b.layout)
    return Product(framework, options, a, b, inputs)


def multiply(name: str, a: Quantized, b: Weight, *others: Any, **options: Any) -> Array:
    return prepare_product(name, a, b, *others, **options, takes_runs=True).run()


def run_product(function: Callable[..., Array], a: Any, *others: Any) -> Array:
    """Calls `function(a, b, bias, out_dtype, fast_accum, index)`; eager torch may replay it."""
    torch = sys.modules.get("torch")
    first = a.values if type(a) is Quantized else a
    if torch is None or type(first) is not torch.Tensor or torch.compiler.is_compiling():
        return function(a, *others)
    return _replayer()(function, a, *others)


@functools.cache
def _replayer() -> Callable[..., Array]:
    from jaxquant._api.torch_replay import run_or_replay

    return run_or_replay


def scaled_matmul(
    a: Quantized,
    b: Quantized | Packed,
    bias: Array | None = None,
    *,
    out_dtype: DTypeLike = "bfloat16",
    fast_accum: bool = False,
    index: Array | int | None = None,
) -> Array:
    """Multiplies `a` `[..., K]` by the transpose of `b` `[N, K]`, giving `[..., N]`.

    Both are int8 or both fp8. Each has one scale, or one per row; or, in fp8, `a` is in groups of
    `(1, 128)` and `b` of `(128, 128)` or `(1, 128)`. Only `a` may have a zero point.

    Args:
        bias: `[N]`, of any float dtype.
        out_dtype: float32, float16 or bfloat16.
        fast_accum: lets fp8 sums stay in the tensor cores' narrow accumulator.
        index: an integer scalar. `b` is then a stack `[L, N, K]`, and that matrix is read in
            place. The index is clamped to `0 .. L - 1`.
    """
    return run_product(_scaled_matmul, a, b, bias, out_dtype, fast_accum, index)


def _scaled_matmul(a: Quantized, b: Any, *others: Any) -> Array:
    return multiply("a", a, as_weight("b", b), *others)
