"""The linear layer."""

from typing import Any, Unpack

from jaxquant._api import operands
from jaxquant._api.frameworks import framework_of
from jaxquant._api.matmul import Product, prepare_product, run_product
from jaxquant._api.packed import Packed, checked_layout
from jaxquant._api.quantize import QuantizeKeywords, check_keywords
from jaxquant._api.quantized import Quantized, check_quantized
from jaxquant._api.training import Layer, Recipe, run_layer
from jaxquant._basics.arguments import as_flag, unless_number
from jaxquant._basics.groups import ACTIVATION_BLOCK
from jaxquant._basics.types import FLOATS, Array, DTypeLike, check_dtype
from jaxquant._ops.framework import FrozenWeight
from jaxquant._ops.matmul import LINEAR, MatmulOptions
from jaxquant._ops.operation import check_shape, spec_of


def refuse_options(reason: str, as_quantize: QuantizeKeywords) -> None:
    defaults = {"symmetric": (True,), "power_of_two": (False, None)}
    given = [
        name
        for name, value in as_quantize.items()
        if not any(value is default for default in defaults.get(name, (None,)))
    ]
    if given:
        raise ValueError(f"{reason}, so {' and '.join(given)} would be ignored")


def linear(
    x: Array | Quantized,
    w: Quantized | Packed | Array,
    bias: Array | None = None,
    *,
    out_dtype: DTypeLike | None = None,
    fast_accum: bool = False,
    index: Array | int | None = None,
    scheme: str | None = None,
    backward: str | None = None,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    """Quantises `x` `[..., K]` to suit the weight `w` `[N, K]`, and multiplies: `[..., N]`.

    `x` is quantised per row, or in groups of `(1, 128)` for a block-scaled `w`, unless keywords of
    `quantize` say otherwise. An `x` that is already `Quantized` is used as it is. With a float `w`
    this is a plain float product.

    The result has the dtype of `x` by default, or bfloat16 if `x` is `Quantized`. The other
    arguments are those of `scaled_matmul`.

    It is differentiable in a float `x` (straight through the rounding), `bias` and a float `w`. For
    training, `scheme` quantises a float `w` at each call, as `quantize_weight` does, and `backward`
    names a scheme for the backward products, which are otherwise in floats.
    """
    if scheme is not None or backward is not None:
        check_keywords("linear", as_quantize)
        recipe = Recipe.of(scheme, backward)
        return train_linear(recipe, x, w, bias, out_dtype, fast_accum, index, as_quantize)
    if not as_quantize:
        return run_product(run_linear, x, w, bias, out_dtype, fast_accum, index)
    check_keywords("linear", as_quantize)
    return run_linear(x, w, bias, out_dtype, fast_accum, index, **as_quantize)


def train_linear(
    recipe: Recipe,
    x: Array | Quantized,
    w: Quantized | Packed | Array,
    bias: Array | None = None,
    out_dtype: DTypeLike | None = None,
    fast_accum: bool = False,
    index: Array | int | None = None,
    as_quantize: QuantizeKeywords | None = None,
    transposed: bool = False,
) -> Array:
    """With `transposed`, a float `w` is `[K, N]`."""
    w, index = recipe.prepare("w", w, index, rank=2)
    framework = operands.framework_of_activations(x)
    shape = tuple(w.shape[::-1] if transposed else w.shape)
    operands.check_shapes("x", tuple(x.shape), "w", shape, index)
    layer = Layer(framework, recipe, run_linear, out_dtype, fast_accum, transposed)
    return run_layer(layer, x, w, bias, None, index, as_quantize or {})


def run_linear(
    x: Array | Quantized,
    w: Quantized | Packed | Array,
    bias: Array | None,
    out_dtype: DTypeLike | None,
    fast_accum: bool,
    index: Array | int | None,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    fast_accum = as_flag("fast_accum", fast_accum)
    if not operands.is_8_bit(w):
        refuse_options("w is a float weight", as_quantize)
        if isinstance(x, Quantized):
            raise TypeError("x is Quantized but w is not: quantise w, or pass a float x")
        return _float_linear(x, w, bias, out_dtype, index)
    weight = operands.as_weight("w", w)
    floats = None if isinstance(x, Quantized) else x
    if isinstance(x, Quantized):
        check_quantized("x", x)
    framework = framework_of("x", x.values if isinstance(x, Quantized) else x, bias=bias)
    fixed_x = x if floats is None else framework.stop_gradient(x)
    fixed_bias = framework.stop_gradient(bias)
    product = prepare_linear(fixed_x, weight, fixed_bias, out_dtype, fast_accum, index, as_quantize)
    index, block_scaled = product.inputs["index"], product.options.block_scaled
    frozen = FrozenWeight(weight.values, weight.scale, index, block_scaled, weight.layout)
    return framework.straight_through(product.run(), floats, bias, frozen)


def prepare_linear(
    x: Array | Quantized,
    weight: operands.Weight,
    bias: Array | None,
    out_dtype: DTypeLike | None,
    fast_accum: bool,
    index: Array | int | None,
    as_quantize: QuantizeKeywords,
) -> Product:
    """The product of `linear`, which has no gradient. With keywords, `x` is quantised here."""
    if isinstance(x, Quantized):
        refuse_options("x is already Quantized", as_quantize)
        out_dtype = "bfloat16" if out_dtype is None else out_dtype
        return prepare_product("x", x, weight, bias, out_dtype, fast_accum, index)

    others = {weight.name: weight.values, "bias": bias, "index": unless_number(index)}
    framework = framework_of("x", x, **others)
    check_dtype("x", x.dtype, FLOATS)
    operands.check_product("x", tuple(x.shape), weight, bias, index)
    out_dtype = check_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype, FLOATS)
    block_scaled = operands.usual_activation_group(weight) == ACTIVATION_BLOCK
    fast_accum = as_flag("fast_accum", fast_accum)
    index = operands.as_index(framework, index, weight.values)
    if not as_quantize:
        inputs = {"a": x, "b": weight.values, "b_scale": weight.scale, "bias": bias, "index": index}
        options = MatmulOptions(out_dtype, block_scaled, fast_accum, "", *weight.layout)
        return Product(framework, options, x, weight, inputs)
    a = operands.quantize_for(x, weight, as_quantize).run()[0]
    return prepare_product("x", a, weight, bias, out_dtype, fast_accum, index)


def _float_linear(x: Array, w: Any, bias: Array | None, out_dtype: DTypeLike, index: Any) -> Array:
    values = w._values if isinstance(w, Packed) else w
    framework_of("w", values)
    framework = framework_of("x", x, w=values, bias=bias, index=unless_number(index))
    check_dtype("x", x.dtype, FLOATS)
    check_dtype("w", values.dtype, FLOATS)
    operands.check_shapes("x", tuple(x.shape), "w", tuple(w.shape), index)
    check_shape("bias", None if bias is None else spec_of(bias), (w.shape[-2],), FLOATS)
    dtype = check_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype, FLOATS)
    index = operands.as_index(framework, index, values)
    layout = checked_layout("w", w)

    def packed(x: Array, values: Array, bias: Array | None, index: Array | None) -> Array:
        options = MatmulOptions(dtype, False, False, "", *layout)
        return framework.run(LINEAR, options, x=x, b=values, bias=bias, index=index)[0]

    def plain(x: Array, values: Array, bias: Array | None, index: Array | None) -> Array:
        return framework.float_linear(x, layout.as_rows(values, x.shape[-1]), bias, index, dtype)

    if layout.in_rows:  # the framework's own product reads those
        return plain(x, values, bias, index)
    return framework.unless_differentiated(packed, plain, x, values, bias, index)
