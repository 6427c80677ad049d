"""The rules of the product with a weight in the CPU's panels."""

import functools

import jax.numpy as jnp

from jaxquant._basics.types import Array
from jaxquant._jax.axes import LogicalAxes, Specs, label_by_role, numbered
from jaxquant._jax.call import Call, Results
from jaxquant._jax.rules.common import RULES, Rules, pick
from jaxquant._jax.rules.matmul import add_bias, batch_product, linear, scaled_matmul
from jaxquant._ops.layouts import PANEL_MATMUL, Layout, PanelOptions
from jaxquant._ops.matmul import MatmulOptions
from jaxquant._ops.operation import Role, Spec


def _axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    """Only the rows of `a` can be sharded."""
    rows = (*numbered(len(results[0].shape) - 1), None)
    whole = Role.WEIGHT, Role.WEIGHT_SCALE, Role.WEIGHT_SUMS, Role.BIAS, Role.INDEX
    labels = {Role.DATA: rows, Role.DATA_SCALE: rows, **dict.fromkeys(whole, (None,) * 4)}
    return LogicalAxes(label_by_role(call.operation, inputs, labels), [rows], {})


def _reference(options: PanelOptions, a: Array, panels: Array, **others: Array) -> Results:
    """For a weight that was packed while tracing, in a program that is then lowered elsewhere."""
    b = Layout((options.n, a.shape[-1])).as_rows(panels)
    if "b_scale" not in others:
        out = jnp.inner(a.astype("float32"), pick(b, others.get("index")).astype("float32"))
        return (add_bias(out, others.get("bias"), options.out_dtype),)
    plain = MatmulOptions(options.out_dtype, options.block_scaled, fast_accum=False)
    if "a_scale" in others:
        return scaled_matmul(plain, a, b=b, **others)
    return linear(plain, a, b, **others)


RULES[PANEL_MATMUL] = Rules(_axes, functools.partial(batch_product, rank=3), _reference)
