"""Layers in training: a float weight is quantised at each call, and a backward pass has 8 bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxquant._api import experts, operands
from jaxquant._api.backward import (
    NOT_WANTED,
    Backward,
    Frozen,
    backward_side,
    has_blocks,
    quantize_both_ways,
)
from jaxquant._api.frameworks import framework_of
from jaxquant._api.packed import Packed
from jaxquant._api.quantize import QuantizeKeywords, dequantize
from jaxquant._api.quantized import Quantized
from jaxquant._api.weights import SCHEMES, check_scheme, quantize_weight
from jaxquant._basics.arguments import unless_number
from jaxquant._basics.types import FLOATS, Array, DTypeLike, check_dtype
from jaxquant._ops.framework import Framework, Saved
from jaxquant._ops.matmul import activation_options
from jaxquant._ops.quantize import QuantizeOptions, choose_rule
from jaxquant._ops.training import SPANS, Side


class Recipe(NamedTuple):
    scheme: Any  # of a float weight. Each of the two is a name in `SCHEMES`, or `None`
    backward: Any

    @classmethod
    def of(cls, scheme: Any, backward: Any) -> "Recipe":
        for name, value in (("scheme", scheme), ("backward", backward)):
            if value is not None:
                check_scheme(value, name)
        return cls(scheme, backward)

    def prepare(self, name: str, w: Any, index: Any, rank: int) -> tuple[Any, Any]:
        """Checks that a weight of this rank suits. Of a float stack, it takes the layer."""
        if operands.is_8_bit(w):
            if self.scheme is not None:
                raise TypeError(f"scheme quantises a float weight, but {name} is in 8 bits already")
            return w, index
        if isinstance(w, Packed):
            raise TypeError(f"{name} is a packed float weight, which takes no scheme or backward")
        framework = framework_of(name, w, index=unless_number(index))
        if self.scheme is None:
            raise TypeError(f"{name} is a float weight, so backward needs a scheme to go with it")
        check_dtype(name, w.dtype, FLOATS)
        if w.ndim != rank + (index is not None) or 0 in w.shape[:-2]:
            axes = "N, K" if rank == 2 else "E, N, K"
            raise ValueError(
                f"{name} must be [{axes}], or a stack [L, {axes}] with index, and hold a matrix; "
                f"got shape {tuple(w.shape)}"
            )
        return framework.pick(w, operands.as_index(framework, index, w)), None

    def quantize(self, w: Any, transposed: bool = False) -> Any:
        """The weight of the forward product."""
        if self.scheme is None:
            return w
        axes = {"contract_axes": -2 if transposed else -1, "batch_axes": tuple(range(w.ndim - 2))}
        return quantize_weight(w, self.scheme, **axes)


NO_TRAINING = Recipe(None, None)


def _forward_side(options: QuantizeOptions) -> Side:
    group = options.group_rows, options.group_columns
    span = next(name for name, own in SPANS.items() if own == group)
    return Side(options.rule, span, options.amax_floor)


class Layer(NamedTuple):
    """A `TrainedLayer`. `fixed` holds its `sizes`, its `index` and the `keywords` of `quantize`."""

    framework: Framework
    recipe: Recipe
    run: Callable[..., Array]  # `run_linear`, or `run_ragged_linear`
    out_dtype: DTypeLike
    fast_accum: bool
    transposed: bool

    def quantize_weight(self, w: Any) -> Any:
        return self.recipe.quantize(w, self.transposed)

    def multiply(self, x: Any, weight: Any, bias: Array | None, fixed: Any) -> Array:
        sizes = () if fixed["sizes"] is None else (fixed["sizes"],)
        others = bias, self.out_dtype, self.fast_accum, fixed["index"]
        return self.run(x, weight, *sizes, *others, **fixed["keywords"])

    def rounded(self, x: Any, weight: Any, fixed: Any, dtype: str) -> Array:
        if not isinstance(x, Quantized):
            step = operands.quantize_for(x, operands.as_weight("w", weight), fixed["keywords"])
            x = step.run()[0]
        return dequantize(x, dtype)

    def forward(
        self, x: Any, w: Any, bias: Array | None, fixed: Any, wants_dx: bool, wants_dw: bool
    ) -> tuple[Array, Saved]:
        saved = {} if fixed["sizes"] is None else {"sizes": fixed["sizes"]}
        if not wants_dx:
            weight = self.quantize_weight(w)
        elif self.recipe.scheme is None:
            weight = w
            saved |= _frozen_arrays(self.framework, w, fixed["index"])
        else:
            weight = self._quantize_weight_both_ways(w, saved)
        if not wants_dw:
            return self.multiply(x, weight, bias, fixed), saved

        framework, floats = self.framework, dequantize(x) if isinstance(x, Quantized) else x
        tokens = framework.tokens_of(floats)
        if "sizes" in saved:
            runs = framework.runs_of(saved["sizes"], x.shape[0], w)
            saved |= {"runs": runs.table, "starts": runs.starts, "lengths": runs.lengths}
        # Keywords, or codes that came as they are, leave only the columns to this quantiser.
        is_usual = floats is x and not fixed["keywords"]
        usual = activation_options(SCHEMES[self.recipe.scheme][0], has_blocks(self.recipe.scheme))
        by_token = _forward_side(usual) if is_usual else NOT_WANTED
        rows, (saved["x"], saved["x_scale"]) = quantize_both_ways(
            framework,
            tokens.flatten(floats, 0),
            by_token,
            backward_side(self.recipe.backward),
            saved,
        )
        if not is_usual:
            return self.multiply(x, weight, bias, fixed), saved
        codes = Quantized._unflatten((SPANS[by_token.span],), (*rows, None))
        return tokens.unflatten(self.multiply(codes, weight, bias, fixed), 0), saved

    def _quantize_weight_both_ways(self, w: Array, saved: Saved) -> Quantized:
        dtype, group = SCHEMES[self.recipe.scheme]
        forward = _forward_side(QuantizeOptions(choose_rule(dtype, group), *group))
        backward = backward_side(self.recipe.backward, of_weight=True)
        if self.transposed:
            by_input, by_output = quantize_both_ways(self.framework, w, backward, forward)
        else:
            by_output, by_input = quantize_both_ways(self.framework, w, forward, backward)
        saved["w"], saved["w_scale"] = by_input
        return Quantized._unflatten((group,), (*by_output, None))

    def backward(self, x: Any, w: Any) -> Backward:
        frozen = None
        if self.recipe.scheme is None:
            weight = operands.as_weight("w", w)
            frozen = Frozen(weight.group, weight.layout, weight.shape[-1])
        tokens = self.framework.tokens_of(x.values if isinstance(x, Quantized) else x)
        return Backward(self.framework, self.recipe.backward, tokens, self.transposed, frozen)


def _frozen_arrays(framework: Framework, w: Any, index: Any) -> Saved:
    weight = operands.as_weight("w", w)
    arrays = {"w": weight.values, "w_scale": experts.scale_of(framework, weight)}
    if index is not None:
        arrays["index"] = operands.as_index(framework, index, weight.values)
    return arrays


def run_layer(
    layer: Layer,
    x: Array | Quantized,
    w: Any,
    bias: Array | None,
    sizes: Array | None,
    index: Any,
    keywords: QuantizeKeywords,
) -> Array:
    """`w` and `index` are from `Recipe.prepare`, and the shapes of `x` and `sizes` suit them."""
    framework = layer.framework
    if not isinstance(x, Quantized):
        framework_of("x", x, w=w if layer.recipe.scheme else None, bias=bias)
        dtype = check_dtype("x", x.dtype, FLOATS)
        layer = layer._replace(out_dtype=dtype if layer.out_dtype is None else layer.out_dtype)
    fixed = {"sizes": sizes, "index": index, "keywords": keywords}
    if layer.recipe.backward is None or 0 in (*x.shape, *w.shape):  # nothing has a scale then
        if layer.recipe.scheme is None:
            return layer.multiply(x, w, bias, fixed)
        return framework.with_float_backward(layer, x, w, bias, fixed)

    def run(*operands: Any) -> Array:
        return framework.with_8_bit_backward(layer, *operands[-4:])

    if sizes is not None or keywords or isinstance(x, Quantized):  # these may tie rows together
        return framework.rowwise(run, run, (), x, w, bias, fixed)
    return framework.rowwise(run, run, x, w, bias, fixed)
