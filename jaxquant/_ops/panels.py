"""The shape rule of the product with a weight that is packed for the CPU."""

from typing import NamedTuple

from jaxquant._basics.types import CODES, FLOATS, FP8, INT8, Shape, ceil_div
from jaxquant._ops.matmul import activation_scale
from jaxquant._ops.operation import Operation, Outputs, Spec, check_matrix, check_shape

PANEL_WIDTH = 64
DEFAULT_CACHE_SIZE = 128
WRONG_DEVICE_MESSAGE = (
    "the weight was packed for the CPU, and is now on another device: move it first, and then pack"
)

_DEPTH_MULTIPLE = 64
_RUN_LENGTHS = {INT8: 4, FP8: 2, "bfloat16": 2, "float16": 1, "float32": 1}


class PanelOptions(NamedTuple):
    out_dtype: str
    n: int
    cache_size: int  # of oneDNN primitives, for weights of this K
    block_scaled: bool = False


def panel_shape(n: int, k: int, dtype: str) -> Shape:
    run = _RUN_LENGTHS[dtype]
    depth = ceil_div(k, _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE
    return ceil_div(n, PANEL_WIDTH), depth // run, PANEL_WIDTH * run


def _rule(
    options: PanelOptions,
    a: Spec,
    a_scale: Spec | None,
    a_zero_point: Spec | None,
    panels: Spec,
    b_scale: Spec | None,
    b_sums: Spec | None,
    bias: Spec | None,
    index: Spec | None,
) -> Outputs:
    check_matrix("a", a, FLOATS if a_scale is None else CODES)
    check_shape("bias", bias, (options.n,), FLOATS)
    out = Spec((*a.shape[:-1], options.n), options.out_dtype)
    check_matrix("the result", out, FLOATS)
    if a_scale is not None or b_scale is None:
        return Outputs((out,))
    return Outputs((out,), (Spec(a.shape, panels.dtype), activation_scale(a, options.block_scaled)))


# With `a_scale` this is `SCALED_MATMUL`, and with `b_scale` alone `LINEAR`. With neither, it is a
# float product.
PANEL_MATMUL = Operation(
    "panel_matmul",
    ("a", "a_scale", "a_zero_point", "panels", "b_scale", "b_sums", "bias", "index"),
    PanelOptions,
    _rule,
    strided=("a",),
)
