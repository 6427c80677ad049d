"""The shape rules of the ragged product and of a mixture of experts."""

import math
from typing import NamedTuple

from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import CODES, FLOATS, ceil_div
from jaxquant._ops.gated import splits_in_place
from jaxquant._ops.layouts import ROWS, Layout
from jaxquant._ops.matmul import ALIGNMENT, SCALED_MATMUL, MatmulOptions, aligned_depth
from jaxquant._ops.operation import Input, Operation, Outputs, Role, Spec, check_matrix

_PART_ALIGNMENT = 256


class MoeOptions(NamedTuple):
    activation: str
    out_dtype: str  # of both products, too
    block_scaled: bool
    down_block_scaled: bool
    fast_accum: bool
    amax_cap: float
    power_of_two: bool = False
    plan: str = ""  # forces a CUDA kernel, as in `MatmulOptions`
    layout: str = ROWS.name
    n: int = ROWS.n
    cache_size: int = ROWS.cache_size
    down_layout: str = ROWS.name
    float32_sum: bool = False  # leaves the result unrounded, for a sum over devices

    @property
    def b_layout(self) -> Layout:
        return Layout(self.layout, self.n, self.cache_size)

    def layout_of_down(self, d: int) -> Layout:
        layout = Layout(self.down_layout, d, self.cache_size)
        return ROWS if layout.in_rows else layout


def experts_and_channels(b: Spec, layout: Layout) -> tuple[int, int]:
    return (b.shape[-3], b.shape[-2]) if layout.in_rows else (b.shape[-4], layout.n)


# The sizes in bytes of the parts that csrc/ops/workspace.h cuts.


def _floats(rows: int, columns: int, dtype: str) -> int:
    return rows * aligned_depth(columns) * (4 if dtype == "float32" else 2)


def _activations(rows: int, k: int, block_scaled: bool, zero_point: bool = False) -> list[int]:
    scales = rows * ceil_div(k, BLOCK) if block_scaled else rows
    return [rows * aligned_depth(k), 4 * scales, 4 * rows if zero_point else 0]


def _aligned_copy(codes: Spec, layout: Layout, rows: int, k: int) -> int:
    return rows * aligned_depth(k) if layout.in_rows and codes.shape[-1] % ALIGNMENT else 0


def _schedule(rows: int, experts: int) -> int:
    return 16 * (rows // 16 + experts + 1)


def _workspace(parts: list[int]) -> Spec:
    return Spec((sum(ceil_div(part, _PART_ALIGNMENT) for part in parts) * _PART_ALIGNMENT,), "int8")


def _ragged_rule(options: MatmulOptions, a: Spec, b: Spec, **others: Spec) -> Outputs:
    check_matrix("x", a, CODES if "a_scale" in others else FLOATS)
    (m, k), layout = a.shape, options.b_layout
    experts, n = experts_and_channels(b, layout)
    parts = [_aligned_copy(b, layout, experts * n, k), _schedule(m, experts)]
    if "a_scale" in others:
        parts.append(_aligned_copy(a, layout, m, k))
    else:
        parts += _activations(m, k, options.block_scaled)
    return Outputs((Spec((m, n), options.out_dtype),), (_workspace(parts),))


def _moe_rule(
    options: MoeOptions, x: Spec, expert_ids: Spec, gate: Spec, down: Spec, **others: Spec
) -> Outputs:
    check_matrix("x", x, FLOATS)
    tokens, d, slots = math.prod(x.shape[:-1]), x.shape[-1], math.prod(expert_ids.shape)
    check_matrix("x, with a row for each of expert_ids,", Spec((slots, d), x.dtype), FLOATS)
    layout, dtype, zero_point = options.b_layout, options.out_dtype, "gate_sums" in others
    experts, n = experts_and_channels(gate, layout)
    h = n if "up" in others else n // 2
    parts = [
        *_activations(tokens, d, options.block_scaled, zero_point),
        *_activations(slots, d, options.block_scaled, zero_point),
        *_activations(slots, h, options.down_block_scaled, zero_point),
        *(_floats(slots, h, dtype), _floats(slots, d, dtype)),
        _aligned_copy(down, options.layout_of_down(d), experts * d, h),
        *(4 * slots, 4 * experts, _schedule(slots, experts), _schedule(slots, experts)),
    ]
    if "up" in others or splits_in_place(n, options.block_scaled, layout):
        parts += [_aligned_copy(b, layout, experts * h, d) for b in (gate, others.get("up", gate))]
    else:
        parts += [_aligned_copy(gate, layout, experts * n, d), _floats(slots, n, dtype)]
    out = Spec(x.shape, "float32" if options.float32_sum else dtype)
    return Outputs((out,), (_workspace(parts),))


# `a` is [M, K]; without `a_scale` it is float, and is quantised as `LINEAR` does it. `b` is
# [E, N, K], after a layer axis if there is an `index`. Its tables have its rank, and their leading
# axes are either its own or all 1. `bias` is [E, N].
RAGGED_MATMUL = Operation(
    "ragged_matmul",
    SCALED_MATMUL.inputs | {"group_sizes": Input(Role.PARAMETER)},
    MatmulOptions,
    _ragged_rule,
    scratch=("workspace",),
)

# The weights are as in `RAGGED_MATMUL`. Without `up`, `gate` holds both halves. With the weights'
# sums, activations get a zero point.
MOE = Operation(
    "moe",
    {
        "x": Input(Role.DATA, strided=True),
        **dict.fromkeys(("expert_ids", "expert_weights"), Input(Role.DATA)),
        **{
            weight + part: SCALED_MATMUL.inputs["b" + part]
            for weight in ("gate", "up", "down")
            for part in ("", "_scale", "_sums")
        },
        "first_expert": Input(Role.PARAMETER),
        "index": Input(Role.INDEX),
        "amax_limit": Input(Role.PARAMETER),
    },
    MoeOptions,
    _moe_rule,
    scratch=("workspace",),
)
