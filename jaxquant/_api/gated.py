"""The gated linear layer."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, Unpack

from jaxquant._api.frameworks import framework_of
from jaxquant._api.linear import prepare_linear, run_linear, train_linear
from jaxquant._api.matmul import Product, run_product
from jaxquant._api.operands import as_weight, framework_of_activations, is_8_bit, kind
from jaxquant._api.packed import Packed
from jaxquant._api.quantize import QuantizeKeywords, check_keywords
from jaxquant._api.quantized import Quantized
from jaxquant._api.training import Recipe
from jaxquant._basics.types import Array, DTypeLike
from jaxquant._ops.gated import ACTIVATIONS, GATED_MATMUL, UP_NAMES, GatedOptions, splits_in_place

AnyWeight: TypeAlias = Quantized | Packed | Array


def gated_linear(
    x: Array | Quantized,
    w: AnyWeight | tuple[AnyWeight, AnyWeight],
    bias: Array | tuple[Array | None, Array | None] | None = None,
    *,
    activation: str = "silu",
    out_dtype: DTypeLike | None = None,
    fast_accum: bool = False,
    index: Array | int | None = None,
    scheme: str | None = None,
    backward: str | None = None,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    """`activation(gate) * up`, where `gate` and `up` are the halves of `linear(x, w, bias)`.

    `w` is `[2H, K]` with the gate's rows first, and the result is `[..., H]`. `w` and `bias` may
    instead be pairs `(gate, up)`; only in that form can H be sharded. `activation` is `"silu"` or
    `"gelu_tanh"`. The other arguments, and the gradients, are those of `linear`.
    """
    check_activation(activation)
    if scheme is not None or backward is not None:
        check_keywords("gated_linear", as_quantize)
        others = out_dtype, fast_accum, index, as_quantize
        return _train(Recipe.of(scheme, backward), activation, x, w, bias, *others)
    if not as_quantize:
        return run_product(_BY_ACTIVATION[activation], x, w, bias, out_dtype, fast_accum, index)
    check_keywords("gated_linear", as_quantize)
    return _gated_linear(activation, x, w, bias, out_dtype, fast_accum, index, **as_quantize)


def check_activation(activation: Any) -> None:
    if not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")


def _parts(w: Any, bias: Any) -> tuple[dict[str, AnyWeight], list[Array | None]]:
    """The one weight or the two, by the names that errors give them, and a bias for each."""
    if not isinstance(w, tuple | list):
        if isinstance(bias, tuple | list):
            raise TypeError("bias is a pair but w is not: pass both as pairs, or neither")
        return {"w": w}, [bias]
    if len(w) != 2:
        raise ValueError(f"w must be one weight or a pair (gate, up), got {len(w)} weights")
    if bias is not None and not (isinstance(bias, tuple | list) and len(bias) == 2):
        raise TypeError("w is a pair, so bias must be a pair (gate, up) too")
    return {"w[0]": w[0], "w[1]": w[1]}, [None, None] if bias is None else list(bias)


def _check_shapes(weights: dict[str, AnyWeight]) -> None:
    for name, w in weights.items():
        if is_8_bit(w):
            as_weight(name, w)
        elif not isinstance(w, Packed):
            framework_of(name, w)
    first, *second = (tuple(w.shape) for w in weights.values())
    if second and first != second[0]:
        raise ValueError(f"w[0] and w[1] must have the same shape, got {first} and {second[0]}")
    if not second and len(first) > 1 and first[-2] % 2:
        raise ValueError(f"w must be [2H, K], with as many gate rows as up rows; got shape {first}")


def _share_a_kernel(weights: dict[str, AnyWeight]) -> bool:
    if not all(is_8_bit(w) for w in weights.values()):
        return False
    kinds = [kind(as_weight(name, w)) for name, w in weights.items()]
    return bool(kinds[0] == kinds[-1])


def _gated_linear(
    activation: str,
    x: Array | Quantized,
    w: Any,
    bias: Any,
    out_dtype: DTypeLike | None,
    fast_accum: bool,
    index: Array | int | None,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    framework = framework_of_activations(x)
    weights, biases = _parts(w, bias)
    _check_shapes(weights)
    names = list(weights)

    def in_steps(x: Any, weights: Any, biases: Any, index: Any, as_quantize: Any) -> Array:
        halves = [
            run_linear(x, w, bias, out_dtype, fast_accum, index, **as_quantize)
            for w, bias in zip(weights, biases, strict=True)
        ]
        return framework.gated_activation(activation, *halves)

    def fused(x: Any, weights: Any, biases: Any, index: Any, as_quantize: Any) -> Array:
        first = as_weight(names[0], weights[0])
        gate = prepare_linear(x, first, biases[0], out_dtype, fast_accum, index, as_quantize)
        if len(weights) == 1:
            return _run_gated(activation, [gate])
        second, dtype = as_weight(names[1], weights[1]), gate.options.out_dtype
        up = prepare_linear(gate.a, second, biases[1], dtype, fast_accum, gate.inputs["index"], {})
        return _run_gated(activation, [gate, up])

    arguments = x, list(weights.values()), biases, index, as_quantize
    if not _share_a_kernel(weights):
        return in_steps(*arguments)
    # A backward pass needs the gate and up values, which the fused kernel never stores.
    return framework.unless_differentiated(fused, in_steps, *arguments)


def _train(
    recipe: Recipe,
    activation: str,
    x: Array | Quantized,
    w: Any,
    bias: Any,
    out_dtype: DTypeLike | None,
    fast_accum: bool,
    index: Array | int | None,
    as_quantize: QuantizeKeywords,
) -> Array:
    framework = framework_of_activations(x)
    named, biases = _parts(w, bias)
    _check_shapes(named)
    weights, indices = zip(
        *(recipe.prepare(*each, index, 2) for each in named.items()), strict=True
    )

    def fused(x: Any, weights: Any, biases: Any, index: Any, as_quantize: Any) -> Array:
        w = [recipe.quantize(each) for each in weights]
        w, bias = (w, biases) if len(w) == 2 else (w[0], biases[0])
        return _gated_linear(activation, x, w, bias, out_dtype, fast_accum, index, **as_quantize)

    def in_steps(x: Any, weights: Any, biases: Any, index: Any, as_quantize: Any) -> Array:
        halves = [
            train_linear(recipe, x, w, bias, out_dtype, fast_accum, index, as_quantize)
            for w, bias in zip(weights, biases, strict=True)
        ]
        return framework.gated_activation(activation, *halves)

    arguments = x, weights, biases, indices[0], as_quantize
    if as_quantize or isinstance(x, Quantized):  # these may tie rows together
        return framework.rowwise(
            lambda _, *own: fused(*own), lambda _, *own: in_steps(*own), (), *arguments
        )
    return framework.rowwise(fused, in_steps, *arguments)


def _run_gated(activation: str, products: Sequence[Product]) -> Array:
    """`products` is that of a `[2H, K]` weight, or those of a pair."""
    gate, *up = products
    framework, layout = gate.framework, gate.b.layout
    if not up and not splits_in_place(gate.b.shape[-2], gate.options.block_scaled, layout):
        return framework.gated_activation(activation, gate.run())
    inputs = dict(gate.inputs)
    if up:
        inputs |= {up_name: up[0].inputs.get(name) for name, up_name in UP_NAMES.items()}
    options = GatedOptions(activation, *gate.options)
    return framework.run(GATED_MATMUL, options, **inputs)[0]


# An eager torch call is replayed by the identity of its function.
_BY_ACTIVATION = {name: functools.partial(_gated_linear, name) for name in ACTIVATIONS}
