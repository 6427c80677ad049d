"""The rules of the 8-bit products."""

import jax.numpy as jnp
from jax import lax

from jaxquant._basics.groups import BLOCK, WEIGHT_BLOCK
from jaxquant._basics.types import CODES, FLOATS, INT8, Array, ceil_div, check_dtype
from jaxquant._jax.axes import Labels, LogicalAxes, MeshAxes, Specs, label_by_role, numbered
from jaxquant._jax.call import Call, Inputs, Results, Runner
from jaxquant._jax.rules.batched_weights import as_ragged_product, suits_ragged_product
from jaxquant._jax.rules.common import RULES, Rules, loop_over_stack, pick, with_batch_axis
from jaxquant._jax.rules.quantize import quantize, quantize_shard, spread
from jaxquant._ops.layouts import WRONG_DEVICE_MESSAGE
from jaxquant._ops.matmul import LINEAR, SCALED_MATMUL, MatmulOptions, activation_options
from jaxquant._ops.operation import OF_DATA, OF_WEIGHT, Role, Spec
from jaxquant._ops.quantize import QUANTIZE

_F32 = jnp.float32


def product_axes(call: Call, inputs: Specs, padded: bool, backward: bool = False) -> LogicalAxes:
    """`backward` is for a product from `[..., N]` to `[..., K]`."""
    rows = numbered(len(inputs[call.operation.having(Role.DATA)[0]].shape) - 1)
    k = None if padded else "k"  # the shards of a padded weight would not match the data's
    inner, outer = ("n", k) if backward else (k, "n")
    labels = dict.fromkeys(OF_DATA, (*rows, inner)) | dict.fromkeys(OF_WEIGHT, (None, "n", k))
    labels |= {Role.BIAS: ("n",), Role.INDEX: ()}
    tiles: dict[str | None, int] = {}
    if call.options.block_scaled:
        spans_rows = inputs["b_scale"].shape[-2] not in (1, inputs["b"].shape[-2])
        tiles = {"k": BLOCK, "n": BLOCK if spans_rows else 1}
    own = label_by_role(call.operation, inputs, labels)
    return LogicalAxes(own, [(*rows, outer)], tiles, gathers_weight=True)


def matmul_axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    names = call.operation.having(Role.DATA, Role.WEIGHT)
    data, *weights = (inputs[name] for name in names if name in inputs)
    if call.options.b_layout.in_rows:
        padded = any(data.shape[-1] != weight.shape[-1] for weight in weights)
        return product_axes(call, inputs, padded)
    # Panels stay whole, and only the data's rows can be sharded.
    rows, whole = (*numbered(len(data.shape) - 1), None), (None,) * 4
    others = *OF_WEIGHT, Role.BIAS, Role.INDEX
    labels: dict[Role, Labels] = dict.fromkeys(OF_DATA, rows) | dict.fromkeys(others, whole)
    return LogicalAxes(label_by_role(call.operation, inputs, labels), [rows], {})


def check_platform(options: MatmulOptions, platform: str) -> None:
    if platform != "cpu" and not options.b_layout.in_rows:
        raise ValueError(WRONG_DEVICE_MESSAGE)


def batch_product(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    if suits_ragged_product(op, mapped, shared):
        return as_ragged_product(op, mapped, shared)
    by_row = op.operation.having(*OF_DATA)
    if any(name not in by_row for name in mapped):
        return loop_over_stack(op, mapped, shared, rank=2 if op.options.b_layout.in_rows else 3)
    rows = with_batch_axis(mapped, {name: a for name, a in shared.items() if name in by_row})
    leading = rows[op.operation.having(Role.DATA)[0]].shape[:-1]
    rows = {name: jnp.broadcast_to(a, (*leading, a.shape[-1])) for name, a in rows.items()}
    return op(**shared | rows)


def sum_partial_products(op: Runner, inputs: Inputs, over: MeshAxes) -> Results:
    """Each device multiplies its part of K. An input's role says on which side of the sum it is."""
    before: Inputs = {}
    bias = None
    for name, array in inputs.items():
        match op.operation.inputs[name].role:
            case Role.DATA | Role.DATA_SCALE | Role.WEIGHT | Role.WEIGHT_SCALE | Role.INDEX:
                before[name] = array
            case Role.WEIGHT_SUMS:
                before[name] = jnp.where(lax.axis_index(over) == 0, array, 0)
            case Role.BIAS:
                bias = array if bias is None else bias.astype("float32") + array
            case role:
                raise NotImplementedError(f"a sum over devices has no place for {name}, a {role}")
    (partial,) = op.with_options(out_dtype="float32")(**before)
    return (_add_bias(lax.psum(partial, over), bias, op.options.out_dtype),)


def _linear_shard(op: Runner, inputs: Inputs, over: MeshAxes) -> Results:
    if op.options.block_scaled:  # no group spans two devices
        return sum_partial_products(op, inputs, over)
    quantizer = activation_options(inputs["b"].dtype.name, block_scaled=False)
    x = {"x": inputs.pop("x")}
    a, a_scale, *_ = quantize_shard(Runner(op.run, QUANTIZE, quantizer), x, over)
    inputs |= {"a": a, "a_scale": a_scale}
    return sum_partial_products(op._replace(operation=SCALED_MATMUL), inputs, over)


def _minus_product(sums: Array, zero_point: Array, b_sums: Array) -> Array:
    """`sums - zero_point * b_sums` with no int64: int32 has its low bits, and float32 the rest."""
    low = (sums - zero_point * b_sums).astype(_F32)
    estimate = sums.astype(_F32) - zero_point.astype(_F32) * b_sums.astype(_F32)
    return jnp.rint((estimate - low) * 2.0**-32) * 2.0**32 + low


def dot(a: Array, b: Array) -> Array:
    if check_dtype("a", a.dtype, CODES) == INT8:
        return jnp.inner(a, b, preferred_element_type="int32")
    # bfloat16 holds every fp8 value, and every platform sums its products in float32.
    return jnp.inner(a.astype("bfloat16"), b.astype("bfloat16"), preferred_element_type=_F32)


def _block_product(a: Array, a_scale: Array, b: Array, b_scale: Array) -> Array:
    blocks = ceil_div(a.shape[-1], BLOCK)
    total = jnp.zeros((*a.shape[:-1], len(b)), _F32)
    if not blocks:
        return total
    b_scale = spread(b_scale, (len(b), blocks), WEIGHT_BLOCK)
    a, b = (
        jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, blocks * BLOCK - codes.shape[-1])])
        for codes in (a, b)
    )

    def add_block(block: Array, total: Array) -> Array:
        codes = (lax.dynamic_slice_in_dim(x, block * BLOCK, BLOCK, -1) for x in (a, b))
        rows, columns = (lax.dynamic_slice_in_dim(x, block, 1, -1) for x in (a_scale, b_scale))
        return total + dot(*codes) * (rows * lax.broadcast_to_rank(columns[:, 0], a.ndim))

    return lax.fori_loop(0, blocks, add_block, total)


def _add_bias(out: Array, bias: Array | None, dtype: str) -> Array:
    """Ends a product whose scaled sums are in float32."""
    if bias is not None:
        out += lax.broadcast_to_rank(bias.astype(_F32), out.ndim)
    return out.astype(dtype)


def scaled_matmul(
    options: MatmulOptions,
    a: Array,
    a_scale: Array,
    b: Array,
    b_scale: Array,
    a_zero_point: Array = None,
    b_sums: Array = None,
    bias: Array = None,
    index: Array = None,
) -> tuple[Array]:
    b = options.b_layout.as_rows(b, a.shape[-1])
    b, b_scale, b_sums = (pick(table, index) for table in (b, b_scale, b_sums))
    b = b[:, : a.shape[-1]]

    def along_n(table: Array) -> Array:
        return lax.broadcast_to_rank(table[:, 0], a.ndim)

    if options.block_scaled:
        out = _block_product(a, a_scale, b, b_scale)
    else:
        out = dot(a, b)
        if a_zero_point is not None:
            out = _minus_product(out, a_zero_point, along_n(b_sums))
        out = out.astype(_F32) * a_scale * along_n(b_scale)
    return (_add_bias(out, bias, options.out_dtype),)


def _linear(options: MatmulOptions, x: Array, b: Array, **others: Array) -> tuple[Array]:
    if b.dtype.name in FLOATS:
        b = pick(options.b_layout.as_rows(b, x.shape[-1]), others.get("index"))
        out = jnp.inner(x.astype(_F32), b.astype(_F32))
        return (_add_bias(out, others.get("bias"), options.out_dtype),)
    a, a_scale, _, _ = quantize(activation_options(b.dtype.name, options.block_scaled), x)
    return scaled_matmul(options, a, a_scale, b, **others)


RULES[SCALED_MATMUL] = Rules(
    matmul_axes, batch_product, scaled_matmul, sum_partial_products, check_platform
)
RULES[LINEAR] = Rules(matmul_axes, batch_product, _linear, _linear_shard, check_platform)
