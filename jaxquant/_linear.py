"""The linear layer."""

from typing import Unpack

from jaxquant._frameworks import framework_of
from jaxquant._frameworks.base import FrozenWeight
from jaxquant._groups import ACTIVATION_BLOCK, PER_ROW, WEIGHT_BLOCK, tiles_alike
from jaxquant._matmul import is_block_scaled, multiply
from jaxquant._operands import (
    Weight,
    as_index,
    as_weight,
    check_product,
    check_shapes,
    has_row_scales,
)
from jaxquant._ops.matmul import LINEAR, MatmulOptions
from jaxquant._ops.panels import PANEL_MATMUL, PanelOptions
from jaxquant._packed import Packed, check_panels
from jaxquant._panels import from_panels
from jaxquant._quantize import QuantizeKeywords, Source, check_keywords, prepare
from jaxquant._quantized import Quantized, check_quantized
from jaxquant._scales import unless_number
from jaxquant._shortcut import run_product
from jaxquant._types import FLOATS, FP8, Array, DTypeLike, check_dtype


def _wants_blocks(w: Weight) -> bool:
    if w.dtype == FP8 and w.group == WEIGHT_BLOCK:
        return True
    if has_row_scales(w.shape, w.group):
        return False
    if w.dtype == FP8 and tiles_alike(w.shape, w.group, WEIGHT_BLOCK):
        return True
    raise ValueError(
        f"w has group {w.group}, in {w.dtype}. It must be PER_TENSOR or PER_ROW; or, in fp8, "
        f"{WEIGHT_BLOCK}"
    )


def _refuse_options(reason: str, as_quantize: QuantizeKeywords) -> None:
    defaults = {"symmetric": True}
    if given := [name for name, value in as_quantize.items() if value is not defaults.get(name)]:
        raise ValueError(f"{reason}, so {' and '.join(given)} would be ignored")


def _float_linear(
    x: Array,
    w: Packed | Array,
    bias: Array | None,
    out_dtype: DTypeLike | None,
    index: Array | int | None,
) -> Array:
    if isinstance(x, Quantized):
        raise TypeError("x is Quantized but w is not: quantise w, or pass a float x")
    values = w._values if isinstance(w, Packed) else w
    framework_of("w", values)
    framework = framework_of("x", x, w=values, bias=bias, index=unless_number(index))
    for name, array in (("x", x), ("w", values), ("bias", bias)):
        if array is not None:
            check_dtype(name, array.dtype, FLOATS)
    check_shapes("x", tuple(x.shape), "w", tuple(w.shape), index)
    n, k = w.shape[-2:]
    if bias is not None and tuple(bias.shape) != (n,):
        raise ValueError(f"bias must have shape {(n,)}, got {tuple(bias.shape)}")
    dtype = check_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype, FLOATS)
    index = as_index(framework, index, values)
    if not isinstance(w, Packed) or w._panel_rows is None:
        return framework.float_linear(x, values, bias, index, dtype)

    check_panels("w", w)
    options = PanelOptions(dtype, n, w._cache_size)

    def packed(x: Array, panels: Array, bias: Array | None, index: Array | None) -> Array:
        return framework.run(PANEL_MATMUL, options, a=x, panels=panels, bias=bias, index=index)[0]

    def plain(x: Array, panels: Array, bias: Array | None, index: Array | None) -> Array:
        return framework.float_linear(x, from_panels(panels, (n, k)), bias, index, dtype)

    return framework.unless_differentiated(packed, plain, x, values, bias, index)


def linear(
    x: Array | Quantized,
    w: Quantized | Packed | Array,
    bias: Array | None = None,
    *,
    out_dtype: DTypeLike | None = None,
    fast_accum: bool = False,
    index: Array | int | None = None,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    """Quantises `x` `[..., K]` to suit the weight `w` `[N, K]`, and multiplies: `[..., N]`.

    `x` is quantised per row, or in groups of `(1, 128)` for a block-scaled `w`, unless keywords of
    `quantize` say otherwise. An `x` that is already `Quantized` is used as it is. With a float `w`
    this is a plain float product.

    The result has the dtype of `x` by default, or bfloat16 if `x` is `Quantized`. The other
    arguments are those of `scaled_matmul`.

    It is differentiable in a float `x` (straight through the rounding), `bias` and a float `w`.
    """
    if not as_quantize:
        return run_product(_linear, x, w, bias, out_dtype, fast_accum, index)
    check_keywords("linear", as_quantize)
    return _linear(x, w, bias, out_dtype, fast_accum, index, **as_quantize)


def _linear(
    x: Array | Quantized,
    w: Quantized | Packed | Array,
    bias: Array | None,
    out_dtype: DTypeLike | None,
    fast_accum: bool,
    index: Array | int | None,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    contents = w._weight if isinstance(w, Packed) else w
    if not isinstance(contents, Quantized):
        _refuse_options("w is a float weight", as_quantize)
        return _float_linear(x, w, bias, out_dtype, index)

    weight = as_weight("w", w)
    if isinstance(x, Quantized):
        _refuse_options("x is already Quantized", as_quantize)
        out_dtype = "bfloat16" if out_dtype is None else out_dtype
        check_quantized("x", x)
        framework = framework_of("x", x.values, bias=bias)
        fixed_bias = framework.stop_gradient(bias)
        out = multiply(
            "x", x, weight, fixed_bias, out_dtype=out_dtype, fast_accum=fast_accum, index=index
        )
        frozen = FrozenWeight(weight.values, weight.scale, None, False)  # the bias needs none of it
        return framework.straight_through(out, None, bias, frozen)

    framework = framework_of("x", x, w=weight.values, bias=bias, index=unless_number(index))
    check_dtype("x", x.dtype, FLOATS)
    check_product("x", tuple(x.shape), weight, bias, index)
    out_dtype = check_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype, FLOATS)
    block_scaled = _wants_blocks(weight)
    index = as_index(framework, index, weight.values)
    fixed_x, fixed_bias = framework.stop_gradient(x), framework.stop_gradient(bias)
    if as_quantize:
        if as_quantize.get("group") is None and (block_scaled or as_quantize.get("scale") is None):
            as_quantize["group"] = ACTIVATION_BLOCK if block_scaled else PER_ROW
        request = prepare(Source(fixed_x), weight.dtype, **as_quantize)
        is_block_scaled("x", tuple(x.shape), request.group, weight)  # refuses before any launch
        a, _ = request.run()
        out = multiply(
            "x", a, weight, fixed_bias, out_dtype=out_dtype, fast_accum=fast_accum, index=index
        )
    elif in_panels := weight.panel_options(out_dtype, block_scaled):
        (out,) = framework.run(
            PANEL_MATMUL,
            in_panels,
            a=fixed_x,
            panels=weight.values,
            b_scale=weight.scale,
            bias=fixed_bias,
            index=index,
        )
    else:
        (out,) = framework.run(
            LINEAR,
            MatmulOptions(out_dtype, block_scaled, bool(fast_accum)),
            x=fixed_x,
            b=weight.values,
            b_scale=weight.scale,
            bias=fixed_bias,
            index=index,
        )
    unpacked = None if weight.panel_cache is None else weight.shape[-2:]
    frozen = FrozenWeight(weight.values, weight.scale, index, block_scaled, unpacked)
    return framework.straight_through(out, x, bias, frozen)
