"""The linear layer whose groups of rows each meet their own expert."""

from typing import Any, NamedTuple, Unpack

from jaxquant._api import experts, operands
from jaxquant._api.frameworks import framework_of
from jaxquant._api.linear import refuse_options
from jaxquant._api.matmul import check_same_codes, for_rows, run_product
from jaxquant._api.packed import Packed
from jaxquant._api.quantize import QuantizeKeywords, check_keywords
from jaxquant._api.quantized import Quantized, check_quantized
from jaxquant._api.training import Layer, Recipe, run_layer
from jaxquant._basics.arguments import as_flag, unless_number
from jaxquant._basics.groups import ACTIVATION_BLOCK, as_group
from jaxquant._basics.types import FLOATS, INTEGERS, Array, DTypeLike, Shape, check_dtype
from jaxquant._ops.experts import RAGGED_MATMUL
from jaxquant._ops.framework import Framework, FrozenWeight
from jaxquant._ops.matmul import MatmulOptions
from jaxquant._ops.operation import check_shape, spec_of


def ragged_linear(
    x: Array | Quantized,
    w: Quantized | Packed | Array,
    group_sizes: Array,
    bias: Array | None = None,
    *,
    out_dtype: DTypeLike | None = None,
    fast_accum: bool = False,
    index: Array | int | None = None,
    scheme: str | None = None,
    backward: str | None = None,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    """`linear` of each group of the rows of `x` `[M, K]` with its own expert of `w` `[E, N, K]`.

    The first `group_sizes[0]` rows meet `w[0]`, and so on. A negative size counts as 0, groups stop
    at row M, and the rows past the last group give zeros. No size is read by the host.

    `bias` is `[E, N]`. With `index`, `w` is a stack `[L, E, N, K]`. The other arguments are those
    of `linear`, except that a dynamic scale never spans rows.

    It has the gradients of `linear`. Those of the rows past the last group are zero. A float `w`
    needs a `scheme`.
    """
    if scheme is not None or backward is not None:
        check_keywords("ragged_linear", as_quantize)
        others = bias, out_dtype, fast_accum, index, as_quantize
        return train_ragged_linear(Recipe.of(scheme, backward), x, w, group_sizes, *others)
    arguments = x, (w, group_sizes), bias, out_dtype, fast_accum, index
    if not as_quantize:
        return run_product(_as_product, *arguments)
    check_keywords("ragged_linear", as_quantize)
    return run_ragged_linear(x, w, group_sizes, bias, out_dtype, fast_accum, index, **as_quantize)


def _as_product(x: Any, w_and_sizes: Any, *others: Any) -> Array:
    return run_ragged_linear(x, *w_and_sizes, *others)


def train_ragged_linear(
    recipe: Recipe,
    x: Array | Quantized,
    w: Quantized | Packed | Array,
    group_sizes: Array,
    bias: Array | None = None,
    out_dtype: DTypeLike | None = None,
    fast_accum: bool = False,
    index: Array | int | None = None,
    as_quantize: QuantizeKeywords | None = None,
    transposed: bool = False,
) -> Array:
    """With `transposed`, a float `w` is `[E, K, N]`."""
    w, index = recipe.prepare("w", w, index, rank=3)
    shape = tuple(w.shape) if recipe.scheme else experts.as_experts("w", w, index).shape
    framework = operands.framework_of_activations(x)
    framework_of("group_sizes", group_sizes)
    framework_of("x", x.values if isinstance(x, Quantized) else x, group_sizes=group_sizes)
    shape = (shape[0], shape[2], shape[1]) if transposed else shape
    _check_shapes(tuple(x.shape), shape, group_sizes, None)
    sizes = experts.as_integers(framework, "group_sizes", group_sizes)
    layer = Layer(framework, recipe, run_ragged_linear, out_dtype, fast_accum, transposed)
    return run_layer(layer, x, w, bias, sizes, index, as_quantize or {})


def run_ragged_linear(
    x: Array | Quantized,
    w: Quantized | Packed,
    group_sizes: Array,
    bias: Array | None,
    out_dtype: DTypeLike | None,
    fast_accum: bool,
    index: Array | int | None,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    weight = experts.as_experts("w", w, index)
    others = out_dtype, fast_accum, index, as_quantize
    floats = None if isinstance(x, Quantized) else x
    if isinstance(x, Quantized):
        check_quantized("x", x)
    framework = framework_of("x", x.values if isinstance(x, Quantized) else x, bias=bias)
    fixed_x = x if floats is None else framework.stop_gradient(x)
    product = prepare_ragged(fixed_x, weight, group_sizes, framework.stop_gradient(bias), *others)
    scale, layer, sizes = (product.inputs[name] for name in ("b_scale", "index", "group_sizes"))
    frozen = FrozenWeight(weight.values, scale, layer, product.options.block_scaled, weight.layout)
    return framework.ragged_straight_through(product.run(), floats, bias, frozen, sizes)


class RaggedProduct(NamedTuple):
    """A checked product, which is yet to be launched."""

    framework: Framework
    options: MatmulOptions
    inputs: dict[str, Array | None]  # by the names of `RAGGED_MATMUL`

    def run(self) -> Array:
        return self.framework.run(RAGGED_MATMUL, self.options, **self.inputs)[0]


def _check_shapes(x: Shape, w: Shape, group_sizes: Array, bias: Array | None) -> None:
    if len(x) != 2 or x[-1] != w[-1]:
        raise ValueError(f"x must be [M, K], with the K of w [E, N, K]; got shapes {x} and {w}")
    check_shape("group_sizes", spec_of(group_sizes), (w[-3],), INTEGERS)
    check_shape("bias", None if bias is None else spec_of(bias), w[-3:-1], FLOATS)


def _refuse_shared_scales(as_quantize: QuantizeKeywords) -> None:
    group = as_quantize.get("group")
    if group is not None and as_quantize.get("scale") is None and as_group(group)[0] != 1:
        raise ValueError(
            f"group must be PER_ROW or (1, 128), got {group}: with experts, no row's scale is "
            "computed from another row"
        )


def prepare_ragged(
    x: Array | Quantized,
    weight: operands.Weight,
    group_sizes: Array,
    bias: Array | None,
    out_dtype: DTypeLike | None,
    fast_accum: bool,
    index: Array | int | None,
    as_quantize: QuantizeKeywords,
) -> RaggedProduct:
    """The product of `ragged_linear`, which has no gradient. With keywords, it quantises `x`."""
    if isinstance(x, Quantized):
        refuse_options("x is already Quantized", as_quantize)
        check_same_codes("x", x, weight)
    values = x.values if isinstance(x, Quantized) else x
    framework_of("group_sizes", group_sizes)
    framework = framework_of(
        "x", values, w=weight.values, group_sizes=group_sizes, bias=bias, index=unless_number(index)
    )
    default = "bfloat16" if isinstance(x, Quantized) else check_dtype("x", x.dtype, FLOATS)
    _check_shapes(tuple(x.shape), weight.shape, group_sizes, bias)
    out_dtype = check_dtype("out_dtype", default if out_dtype is None else out_dtype, FLOATS)
    fast_accum = as_flag("fast_accum", fast_accum)
    block_scaled = operands.usual_activation_group(weight) == ACTIVATION_BLOCK
    index = operands.as_index(framework, index, weight.values)
    if as_quantize and not isinstance(x, Quantized):
        _refuse_shared_scales(as_quantize)
        x = operands.quantize_for(x, weight, as_quantize).run()[0]

    inputs = {"a": x}
    if isinstance(x, Quantized):
        block_scaled = operands.is_block_scaled("x", x.shape, x.group, weight)
        inputs = {
            "a": x.values,
            "a_scale": for_rows(framework, x.scale, x, block_scaled),
            "a_zero_point": for_rows(framework, x.zero_point, x, block_scaled),
            "b_sums": None if x.zero_point is None else experts.sums_of(framework, weight, index),
        }
    inputs |= {"b": weight.values, "b_scale": experts.scale_of(framework, weight), "bias": bias}
    sizes = experts.as_integers(framework, "group_sizes", group_sizes)
    options = MatmulOptions(out_dtype, block_scaled, fast_accum, "", *weight.layout)
    return RaggedProduct(framework, options, inputs | {"index": index, "group_sizes": sizes})
