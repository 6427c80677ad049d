"""The derivatives of a layer whose weight is trained, or whose backward pass is in 8 bits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxquant._basics.types import Array
from jaxquant._jax import flatten
from jaxquant._jax.gradients import add_terms, shard_like
from jaxquant._jax.primitives import vary_alike
from jaxquant._jax.ragged_gradient import bias_of_rows, float_ragged_dot, on_every_device
from jaxquant._jax.rules.ragged import group_bounds
from jaxquant._jax.sharding import explicit_sharding
from jaxquant._jax.traced import Traced, jvp_of_moving, split_traced
from jaxquant._ops.framework import Saved, Tokens, TrainedLayer, no_gradient_message
from jaxquant._ops.matmul import SCALED_MATMUL
from jaxquant._ops.training import Runs, count_runs, tabulate_runs

Floats = dict[str, Array]  # those of `x`, `w` and `bias` that are traced arrays
Operands = tuple[Any, Any, Any, Any]  # those three, and `fixed`


def _split(x: Any, w: Any, bias: Any, fixed: Any) -> tuple[Floats, Traced, Callable[..., Operands]]:
    """The third gives the four back, from the first two."""
    named = {"x": x, "w": w, "bias": bias}
    floats = {name: a for name, a in named.items() if isinstance(a, jax.core.Tracer)}
    rest, rebuild = split_traced((named | dict.fromkeys(floats), fixed))
    # JAX's own transposes of these two steps sum a gradient over the devices that share its array.
    alike = vary_alike(*map(flatten.unmark_reduced, floats.values()), *rest.values())

    def operands(floats: Floats, rest: Traced) -> Operands:
        named, fixed = rebuild(rest)
        named |= floats
        return named["x"], named["w"], named["bias"], fixed

    return dict(zip(floats, alike, strict=False)), rest, operands


def _no_gradient() -> TypeError:
    return TypeError(no_gradient_message(SCALED_MATMUL, ["b_scale"]))


def _weight_term(transposed: bool, x: Array, w: Array, dw: Array, sizes: Any, out: Array) -> Array:
    """The product of `x` and a tangent of `w`, in floats."""
    if sizes is not None:
        kernels, tangent = (each if transposed else each.mT for each in (w, dw))
        return float_ragged_dot(kernels, sizes, x, tangent, out)
    numbers = ((x.ndim - 1,), (0 if transposed else 1,)), ((), ())
    return lax.dot_general(x, dw, numbers, out_sharding=explicit_sharding(jax.typeof(out)))


def with_float_backward(layer: TrainedLayer, x: Any, w: Array, bias: Any, fixed: Any) -> Array:
    floats, rest, operands = _split(x, w, bias, fixed)

    @jax.custom_jvp
    def function(floats: Floats, rest: Traced) -> Array:
        x, w, bias, fixed = operands(floats, rest)
        return layer.multiply(x, layer.quantize_weight(w), bias, fixed)

    def jvp(primals: Any, tangents: Any) -> Any:
        (floats, rest), (x, w, _, fixed) = primals, operands(*primals)
        if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[1].values()):
            raise _no_gradient()
        moving = {name: t for name, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
        dw, weight = moving.pop("w", None), layer.quantize_weight(w)

        def frozen(floats: Floats) -> Array:
            x, _, bias, _ = operands(floats, rest)
            return layer.multiply(x, weight, bias, fixed)

        out, *terms = jvp_of_moving(frozen, floats, moving) if moving else [frozen(floats)]
        if dw is not None:
            dtype = w.dtype.name if x.dtype == w.dtype else "float32"
            rounded, dw = layer.rounded(x, weight, fixed, dtype), dw.astype(dtype)
            term = _weight_term(layer.transposed, rounded, w, dw, fixed["sizes"], out)
            terms.append(term.astype(out.dtype))
        return out, add_terms(terms, out) if terms else jnp.zeros_like(out)

    function.defjvp(jvp, symbolic_zeros=True)
    return function(floats, rest)


def _bias_gradient(bias: Array, sizes: Array | None, dy: Array) -> Array:
    if sizes is None:
        return dy.sum(range(dy.ndim - 1), "float32").astype(bias.dtype)
    return jax.vjp(lambda bias: add_terms([bias_of_rows(bias, sizes, dy)], dy), bias)[1](dy)[0]


def with_8_bit_backward(layer: TrainedLayer, x: Any, w: Any, bias: Any, fixed: Any) -> Array:
    floats, rest, operands = _split(x, w, bias, fixed)
    avals, rule = {name: jax.typeof(array) for name, array in floats.items()}, layer.backward(x, w)

    @jax.custom_vjp
    def function(floats: Floats, rest: Traced) -> Array:
        return layer.forward(*operands(floats, rest), wants_dx=False, wants_dw=False)[0]

    def forward(floats: Any, rest: Any) -> tuple[Array, Any]:
        if any(primal.perturbed for primal in rest.values()):
            raise _no_gradient()
        wanted = dict.fromkeys(name for name, primal in floats.items() if primal.perturbed)
        x, w, bias, fixed = operands(*custom_vjp_primal_tree_values((floats, rest)))
        out, saved = layer.forward(x, w, bias, fixed, "x" in wanted, "w" in wanted)
        return out, (wanted, saved, bias if "bias" in wanted else None)

    def backward(residuals: tuple[Any, Saved, Array | None], dy: Any) -> tuple[Any, None]:
        wanted, saved, bias = residuals
        if isinstance(dy, SymbolicZero):
            return None, None
        dtypes = (avals[name].dtype.name if name in wanted else None for name in ("x", "w"))
        found = dict(zip(("x", "w"), rule.gradients(saved, dy, *dtypes), strict=True))
        if bias is not None:
            found["bias"] = _bias_gradient(bias, saved.get("sizes"), dy)
        return {n: shard_like(found[n], a) if n in wanted else None for n, a in avals.items()}, None

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(floats, rest)


def tokens_of(x: Array) -> Tokens:
    return flatten.Flattening.of(x, 0, x.ndim - 1, row_major=False)


def runs_of(group_sizes: Array, rows: int, experts: Array) -> Runs:
    ends = group_bounds(on_every_device(group_sizes), rows)[1]
    edges = jnp.pad(ends, 1, constant_values=(0, rows))
    runs = tabulate_runs(jnp, edges, jnp.arange(count_runs(rows, len(ends)), dtype="int32"))
    if (sharding := explicit_sharding(jax.typeof(experts))) is None:
        return runs
    by_expert = sharding.update(spec=jax.P(sharding.spec[0]))
    return Runs(runs.table, *jax.sharding.reshard(runs[1:], by_expert))
