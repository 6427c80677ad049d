"""The rules of a mixture of experts."""

import math

import jax.numpy as jnp
from jax import lax

from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import Array
from jaxquant._jax.axes import (
    AxisMap,
    Labels,
    LogicalAxes,
    MeshAxes,
    Specs,
    broadcast_labels,
    numbered,
)
from jaxquant._jax.call import Call, Inputs, Results, Run, Runner
from jaxquant._jax.rules.common import (
    RULES,
    Rules,
    loop,
    loop_over_stack,
    run_reference,
    with_batch_axis,
)
from jaxquant._jax.rules.quantize import quantize_shard
from jaxquant._jax.rules.ragged import weight_labels
from jaxquant._ops.experts import MOE, RAGGED_MATMUL, MoeOptions, experts_and_channels
from jaxquant._ops.gated import GATED_ACTIVATION, ActivationOptions
from jaxquant._ops.layouts import WRONG_DEVICE_MESSAGE, Layout
from jaxquant._ops.matmul import MatmulOptions, activation_options
from jaxquant._ops.operation import Role, Spec, spec_of
from jaxquant._ops.quantize import QUANTIZE

_BY_TOKEN = MOE.having(Role.DATA)


def local_experts(ids: Array, first: Array | None, experts: int) -> Array:
    """The expert that each id names, in int32; `experts` for an id that names none."""
    first = jnp.int32(0) if first is None else first
    if ids.dtype != first.dtype:  # one is int64
        ids, first = ids.astype("int64"), first.astype("int64")
    expert = ids - first  # negative where it overflows
    is_here = (ids >= first) & (expert >= 0) & (expert < experts)
    return jnp.where(is_here, expert, experts).astype("int32")


def _expert_count(options: MoeOptions, inputs: Inputs) -> int:
    return experts_and_channels(spec_of(inputs["gate"]), options.b_layout)[0]


def _in_steps(run: Run, options: MoeOptions, inputs: Inputs, over: MeshAxes = ()) -> Array:
    """The sum in float32, made of simpler operations. `over` are the mesh axes that shard H."""
    x, experts = inputs["x"], _expert_count(options, inputs)
    tokens, d, top_k = math.prod(x.shape[:-1]), x.shape[-1], inputs["expert_ids"].shape[-1]
    chosen = local_experts(inputs["expert_ids"], inputs.get("first_expert"), experts).ravel()
    slots = jnp.argsort(chosen, stable=True)
    group_sizes = jnp.zeros(experts, "int32").at[chosen].add(1, mode="drop")

    def quantize(floats: Array, weight: str, block_scaled: bool, over: MeshAxes = ()) -> Inputs:
        own = activation_options(inputs[weight].dtype.name, block_scaled)
        own = own._replace(amax_cap=options.amax_cap, power_of_two=options.power_of_two)
        if "gate_sums" in inputs:
            own = own._replace(rule="int8_dynamic_zero_point")
        op, arrays = (
            Runner(run, QUANTIZE, own),
            {"x": floats, "amax_limit": inputs.get("amax_limit")},
        )
        results = quantize_shard(op, arrays, over) if over else op(**arrays)
        named = zip(("a", "a_scale", "a_zero_point"), results, strict=False)
        return {name: array for name, array in named if array is not None}

    def multiply(a: Inputs, weight: str, dtype: str, block_scaled: bool, layout: Layout) -> Array:
        own = MatmulOptions(dtype, block_scaled, options.fast_accum, "", *layout)
        b = {f"b{end}": inputs.get(weight + end) for end in ("", "_scale", "_sums")}
        routing = {"group_sizes": group_sizes, "index": inputs.get("index")}
        return run(RAGGED_MATMUL, own, **a, **b, **routing)[0]

    by_token = quantize(x.reshape(tokens, d), "gate", options.block_scaled)
    a = {name: array[slots // top_k] for name, array in by_token.items()}
    halves = {
        name: multiply(a, name, options.out_dtype, options.block_scaled, options.b_layout)
        for name in ("gate", "up")
        if name in inputs
    }
    (hidden,) = run(GATED_ACTIVATION, ActivationOptions(options.activation), **halves)
    a = quantize(hidden, "down", options.down_block_scaled, over)
    dtype = "float32" if over else options.out_dtype
    rows = multiply(a, "down", dtype, options.down_block_scaled, options.layout_of_down(d))

    rows = lax.optimization_barrier(rows)[jnp.argsort(slots)]  # or XLA would skip their rounding
    weights = jnp.where(chosen < experts, inputs["expert_weights"].ravel().astype("float32"), 0)
    terms = (weights[:, None] * rows.astype("float32")).reshape(tokens, top_k, d)
    total = lax.fori_loop(
        0, top_k, lambda j, total: total + terms[:, j], jnp.zeros_like(terms[:, 0])
    )
    return total.reshape(x.shape)


def _reference(options: MoeOptions, **inputs: Array) -> Results:
    total = _in_steps(run_reference, options, inputs)
    return (total if options.float32_sum else total.astype(options.out_dtype),)


def _axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    options, x = call.options, inputs["x"]
    layouts = options.b_layout, options.layout_of_down(x.shape[-1])
    # Only a pair has its gate and up rows on the same device, and `down` must not be padded.
    in_rows = "up" in inputs and all(layout.in_rows for layout in layouts)
    h = "h" if in_rows and inputs["up"].shape[-2] == inputs["down"].shape[-1] else None
    rows = (*numbered(len(x.shape) - 1), None)
    labels: dict[str, Labels] = {name: broadcast_labels(rows, inputs[name]) for name in _BY_TOKEN}
    labels |= weight_labels(inputs, "down", layouts[1], None, h)
    for name in ("gate", "up"):
        labels |= weight_labels(inputs, name, layouts[0], h, None)
    return LogicalAxes(
        {name: labels.get(name, ()) for name in inputs},
        [rows],
        {"h": BLOCK if options.block_scaled or options.down_block_scaled else 1},
        gathers_weight=True,
        stationary=("e", "h"),
        located=("e",),
    )


def _batch(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    if all(name in _BY_TOKEN for name in mapped):
        by_token = {name: array for name, array in shared.items() if name in _BY_TOKEN}
        return op(**shared | with_batch_axis(mapped, by_token))
    if op.options.layout != op.options.down_layout:
        return loop(op, mapped, shared)
    return loop_over_stack(op, mapped, shared, 3 if op.options.b_layout.in_rows else 4, 3)


def _shard(op: Runner, inputs: Inputs, axis_map: AxisMap) -> Results:
    """Each device sums what its experts, and its part of their H, give every token."""
    by_experts, by_hidden = axis_map.get("e", ()), axis_map.get("h", ())
    if not by_experts and not by_hidden:
        return op(**inputs)
    if by_experts:
        experts = _expert_count(op.options, inputs)
        ids, first = inputs["expert_ids"], inputs.get("first_expert")
        if first is not None:
            inputs["expert_ids"] = local_experts(ids, first, experts * lax.axis_size(by_experts))
        inputs["first_expert"] = lax.axis_index(by_experts) * experts
    if by_hidden and not op.options.down_block_scaled:
        # The devices must agree on each hidden row's scale, between the two products.
        if "down_sums" in inputs:
            inputs["down_sums"] = jnp.where(lax.axis_index(by_hidden) == 0, inputs["down_sums"], 0)
        partial = _in_steps(op.run, op.options, inputs, by_hidden)
    else:
        (partial,) = op.with_options(float32_sum=True)(**inputs)
    total = lax.psum(partial, by_experts + by_hidden)
    return (total if op.options.float32_sum else total.astype(op.options.out_dtype),)


def _check_platform(options: MoeOptions, platform: str) -> None:
    if platform != "cpu" and not (options.b_layout.in_rows and options.layout_of_down(0).in_rows):
        raise ValueError(WRONG_DEVICE_MESSAGE)


RULES[MOE] = Rules(_axes, _batch, _reference, check_platform=_check_platform, shard=_shard)
