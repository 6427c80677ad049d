"""The shape rules of a gated layer: its product, and its activation as a step of its own."""

from typing import Any, NamedTuple

from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import FLOATS, Shape
from jaxquant._ops.layouts import PANEL_WIDTH, ROWS, Layout
from jaxquant._ops.matmul import LINEAR, SCALED_MATMUL, MatmulOptions
from jaxquant._ops.operation import Input, Operation, Outputs, Role, Spec, check_matrix, check_shape

ACTIVATIONS = ("silu", "gelu_tanh")

# The inputs that describe a product's weight, and their names for the second weight of a pair.
UP_NAMES = {"b": "up", "b_scale": "up_scale", "b_sums": "up_sums", "bias": "up_bias"}


class ActivationOptions(NamedTuple):
    activation: str


class GatedOptions(NamedTuple):
    """The activation, and then `MatmulOptions`."""

    activation: str
    out_dtype: str
    block_scaled: bool
    fast_accum: bool
    plan: str = ""
    layout: str = ROWS.name
    n: int = ROWS.n
    cache_size: int = ROWS.cache_size

    @property
    def b_layout(self) -> Layout:
        return Layout(self.layout, self.n, self.cache_size)


def splits_in_place(n: int, block_scaled: bool, layout: Layout) -> bool:
    """Whether the second half of a weight's `n` rows begins with a block and a panel of its own."""
    return n // 2 % (BLOCK if block_scaled else 1 if layout.in_rows else PANEL_WIDTH) == 0


def _gated_shape(shape: Shape, is_pair: bool) -> Shape:
    *rows, n = shape
    if not is_pair and n % 2:
        raise ValueError(f"gate and up must have as many channels each, got {n} in all")
    return *rows, n if is_pair else n // 2


def _activation_rule(options: ActivationOptions, gate: Spec, up: Spec | None = None) -> Outputs:
    check_matrix("gate", gate, FLOATS)
    check_shape("up", up, gate.shape, [gate.dtype])
    return Outputs((Spec(_gated_shape(gate.shape, is_pair=up is not None), gate.dtype),))


def _matmul_rule(options: GatedOptions, a: Spec, b: Spec, **others: Spec) -> Outputs:
    """Its scratch is that of the plain products."""
    own, up = MatmulOptions(*options[1:]), others.get("up")
    plain, first = (SCALED_MATMUL, "a") if "a_scale" in others else (LINEAR, "x")

    def outputs(weight: Spec) -> dict[str, Any]:
        results, scratch = plain.rule(own, b=weight, **{first: a})
        return dict(zip(plain.results + plain.scratch, results + scratch, strict=True))

    gate = outputs(b)
    out = Spec(_gated_shape(gate["out"].shape, is_pair=up is not None), options.out_dtype)
    codes = gate.get("codes") or gate.get("a_scratch")
    up_scratch = None if up is None else outputs(up)["b_scratch"]
    return Outputs((out,), (codes, gate.get("codes_scale"), gate["b_scratch"], up_scratch))


# Without `up`, the last axis of `gate` holds both halves.
GATED_ACTIVATION = Operation(
    "gated_activation",
    {"gate": Input(Role.DATA, strided=True), "up": Input(Role.DATA, strided=True)},
    ActivationOptions,
    _activation_rule,
)

# `GATED_ACTIVATION` of the products with `b` and `up`, or of that with `b` alone. Without
# `a_scale`, `a` is float and is quantised as `LINEAR` does it.
GATED_MATMUL = Operation(
    "gated_matmul",
    SCALED_MATMUL.inputs | {up: SCALED_MATMUL.inputs[name] for name, up in UP_NAMES.items()},
    GatedOptions,
    _matmul_rule,
    scratch=("codes", "codes_scale", "b_scratch", "up_scratch"),
)
