"""The mixture of experts."""

import functools
import numbers
from typing import Any, NamedTuple, TypeAlias, Unpack

from jaxquant._api import experts, operands
from jaxquant._api.frameworks import framework_of
from jaxquant._api.gated import check_activation
from jaxquant._api.matmul import run_product
from jaxquant._api.operands import Weight
from jaxquant._api.packed import Packed
from jaxquant._api.quantize import Producer, QuantizeKeywords, Request, check_keywords, prepare
from jaxquant._api.quantized import Quantized
from jaxquant._api.ragged import run_ragged_linear, train_ragged_linear
from jaxquant._api.training import NO_TRAINING, Recipe
from jaxquant._basics.arguments import as_flag, as_int32, is_number, unless_number
from jaxquant._basics.groups import ACTIVATION_BLOCK, as_group
from jaxquant._basics.types import FLOATS, INTEGERS, Array, DTypeLike, Shape, check_dtype
from jaxquant._ops.experts import MOE, MoeOptions
from jaxquant._ops.framework import Framework
from jaxquant._ops.gated import ACTIVATIONS
from jaxquant._ops.operation import check_shape, spec_of

Experts: TypeAlias = Quantized | Packed | Array


def moe(
    x: Array,
    gate_up: Experts | tuple[Experts, Experts],
    down: Experts,
    expert_ids: Array,
    expert_weights: Array,
    *,
    activation: str = "silu",
    first_expert: Array | int = 0,
    out_dtype: DTypeLike | None = None,
    fast_accum: bool = False,
    index: Array | int | None = None,
    scheme: str | None = None,
    backward: str | None = None,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    """Sends each token through its experts' gated MLPs, and sums their weighted results.

    Args:
        x: the tokens, `[..., D]` floats. The result has their shape, and by default their dtype.
        gate_up: `[E, 2H, D]` with the gate's rows first, or a pair `(gate, up)` of `[E, H, D]`.
            Only as a pair can H be sharded.
        down: `[E, D, H]`.
        expert_ids: `[..., top_k]` integers. An id that names no expert here adds nothing.
        expert_weights: floats, in the same shape.
        activation: `"silu"` or `"gelu_tanh"`.
        first_expert: the id of the weights' first expert; an integer, or a scalar on the device.
        index: picks a layer, as in `linear`. Each weight then has a leading layer axis.

    `out_dtype`, `fast_accum`, `scheme`, `backward` and the keywords of a dynamic `quantize` apply
    to both products. Float weights need a `scheme`.

    It is differentiable in `x`, in `expert_weights` and in float weights, straight through the
    roundings.
    """
    check_activation(activation)
    # An eager torch call is replayed only if all its operands are tensors or absent.
    is_zero = isinstance(first_expert, int) and is_number(first_expert) and first_expert == 0
    routing = expert_ids, expert_weights, None if is_zero else first_expert
    arguments = x, (gate_up, down), routing, out_dtype, fast_accum, index
    if not as_quantize and scheme is None and backward is None:
        return run_product(_BY_ACTIVATION[activation], *arguments)
    check_keywords("moe", as_quantize)
    return _moe(activation, *arguments, Recipe.of(scheme, backward), **as_quantize)


def _moe(
    activation: str,
    x: Array,
    weights: tuple[Any, Any],
    routing: tuple[Array, Array, Array | int | None],
    out_dtype: DTypeLike | None,
    fast_accum: bool,
    index: Array | int | None,
    recipe: Recipe = NO_TRAINING,
    **as_quantize: Unpack[QuantizeKeywords],
) -> Array:
    def prepare(rows: Any, weights: Any, first: Any, index: Any, as_quantize: Any) -> Moe:
        (x, ids, expert_weights), (*halves, down) = rows, map(recipe.quantize, weights)
        others = ids, expert_weights, first, out_dtype, fast_accum, index, as_quantize
        return prepare_moe(activation, x, halves if is_pair else halves[0], down, *others)

    def with_gradients(rows: Any, weights: Any, first: Any, index: Any, as_quantize: Any) -> Array:
        x, ids, expert_weights = rows
        fixed_rows = framework.stop_gradient(x), ids, framework.stop_gradient(expert_weights)
        fixed = list(map(framework.stop_gradient, weights)) if recipe.scheme else weights
        call = prepare(fixed_rows, fixed, first, index, as_quantize)

        def mlps(rows: Array, group_sizes: Array) -> Array:
            def product(rows: Array, w: Experts) -> Array:
                others = group_sizes, None, call.options.out_dtype, fast_accum, index
                if recipe == NO_TRAINING:
                    return run_ragged_linear(rows, w, *others, **as_quantize)
                return train_ragged_linear(recipe, rows, w, *others, as_quantize)

            halves = (product(rows, w) for w in weights[:-1])
            return product(framework.gated_activation(activation, *halves), weights[-1])

        routing = call.inputs["expert_ids"], expert_weights, call.inputs["first_expert"]
        return framework.moe_gradients(call.run(), mlps, weights[-1].shape[-3], x, *routing)

    def fused(*arguments: Any) -> Array:
        return prepare(*arguments).run()

    framework_of("expert_weights", routing[1])
    framework = framework_of("x", x, expert_weights=routing[1])
    named, is_pair = _named(*weights).values(), isinstance(weights[0], tuple | list)
    rows, first = (x, *routing[:2]), routing[2]
    if recipe == NO_TRAINING:
        arguments = rows, [w for _, w in named], first, index, as_quantize
        return framework.unless_differentiated(fused, with_gradients, *arguments)
    layer, indices = zip(*(recipe.prepare(*each, index, 3) for each in named), strict=True)
    return framework.rowwise(fused, with_gradients, rows, layer, first, indices[0], as_quantize)


class Moe(NamedTuple):
    """A checked call, which is yet to be launched."""

    framework: Framework
    options: MoeOptions
    inputs: dict[str, Array | None]  # by the names of `MOE`

    def run(self) -> Array:
        return self.framework.run(MOE, self.options, **self.inputs)[0]


def _named(gate_up: Any, down: Any) -> dict[str, tuple[str, Any]]:
    """By the names of `MOE`, each with the name that errors give it."""
    named = {"gate": ("gate_up", gate_up)}
    if isinstance(gate_up, tuple | list):
        if len(gate_up) != 2:
            raise ValueError(
                f"gate_up must be one weight or a pair (gate, up), got {len(gate_up)} weights"
            )
        named = {"gate": ("gate_up[0]", gate_up[0]), "up": ("gate_up[1]", gate_up[1])}
    return named | {"down": ("down", down)}


def _check_weights(x: Shape, gate: Weight, down: Weight, up: Weight | None = None) -> None:
    *stack, n, d = gate.shape
    if not x or x[-1] != d:
        raise ValueError(
            f"x [..., D] and {gate.name} [E, N, D] must have the same D, got shapes {x} and "
            f"{gate.shape}"
        )
    if n == 0 or (up is None and n % 2):
        wanted = "[E, 2H, D], with as many gate rows as up rows," if up is None else "[E, H, D]"
        raise ValueError(f"{gate.name} must be {wanted} and H > 0; got shape {gate.shape}")
    if up is not None and up.shape != gate.shape:
        raise ValueError(
            f"gate_up[0] and gate_up[1] must have the same shape, got {gate.shape} and {up.shape}"
        )
    if up is not None and operands.kind(up) != operands.kind(gate):
        raise ValueError(
            "gate_up[0] and gate_up[1] must have the same dtype, have block scales both or "
            "neither, and be packed both or neither"
        )
    shape = (*stack, d, n // 2 if up is None else n)
    if down.shape != shape:
        raise ValueError(
            f"down must be [E, D, H], which for {gate.name} of shape {gate.shape} is {shape}; got "
            f"shape {down.shape}"
        )


def _check_routing(x: Shape, expert_ids: Array, expert_weights: Array) -> None:
    check_dtype("expert_ids", expert_ids.dtype, INTEGERS)
    shape = tuple(expert_ids.shape)
    if len(shape) != len(x) or shape[:-1] != x[:-1] or shape[-1] == 0:
        raise ValueError(
            f"expert_ids must be [..., top_k] with top_k > 0, for x [..., D]; got shapes {shape} "
            f"and {x}"
        )
    check_shape("expert_weights", spec_of(expert_weights), shape, FLOATS)


def _as_first_expert(framework: Framework, first: Array | int | None, like: Array) -> Array | None:
    if first is None:
        return None
    if isinstance(first, numbers.Real):
        return framework.full((), as_int32("first_expert", first), "int32", like)
    check_shape("first_expert", spec_of(first), (), INTEGERS)
    return experts.as_integers(framework, "first_expert", first)


def _check_keywords(x: Array, weights: list[Weight], as_quantize: QuantizeKeywords) -> Request:
    """They must suit both products. The request holds them as the kernels take them."""
    for name in ("scale", "zero_point"):
        if as_quantize.get(name) is not None:
            raise ValueError(f"moe always quantises dynamically, so it takes no {name}")
    for w in weights:
        group, usual = as_quantize.get("group"), operands.usual_activation_group(w)
        if group is not None and as_group(group) != usual:
            wanted = usual if usual == ACTIVATION_BLOCK else "PER_ROW"
            raise ValueError(
                f"group must be {wanted} to suit {w.name}, got {group}: in moe, no token sees "
                "another's scale"
            )
        request = prepare(Producer(x), w.dtype, **as_quantize)
    return request


def prepare_moe(
    activation: str,
    x: Array,
    gate_up: Any,
    down: Any,
    expert_ids: Array,
    expert_weights: Array,
    first_expert: Array | int | None,
    out_dtype: DTypeLike | None,
    fast_accum: bool,
    index: Array | int | None,
    as_quantize: QuantizeKeywords,
) -> Moe:
    """The call of `moe`, which has no gradient."""
    weights = {key: experts.as_experts(*w, index) for key, w in _named(gate_up, down).items()}
    gate, down = weights["gate"], weights["down"]
    framework_of("expert_ids", expert_ids)
    arrays = {"expert_ids": expert_ids, "expert_weights": expert_weights}
    arrays |= {"first_expert": unless_number(first_expert), "index": unless_number(index)}
    framework = framework_of("x", x, **{w.name: w.values for w in weights.values()}, **arrays)
    check_dtype("x", x.dtype, FLOATS)
    _check_weights(tuple(x.shape), **weights)
    _check_routing(tuple(x.shape), expert_ids, expert_weights)
    out_dtype = check_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype, FLOATS)
    fast_accum = as_flag("fast_accum", fast_accum)
    request = _check_keywords(x, [gate, down], as_quantize)

    index = operands.as_index(framework, index, gate.values)
    inputs = {
        "x": x,
        "expert_ids": experts.as_integers(framework, "expert_ids", expert_ids),
        "expert_weights": expert_weights,
        "first_expert": _as_first_expert(framework, first_expert, x),
        "index": index,
        "amax_limit": request.inputs["amax_limit"],
    }
    quantizer = request.options
    for key, w in weights.items():
        inputs |= {key: w.values, f"{key}_scale": experts.scale_of(framework, w)}
        if quantizer.rule == "int8_dynamic_zero_point":
            inputs[f"{key}_sums"] = experts.sums_of(framework, w, index)
    options = MoeOptions(
        activation,
        out_dtype,
        operands.usual_activation_group(gate) == ACTIVATION_BLOCK,
        operands.usual_activation_group(down) == ACTIVATION_BLOCK,
        fast_accum,
        quantizer.amax_cap,
        quantizer.power_of_two,
        "",
        *gate.layout,
        down.layout.name,
    )
    return Moe(framework, options, inputs)


# An eager torch call is replayed by the identity of its function.
_BY_ACTIVATION = {name: functools.partial(_moe, name) for name in ACTIVATIONS}
